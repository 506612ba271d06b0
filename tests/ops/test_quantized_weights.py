"""Every format through every product."""

from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.formats.blocks import GGUF_TYPES, random_weight
from tests.ops.compare import assert_rows_close, normal
from tests.ops.moe.layers import random_layer
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project

FORMATS = [*GGUF_TYPES, "NVFP4", "INT4_G64", "FP8_BLOCK", "F32"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("tokens", [1, 11])
def test_linear(device, format, tokens):
    (weight, values), x = (
        random_weight(format, (21, 1280), device),
        normal(tokens, 1280, dtype=torch.float16, device=device),
    )
    y = ws.linear(x, weight, out_dtype=torch.float32)
    assert_rows_close(y, x.double() @ values.double().T, dtype=torch.float16)


@pytest.mark.parametrize("format", [*GGUF_TYPES, "NVFP4"])
def test_linear_in_bf16_rounds_a_weight_and_its_scale(device, format):
    (weight, values), x = random_weight(format, (64, 512), device), normal(11, 512, device=device)
    y = ws.linear(x, weight, out_dtype=torch.float32)
    assert_rows_close(y, x.double() @ values.double().T, dtype=torch.bfloat16)


def quantised_layer(device, tokens, formats, shape=(16, 2, 256, 256), dtype=torch.bfloat16):
    """The layer with packed weights, and the same with their values."""
    count, _, hidden, inner = shape
    shapes = (count, inner, hidden), (count, inner, hidden), (count, hidden, inner)
    made = [random_weight(*both, device, seed) for seed, both in enumerate(zip(formats, shapes, strict=True))]
    (gate, up, down), (gate_values, up_values, down_values) = zip(*made, strict=True)
    layer = random_layer(device, tokens, shape, dtype)
    exact = replace(layer, gate_up=torch.cat([gate_values, up_values], 1), down=down_values)
    return replace(layer, gate_up=(gate, up), down=down), exact


@pytest.mark.parametrize("tokens", [2, 19])
@pytest.mark.parametrize(
    ("formats", "shape"),
    [
        (["IQ4_XS"] * 3, (16, 2, 256, 256)),
        (["Q4_K", "Q8_0", "Q6_K"], (16, 2, 256, 256)),
        (["IQ3_XXS", "Q2_K", "IQ3_S"], (16, 2, 256, 256)),
        (["MXFP4"] * 3, (16, 2, 288, 96)),
        (["FP8_BLOCK", "BF16", "FP8_BLOCK"], (16, 2, 144, 144)),
    ],
    ids=str,
)
def test_moe(device, tokens, formats, shape):
    layer, exact = quantised_layer(device, tokens, formats, shape)
    layer.ids[0, 0] = -1
    assert_rows_close(layer.run(), exact.exact(), roundings=1 if tokens == 2 else 2)


def test_the_reference_takes_them_too():
    layer, exact = quantised_layer("cpu", 5, ["Q5_K", "IQ4_NL", "FP8_BLOCK"], dtype=torch.float32)
    assert_rows_close(layer.run(), exact.exact())
    assert_rows_close(ws.linear(layer.x, layer.down[3]), layer.x.double() @ exact.down[3].double().T)
    assert torch.equal(embed(layer.down[3], layer.ids[0]), exact.down[3][layer.ids[0]])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gate_and_up_in_one_weight_and_under_compile(device):
    layer, exact = quantised_layer(device, 2, ["IQ4_XS"] * 3)
    layer.gate_up, exact.gate_up = random_weight("IQ4_XS", (16, 512, 256), device)
    assert_rows_close(layer.run(), exact.exact())
    assert torch.equal(torch.compile(layer.run, fullgraph=True, backend="aot_eager")(), layer.run())


@pytest.mark.parametrize("tokens", [1, 11, 70])
def test_a_stack_of_formats_is_one_product(device, tokens):
    parts, values = zip(
        *(random_weight(*part, device) for part in (("IQ4_XS", (20, 256)), ("Q8_0", (9, 256)))), strict=True
    )
    plain, x, bias = (
        normal(5, 256, deviation=0.06, device=device),
        normal(tokens, 256, device=device),
        normal(34, device=device),
    )
    y = project(x, (*parts, plain), bias, dtype=torch.bfloat16)
    assert_rows_close(y, x.double() @ torch.cat([*values, plain]).double().T + bias, roundings=1.5)


@pytest.mark.parametrize("format", ["Q6_K", "Q3_K"])
def test_embedding(device, format):
    (table, values), tokens = random_weight(format, (9, 512), device), torch.tensor([8, 0], device=device).int()
    assert torch.equal(embed(table, tokens), values[tokens])
