"""The layer's gradients, against autograd's of its definition in FP64."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import warpsmith as ws
from tests.ops.compare import assert_rows_close, misaligned, normal
from tests.ops.mainloops import with_tiles
from tests.ops.moe.layers import random_layer
from warpsmith.formats.samples import random_weight
from warpsmith.ops.moe import Experts
from warpsmith.ops.moe.reference import reference

SHAPE = 4, 2, 136, 72
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "swiglu_oai"]
both_mainloops = pytest.mark.parametrize("mainloop", ["sm80", pytest.param("sm90", marks=pytest.mark.hopper)])


def gradients(layer, run, dtype=None, names=None):
    """By name, for a fixed gradient of the result."""
    given = {**vars(layer), **layer.options}
    names = names or [name for name, value in given.items() if torch.is_tensor(value) and value.is_floating_point()]
    leaves = {name: given[name].detach().to(dtype or given[name].dtype).requires_grad_() for name in names}
    options = {name: leaves.get(name, value) for name, value in layer.options.items()}
    y = run(replace(layer, **{name: leaves[name] for name in leaves.keys() - options}, options=options))
    dy = normal(*y.shape, device=y.device, seed=1)
    return dict(zip(names, torch.autograd.grad(y, list(leaves.values()), dy.to(y.dtype)), strict=True))


def ours(layer, names=None):
    return gradients(layer, lambda own: own.run(), names=names)


def exact(layer, names=None):
    return gradients(layer, lambda own: own.exact(), torch.float64, names)


def check(found, expected, dtype, roundings=2):
    """The gates and ups are rounded, then their gradients, then each expert's part and the sum."""
    assert found.keys() == expected.keys()
    for name, gradient in found.items():
        rows = 1 if name == "weights" else len(gradient)  # an expert's matrix counts as one
        assert_rows_close(gradient.reshape(rows, -1), expected[name].reshape(rows, -1), roundings, dtype)


def with_gaps(layer):
    """Expert 1 gets nothing, and some slots have no expert."""
    layer.ids[layer.ids == 1] = 3
    layer.ids[::5, 1] = -1
    layer.ids[1::7, 1] = 4
    return layer


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_reference(activation):
    clamps = {"alpha": 1.3, "limit": 0.9} if activation == "swiglu_oai" else {}
    layer = with_gaps(random_layer("cpu", 20, SHAPE, torch.float64, biased=True, activation=activation, **clamps))
    layer.weights = layer.weights.double()
    torch.testing.assert_close(ours(layer), exact(layer))


@both_mainloops
def test_the_kernels(device, launches, mainloop):
    layer = with_gaps(random_layer(device, 150, SHAPE))
    found = ours(layer)
    check(found, exact(layer), torch.bfloat16)
    assert not found["gate_up"][1].any()
    assert not found["down"][1].any()
    assert not found["weights"][layer.ids == -1].any()
    assert launches[-7:] == [
        *("moe_sort", "grouped_gemm_gate_up", "intermediate_gradient", "weight_gradient"),
        *("input_gradient", "moe_combine", "weight_gradient"),
    ]

    def by_pytorch(own):
        return reference(own.x, Experts(*own.gate_up.chunk(2, 1), own.down), own.ids.clamp(0, 3), own.weights)

    layer.ids.clamp_(0, 3)
    found, usual, expected = ours(layer), gradients(layer, by_pytorch), exact(layer)
    for name, gradient in expected.items():
        assert torch.dist(found[name], gradient) <= torch.dist(usual[name], gradient), name


@pytest.mark.slow
@both_mainloops
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_wide_tiles_activations_and_biases(device, mainloop, activation):
    layer = with_gaps(random_layer(device, 40, (4, 2, 264, 136), torch.float16, biased=True, activation=activation))
    with with_tiles(device, block_m=128, block_n=256, stages=3):
        check(ours(layer), exact(layer), torch.float16)


