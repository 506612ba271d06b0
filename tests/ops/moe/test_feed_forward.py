from dataclasses import replace

import pytest
import torch

from tests.ops.compare import assert_rows_close, exact_norm, normal
from tests.ops.moe.layers import random_layer
from warpsmith import jit
from warpsmith.ops.linear import project_and_score
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.moe import Activation, Experts, MoeLayer, feed_forward
from warpsmith.ops.moe.decode import GemvLauncher
from warpsmith.ops.moe.launcher import KernelSpec
from warpsmith.ops.moe.layer import Routes
from warpsmith.ops.moe.select import Caller, select
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing, routing

RULES = {
    "softmax": (16, Routing(2)),
    "unnormalised": (16, Routing(2, renormalize=False)),
    "grouped": (16, Routing(2, "sigmoid", groups=4, top_groups=2, scale=2.5)),
    "gated": (1, Routing(1, "sigmoid", renormalize=False)),
    "dense": (1, None),
}


def check(device, tokens, kind, dtype):
    count, rule = RULES[kind]
    layer = random_layer(device, tokens, (count, rule.top_k if rule else 1, 64, 40), dtype, biased=True)
    x, residual = (normal(tokens, 64, deviation=3, dtype=torch.float32, device=device, seed=seed) for seed in (1, 2))
    norm = Norm(1 + normal(64, deviation=0.2, dtype=torch.float32, device=device), 0.1)
    router = normal(count, 64, deviation=0.2, dtype=dtype, device=device) if rule else None
    biases = *layer.options["gate_up_bias"].chunk(2, 1), layer.options["down_bias"]
    experts = Experts(*layer.gate_up.chunk(2, 1), layer.down, Activation(), *biases)

    y = feed_forward(
        x,
        MoeLayer(experts, router, rule),
        norm=norm,
        residual=residual,
        scale=0.5,
        dtype=dtype,
    )

    normed = exact_norm(x, norm)
    ids, weights = layer.ids, torch.ones_like(layer.weights)
    if rule:
        ids, weights = routing.reference(normed @ router.double().T, rule)
    exact = replace(layer, x=normed, ids=ids, weights=weights).exact()
    assert_rows_close((y - residual) / 0.5, exact, roundings=3, dtype=dtype if tokens > 1 else torch.float32)


@pytest.mark.parametrize("kind", RULES)
@pytest.mark.parametrize("tokens", [1, 2, 19])
def test_kernels(device, tokens, kind):
    check(device, tokens, kind, torch.float16)


@pytest.mark.parametrize("kind", RULES)
def test_reference(kind):
    check("cpu", 5, kind, torch.float32)


def test_one_token_in_bf16(device):
    check(device, 1, "softmax", torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 19])
def test_a_router_with_its_own_norm_and_bias_scales_each_expert_and_needs_no_residual(device, tokens):
    def floats(*shape, seed):
        return normal(*shape, deviation=1, dtype=torch.float32, device=device, seed=seed)

    dtype, layer = torch.float16, random_layer(device, tokens, (16, 2, 64, 40), torch.float16)
    x, norms, scales = (
        floats(tokens, 64, seed=1),
        [Norm(floats(64, seed=seed), 0.1) for seed in (2, 3)],
        floats(16, seed=4),
    )
    router, bias = floats(16, 64, seed=5).to(dtype) / 8, floats(16, seed=6).to(dtype)
    experts, rule = Experts(*layer.gate_up.chunk(2, 1), layer.down), Routing(2, expert_scales=scales)
    y = feed_forward(
        x, MoeLayer(experts, router, rule, router_bias=bias, router_norm=norms[1]), norm=norms[0], dtype=dtype
    )

    best, ids = (exact_norm(x, norms[1]) @ router.double().T + bias).topk(2)
    exact = replace(layer, x=exact_norm(x, norms[0]), ids=ids, weights=best.softmax(1) * scales[ids]).exact()
    assert_rows_close(y, exact, roundings=3, dtype=dtype if tokens > 1 else torch.float32)


@pytest.mark.parametrize("rule", [Routing(3), Routing(3, renormalize=False), Routing(3, "sigmoid", scale=2.5)])
@pytest.mark.parametrize(("count", "hidden", "width"), [(7, 64, 24), (40, 1048, 2600)])
def test_a_folded_router_routes_as_the_router_would_after_the_projection(device, launches, rule, count, hidden, width):
    dtype, layer = torch.float16, random_layer(device, 1, (count, 3, hidden, 40), torch.float16)
    mixed = normal(1, width, dtype=dtype, device=device, seed=1)
    residual = normal(1, hidden, deviation=3, dtype=torch.float32, device=device, seed=2)
    output = normal(hidden, width, deviation=4 * width**-0.5, dtype=dtype, device=device, seed=3)
    router = normal(count, hidden, deviation=hidden**-0.5, dtype=dtype, device=device, seed=4)
    norm = Norm(1 + normal(hidden, deviation=0.2, dtype=torch.float32, device=device), 2.0)
    mixture = MoeLayer(Experts(*layer.gate_up.chunk(2, 1), layer.down), router, rule)

    folded = FoldedRouter(residual.new_empty(count, hidden), mixed.new_empty(count, width))
    folded.fill(router, norm.weight, output, 0.5)
    x, scores = project_and_score(jit.gpu_for(device), mixed, output, residual, 0.5, folded)
    y = feed_forward(x, mixture, norm=norm, dtype=dtype, scores=scores)
    assert len(launches) == 3

    stream = residual + 0.5 * mixed.double() @ output.double().T
    assert_rows_close(x, stream, roundings=3)
    assert_rows_close(scores, stream * norm.weight @ router.double().T, dtype=dtype)
    ids, weights = routing.reference(exact_norm(stream, norm) @ router.double().T, rule)
    assert_rows_close(y, replace(layer, x=exact_norm(stream, norm), ids=ids, weights=weights).exact(), dtype=dtype)


@pytest.mark.parametrize("levels", [1, 3, 40, 10**6])
def test_both_halves_break_ties_alike(device, levels):
    layer, rule = random_layer(device, 2, (70, 6, 16, 8)), Routing(6)
    seeded = torch.Generator().manual_seed(levels)
    logits = (torch.randint(levels, (2, 70), generator=seeded) / levels - 0.5).to(device)
    logits[1, ::3] = -torch.inf
    routes, y = Routes.from_logits(logits, rule), torch.empty_like(layer.x)
    experts = Experts(*layer.gate_up.chunk(2, 1), layer.down)
    gpu, traits = jit.gpu_for(device), experts.traits(6, y.dtype, Caller.ROUTED)
    spec = KernelSpec(gpu, traits, select(gpu, traits, 2), routes.constants, "silu", y.dtype)
    GemvLauncher(spec, experts).launch(layer.x, routes.argument, (y, None))
    ids, weights = routing.reference(logits, rule)
    assert_rows_close(y, replace(layer, ids=ids, weights=weights).exact())
