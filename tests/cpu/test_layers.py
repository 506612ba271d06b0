"""Attention against FP64, the feed-forward sublayer against its reference, and whole models against both."""

from dataclasses import replace

import pytest
import torch

from tests.ops.attention.scenes import Scene, layer
from warpsmith.formats.samples import random_weight
from warpsmith.ops.moe import Activation, Experts, MoeLayer, feed_forward
from warpsmith.ops.moe.layer import ACTIVATIONS, SHARED_GATE
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing

CPU, FP32 = torch.device("cpu"), torch.float32

ATTENTION = {
    "plain": ((4, 2, 64), {}),
    "odd sizes": ((7, 1, 22), {"norm": "whole", "clip": 1.5, "rotated": 10, "interleaved": True}),
    "windowed": ((3, 3, 16), {"window": 45, "sinks": True}),
    "gated": ((4, 2, 48, True), {"norm": "head", "rotated": 16}),
    "widest": ((2, 1, 512, False, True), {"value_epsilon": 0.1, "window": 1}),
}


@pytest.mark.parametrize("kind", ATTENTION)
@pytest.mark.parametrize("dtype", [FP32, torch.bfloat16, torch.float16], ids=str)
def test_attention(cpu, kind, dtype):
    heads, options = ATTENTION[kind]
    attention = layer(CPU, heads, **options)
    Scene.decode(attention, [0, 31, 32, 600], dtype).check()
    Scene.prefill(attention, [(40, 1), (0, 37), (290, 3), (95, 10)], dtype).as_in_a_graph(decodes=1).check()


def test_attention_over_more_keys_than_the_splits_usually_hold(cpu):
    Scene.decode(layer(CPU, (2, 1, 8), context=4512, sinks=True), [4499], FP32).check()


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def moe(count, routing, activation="silu", formats=("F32",) * 3, hidden=64, inner=40, **options):
    generator = torch.Generator().manual_seed(count)
    shapes = (count, inner, hidden), (count, inner, hidden), (count, hidden, inner)
    matrices = [random_weight(shape, format, generator) for shape, format in zip(shapes, formats, strict=True)]
    biases = [normal(*shape[:2], seed=seed) for seed, shape in enumerate(shapes)]
    experts = Experts(*matrices, Activation(activation, 1.702, 1.5), *biases)
    return MoeLayer(experts, routing and normal(count, hidden) / 8, routing, **options)


def run(layer, tokens, shared=None):
    hidden = layer.experts.down.shape[1]
    x, residual, norm = 3 * normal(tokens, hidden, seed=1), normal(tokens, hidden, seed=2), Norm(normal(hidden), 0.1)
    return feed_forward(x, layer, norm=norm, dtype=FP32, residual=residual, scale=0.5, shared=shared)


BIAS = normal(16, seed=3) / 4
LAYERS = {
    **{name: lambda name=name: moe(1, None, name) for name in ACTIVATIONS},
    "softmax": lambda: moe(16, Routing(3), router_bias=BIAS),
    "unnormalised": lambda: moe(16, Routing(2, renormalize=False, groups=4, top_groups=1, group_score="max")),
    "grouped": lambda: moe(16, Routing(4, "sigmoid", True, BIAS, groups=4, top_groups=2, scale=2.5)),
    "scaled": lambda: moe(16, Routing(2, expert_scales=BIAS), router_norm=Norm(normal(64, seed=4), 0.2)),
    "tied": lambda: replace(moe(16, Routing(5)), router=torch.zeros(16, 64)),
    "three formats": lambda: moe(4, Routing(2), formats=("Q4_K", "IQ4_XS", "Q5_0"), hidden=256, inner=96),
}


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("tokens", [1, 2, 19])
def test_feed_forward(cpu, by_reference, kind, tokens):
    layer = LAYERS[kind]()
    torch.testing.assert_close(run(layer, tokens), by_reference(run, layer, tokens), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("gate", [None, SHARED_GATE])
def test_a_shared_expert(cpu, by_reference, gate):
    routed, shared = moe(8, Routing(2)), moe(1, gate, inner=72)
    torch.testing.assert_close(run(routed, 5, shared), by_reference(run, routed, 5, shared), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_nan_logit_is_not_routed_around(cpu, scoring):
    layer = moe(16, Routing(2, scoring))
    layer.router[11, 0] = torch.nan
    assert run(layer, 3).isnan().all()


def test_the_number_of_threads_changes_no_bit(cpu):
    """Seven threads are more than most test machines have cores, so some are put aside in the middle of their work."""
    experts, attention, before = LAYERS["three formats"](), layer(CPU, (4, 2, 64)), torch.get_num_threads()
    results = []
    try:
        for threads in 1, 2, 7:
            torch.set_num_threads(threads)
            scene = Scene.prefill(attention, [(700, 2), (0, 70)], FP32)
            results.append(torch.cat([x.flatten() for x in (run(experts, 1), run(experts, 300), scene.run())]))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)