@pytest.mark.slow
def test_a_clamp_passes_no_gradient(device):
    layer = random_layer(device, 40, SHAPE, torch.float16, activation="swiglu_oai", limit=1.0625)
    layer.x, layer.gate_up = (layer.x * 2).round() / 2, (layer.gate_up * 4).round() / 4  # so no gate is near the limit
    check(ours(layer), exact(layer), torch.float16)


@pytest.mark.slow
@both_mainloops
@pytest.mark.parametrize("up_format", ["Q8_0", "BF16"])
def test_through_quantised_weights(device, launches, mainloop, up_format):
    layer, generator = random_layer(device, 40, (4, 2, 128, 96)), torch.Generator(device).manual_seed(0)
    gate, up = (random_weight((4, 96, 128), format, generator) for format in ("Q8_0", up_format))
    down = random_weight((4, 128, 96), "Q4_0", generator)
    both = torch.cat([gate.dequantize(), up.float() if up_format == "BF16" else up.dequantize()], 1)
    expected = exact(replace(layer, gate_up=both, down=down.dequantize()), ["x", "weights"])
    check(ours(replace(layer, gate_up=(gate, up), down=down), ["x", "weights"]), expected, torch.bfloat16)
    assert "weight_gradient" not in launches


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["pair", "view", "checkpoint", "compile"])
def test_other_ways_to_call_it_change_no_bit(device, way):
    layer = random_layer(device, 150, SHAPE)

    def plain(own):
        return ws.moe(own.x, own.gate_up, own.down, own.ids, own.weights)

    ways = {
        "pair": lambda own: plain(replace(own, gate_up=own.gate_up.chunk(2, 1))),
        "view": lambda own: plain(replace(own, x=misaligned(own.x))).T.contiguous().T,
        "checkpoint": lambda own: checkpoint(plain, own, use_reentrant=False),
        "compile": torch.compile(plain, fullgraph=True, backend="aot_eager"),
    }
    torch.testing.assert_close(gradients(layer, ways[way]), ours(layer), rtol=0, atol=0)


def assert_autocast_changes_no_bit(layer):
    def results():
        return layer.run(), ours(layer), ws.linear(layer.x, layer.gate_up[0], out_dtype=torch.float32)

    expected = results()
    with torch.autocast(layer.x.device.type, torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_autocast_leaves_the_reference_alone():
    assert_autocast_changes_no_bit(random_layer("cpu", 20, SHAPE, biased=True))


def test_autocast_leaves_the_kernels_alone(device):
    assert_autocast_changes_no_bit(random_layer(device, 150, SHAPE, biased=True))


@pytest.mark.portable
def test_with_no_tensor_cores_it_says_that_pytorch_computes_them(device):
    layer = random_layer(device, 2)
    with pytest.warns(UserWarning, match="runs in PyTorch"):
        check(ours(layer), exact(layer), torch.bfloat16)


def test_no_tokens_give_zeros():
    found = ours(random_layer("cpu", 0, SHAPE))
    assert found["x"].shape == (0, 136)
    assert not found["gate_up"].any()


def test_a_second_derivative_is_an_error():
    layer = random_layer("cpu", 3, SHAPE)
    layer.x.requires_grad_()
    (slope,) = torch.autograd.grad(layer.run().sum(), layer.x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        slope.sum().backward()


@pytest.mark.parametrize("pair", [False, True])
def test_the_op_keeps_pytorchs_rules(pair):
    layer = random_layer("cpu", 3, SHAPE, torch.float32, biased=True)
    gate, up = layer.gate_up.chunk(2, 1) if pair else (layer.gate_up, None)
    biases = *layer.options["gate_up_bias"].chunk(2, 1), layer.options["down_bias"]
    flat = layer.x, layer.ids, layer.weights, gate, None, "", up, None, "", layer.down, None, "", *biases
    leaves = [
        value.clone().requires_grad_(value.is_floating_point()) if torch.is_tensor(value) else value for value in flat
    ]
    layer.run()  # registers the op
    torch.library.opcheck(torch.ops.warpsmith.moe, (*leaves, "silu", 1.0, 1.0))
