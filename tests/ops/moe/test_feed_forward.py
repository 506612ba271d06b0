from dataclasses import replace

import pytest
import torch

from tests.ops.compare import assert_rows_close, exact_norm, normal
from tests.ops.moe.layers import random_layer
from warpsmith.ops.moe import Activation, Experts, Mixture, feed_forward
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
        Mixture(experts, router, rule),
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


def test_one_token_is_three_launches(device, launches):
    check(device, 1, "softmax", torch.bfloat16)
    assert launches == ["warp_linear", "warp_gate_up", "warp_down"]
