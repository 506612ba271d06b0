"""The layer for many tokens, on each of the GEMM's two mainloops."""

from dataclasses import replace

import pytest
import torch

from tests.ops.compare import assert_rows_close, misaligned, normal
from tests.ops.mainloops import both_mainloops, with_tiles
from tests.ops.moe.layers import random_layer
from warpsmith import jit
from warpsmith.formats.samples import random_weight
from warpsmith.ops.moe import Experts, prefill
from warpsmith.ops.moe.launcher import KernelSpec
from warpsmith.ops.moe.layer import Routes
from warpsmith.ops.moe.select import Kind, Plan

SHAPE = 4, 2, 136, 72


def check(layer, exact=None):
    """The inner values are rounded, then each expert's result, and then their sum."""
    assert_rows_close(layer.run(), layer.exact() if exact is None else exact, roundings=1.5)


@both_mainloops
def test_any_routing(device, mainloop):
    layer = random_layer(device, 100, SHAPE)
    check(layer)

    layer.ids[:] = 2
    layer.ids[:40, 1] = torch.tensor([-1, 4, 2**30, 0]).repeat(10)
    layer.weights[layer.ids == -1] = torch.nan
    check(layer)

    layer.ids[:] = -1
    assert not layer.run().any()


@both_mainloops
def test_a_token_that_is_not_a_number_spoils_no_other(device, mainloop):
    layer = random_layer(device, 100, SHAPE)
    clean = layer.run()
    layer.x[7] = torch.nan
    spoilt = (layer.run() != clean).any(1)
    assert spoilt.nonzero().flatten().tolist() == [7]


@both_mainloops
def test_wide_tiles_biases_and_interleaved_rows(device, mainloop):
    options = {"activation": "swiglu_oai", "alpha": 1.3, "limit": 0.9}
    layer = random_layer(device, 70, (4, 2, 264, 136), torch.float16, biased=True, **options)
    stored = torch.stack(layer.gate_up.chunk(2, 1), 2).flatten(1, 2)
    with with_tiles(device, block_n=256, stages=3):
        check(replace(layer, gate_up=(stored[:, ::2], stored[:, 1::2]), ids=layer.ids.long()), layer.exact())


@both_mainloops
def test_each_matrix_in_a_format_of_its_own(device, mainloop):
    layer, generator = random_layer(device, 80, (4, 2, 256, 96)), torch.Generator(device).manual_seed(0)
    gate, down = random_weight((4, 96, 256), "IQ4_XS", generator), random_weight((4, 256, 96), "Q8_0", generator)
    up = layer.gate_up[:, 96:]
    exact = replace(layer, gate_up=torch.cat([gate.dequantize(), up], 1), down=down.dequantize()).exact()
    assert_rows_close(replace(layer, gate_up=(gate, up), down=down).run(), exact, roundings=2)  # and each weight


@pytest.mark.restricted
def test_rounds_and_views_change_no_bit(device, launches, monkeypatch):
    layer = random_layer(device, 100, SHAPE)
    expected = layer.run()
    monkeypatch.setattr(prefill, "EXPERT_OUT_BYTES", 40 * 2 * 136 * 2)
    assert torch.equal(replace(layer, x=misaligned(layer.x), down=layer.down.clone()).run(), expected)
    assert launches.count("moe_sort") == 1 + 3


@pytest.mark.slow
@both_mainloops
def test_offsets_past_32_bits(device, mainloop):
    layer = random_layer(device, 100, SHAPE)

    def spread(weight):  # on the CPU, pages that are never touched cost nothing
        stride = 2**31 // 3 // 8 * 8 + 8
        return weight.new_empty(4 * stride).as_strided(weight.shape, (stride, weight.shape[2], 1)).copy_(weight)

    assert torch.equal(replace(layer, gate_up=spread(layer.gate_up), down=spread(layer.down)).run(), layer.run())


@pytest.mark.restricted
@pytest.mark.parametrize(("experts", "tokens"), [(60, 1), (60, 1500), (4096, 300)])
def test_moe_sort_is_a_stable_sort(device, experts, tokens):
    ids = (normal(tokens, 6, dtype=torch.float32, device=device).abs() ** 2 * experts / 4).int() - 1
    weight, x = normal(8, 8, device=device).expand(experts, 8, 8), normal(tokens, 8, device=device)
    routes = Routes.given(ids, ids.float())
    traits = Experts(*[weight] * 3).traits(6, x.dtype)
    spec = KernelSpec(jit.gpu_for(device), traits, Plan(Kind.GROUPED_GEMM), routes.constants, "silu", x.dtype)
    found = prefill.moe_sort(spec, x, routes.argument, 64)

    owners, order = ids.where((ids >= 0) & (ids < experts), experts).flatten().sort(stable=True)
    starts = torch.searchsorted(owners, torch.arange(experts + 1, device=device)).tolist()
    assert found.starts.tolist() == starts
    assert found.assignments[: starts[-1]].tolist() == order[: starts[-1]].tolist()
    assert found.tiles.view(-1, 3)[: found.tile_count].tolist() == [
        [expert, first, min(64, starts[expert + 1] - first)]
        for expert in range(experts)
        for first in range(starts[expert], starts[expert + 1], 64)
    ]
