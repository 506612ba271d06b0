"""The SIMT GEMM of a GPU with no tensor cores."""

from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.formats.blocks import GGUF_TYPES, random_weight
from tests.ops.compare import assert_rows_close, normal
from tests.ops.moe.layers import activate, random_layer
from tests.ops.test_quantized_weights import quantised_layer
from warpsmith import jit
from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.ops.gemm import simt_gemm
from warpsmith.ops.linear import project
from warpsmith.ops.moe import prefill

pytestmark = pytest.mark.portable

PREFILL = simt_gemm.MAX_DECODE_TOKENS + 3
EVERY_FORMAT = [
    format if format in ("IQ4_XS", "Q4_K", "Q6_K", "Q8_0", "Q2_K") else pytest.param(format, marks=pytest.mark.slow)
    for format in GGUF_TYPES
]


def half_steps(x):
    """The stated bound on how far rounding moves each activation."""
    blocks = x.double().unflatten(-1, (-1, 32))
    return (blocks.abs().amax(-1, keepdim=True) / 254).expand_as(blocks).flatten(-2)


def rounded(x):
    """In FP32 steps, as the kernel takes them, so that ties fall the same way."""
    blocks = x.float().unflatten(-1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
    inverse = torch.full_like(largest, 127) / largest
    return ((blocks.double() * inverse).round() * largest / 127).flatten(-2)


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_rounding_the_activations_is_the_only_error_and_keeps_its_bound(device, format):
    (weight, values), x = random_weight(format, (70, 256), device), normal(PREFILL, 256, device=device)
    x[1, 5], x[2], x[3, 32:64] = 3000, 0, 0
    y, values = ws.linear(x, weight, out_dtype=torch.float32), values.double()
    assert_rows_close(y, rounded(x) @ values.T)
    assert ((y - x.double() @ values.T).abs() <= half_steps(x) @ values.abs().T).all()


def test_rounding_takes_any_size_and_hands_on_what_is_not_finite(device):
    x = normal(9, 96, device=device) * torch.logspace(-120, 120, 9, base=2, device=device).bfloat16()[:, None]
    x[4, 3], x[4, 40] = torch.inf, torch.nan
    codes, scales = simt_gemm.quantize_activations(jit.gpu_for(device), x)
    restored = (codes.view(-1, 32).double() * scales[:, None]).view_as(x)
    assert not restored[4, :64].isfinite().any()
    x[4, :64] = restored[4, :64] = 0
    assert ((restored - x).abs() <= half_steps(x).clamp(min=2.0**-100 / 254) * (1 + 2.0**-14)).all()


@pytest.mark.parametrize("tokens", [3, MAX_SEQUENCES])
def test_decode_sizes_never_round_activations(device, tokens):
    (weight, values), x = random_weight("IQ4_XS", (70, 256), device), normal(tokens, 256, device=device)
    residual = normal(tokens, 70, dtype=torch.float32, device=device)
    y = project(x, weight, dtype=x.dtype, residual=residual)
    assert_rows_close(y, residual + x.double() @ values.double().T, dtype=x.dtype)


def test_each_part_of_a_stack_has_its_own_arithmetic(device):
    made = [random_weight(format, (rows, 96), device) for format, rows in (("MXFP4", 131), ("FP8_BLOCK", 9))]
    (parts, values), plain = zip(*made, strict=True), normal(5, 96, deviation=0.1, device=device)
    x, bias = normal(PREFILL, 96, device=device), normal(145, device=device)
    residual = normal(PREFILL, 145, dtype=torch.float32, device=device)
    y = project(x, (*parts, plain), bias, dtype=x.dtype, residual=residual, scale=0.5)
    products = [rounded(x) @ values[0].double().T, x.double() @ torch.cat([values[1].bfloat16(), plain]).double().T]
    assert_rows_close(y, residual + 0.5 * (torch.cat(products, 1) + bias))


def skewed(layer):
    """One expert takes several tiles, one has a single token, one has none, and some slots are empty."""
    layer.ids[:, 0], layer.ids[:, 1] = 2, 3
    layer.ids[:20, 1], layer.ids[20, 1], layer.ids[21], layer.ids[22, 1] = -1, 0, 4, 2
    return layer


def with_rounded_activations(layer):
    """The layer's result by its definition, with x and the inner values rounded."""
    y = torch.zeros(layer.x.shape, dtype=torch.float64, device=layer.x.device)
    for expert, (gate_up, down) in enumerate(zip(layer.gate_up.double(), layer.down.double(), strict=True)):
        tokens, slots = (layer.ids == expert).nonzero().T
        inner = activate("silu", *(rounded(layer.x[tokens]) @ gate_up.T).chunk(2, 1))
        y.index_add_(0, tokens, rounded(inner) @ down.T * layer.weights[tokens, slots, None])
    return y


@pytest.mark.parametrize(
    ("formats", "shape"),
    [
        (["IQ4_XS"] * 3, (4, 2, 256, 256)),
        pytest.param(["Q4_K", "Q8_0", "Q6_K"], (4, 2, 256, 256), marks=pytest.mark.slow),
        pytest.param(["MXFP4"] * 3, (4, 2, 160, 96), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_quantised_layer(device, formats, shape):
    layer, exact = quantised_layer(device, PREFILL, formats, shape)
    y = skewed(layer).run()
    assert_rows_close(y, with_rounded_activations(exact))


@pytest.mark.parametrize(
    ("formats", "tokens"),
    [(["IQ4_NL"] * 3, MAX_SEQUENCES), (["FP8_BLOCK", "Q4_0", "FP8_BLOCK"], PREFILL)],
    ids=str,
)
@pytest.mark.slow
def test_a_decode_batch_and_a_layer_with_fp8_keep_their_activations(device, formats, tokens):
    layer, exact = quantised_layer(device, tokens, formats, (4, 2, 96, 96))
    assert_rows_close(skewed(layer).run(), exact.exact(), roundings=2)


def test_a_plain_layer_gives_the_same_bits_in_any_order_and_any_rounds(device, launches, monkeypatch):
    layer = skewed(random_layer(device, 70, (4, 2, 136, 72), torch.float16, biased=True, activation="swiglu_oai"))
    y = layer.run()
    assert_rows_close(y, layer.exact(), roundings=2)

    order = torch.randperm(70, device=device)
    monkeypatch.setattr(prefill, "SIMT_EXPERT_OUT_BYTES", 50 * 4 * 136)
    shuffled = replace(
        layer, x=layer.x[order], ids=layer.ids[order], weights=layer.weights[order], down=layer.down.clone()
    )
    assert torch.equal(shuffled.run(), y[order])
    assert launches.count("moe_sort") == 1 + 3


def test_a_small_batch(device):
    layer, exact = quantised_layer(device, 4, ["IQ4_XS"] * 3, (4, 2, 256, 256))
    assert_rows_close(layer.run(), exact.exact())
