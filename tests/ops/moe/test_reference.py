from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from tests.ops.compare import assert_rows_close
from tests.ops.moe.layers import random_layer
from warpsmith.ops.moe import Experts
from warpsmith.ops.moe.reference import by_grouped_mm


@pytest.mark.parametrize("tokens", [1, 30])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "swiglu_oai"])
def test_it_is_the_definition(tokens, activation):
    layer = random_layer("cpu", tokens, dtype=torch.float32, biased=True, activation=activation)
    layer.x *= 5
    layer.ids[0, 1], layer.weights[0, 1] = 16, torch.nan
    assert_rows_close(layer.run(), layer.exact())


def test_zero_tokens():
    assert random_layer("cpu", 0).run().shape == (0, 64)


def test_the_grouped_product_agrees():
    layer = random_layer("cpu", 30)
    layer.ids[0, 1] = -1
    experts = Experts(*layer.gate_up.chunk(2, 1), layer.down)
    y = by_grouped_mm(layer.x, experts, layer.ids, layer.weights)
    assert_rows_close(y.bfloat16(), layer.exact(), roundings=3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: {"x": layer.x[None]}, r"x has shape \[1, 3, 64\]; it should be \[tokens, hidden\]"),
        (lambda layer: {"x": layer.x.tolist()}, "x is a list; it should be a tensor"),
        (lambda layer: {"x": layer.x.half()}, "down is torch.bfloat16; it should be torch.float16"),
        (lambda layer: {"down": layer.down.to("meta")}, "down is on meta; it should be on cpu"),
        (lambda layer: {"down": layer.down[..., :36]}, "down has shape .* multiple of 8"),
        (lambda layer: {"down": layer.down.mT.contiguous().mT}, "down has stride 64 in its last dimension"),
        (lambda layer: {"gate_up": layer.gate_up[:, :40]}, r"gate_up has shape .* should be \[16, 80, 64\]"),
        (lambda layer: {"gate_up": (layer.gate_up,)}, "gate_up holds 1 items"),
        (lambda layer: {"gate_up": (layer.gate_up[:, :40], None)}, r"gate_up\[1\] is a NoneType"),
        (lambda layer: {"ids": layer.ids.float()}, "ids is torch.float32; it should be torch.int32 or"),
        (lambda layer: {"ids": layer.ids[:, :0]}, "slots in ids is 0"),
        (lambda layer: {"weights": layer.weights[:2]}, r"weights has shape \[2, 2\]; it should be \[3, 2\]"),
        (lambda layer: {"options": {"activation": "relu"}}, "activation is 'relu'; it should be one of"),
        (lambda layer: {"options": {"limit": None}}, "limit is None"),
        (lambda layer: {"options": {"down_bias": layer.x}}, r"down_bias has shape \[3, 64\]"),
        (lambda layer: {"options": {"out": layer.x.float()}}, "out is torch.float32"),
    ],
)
def test_bad_arguments_are_named(change, message):
    layer = random_layer("cpu", 3)
    layer.run()
    with pytest.raises(ws.WarpsmithError, match=message):
        replace(layer, **change(layer)).run()
