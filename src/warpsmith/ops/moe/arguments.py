"""The checks of `moe`."""

from typing import Any

import torch

from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight
from warpsmith.ops import checks
from warpsmith.ops.moe.experts import ACTIVATIONS, Activation
from warpsmith.ops.route.routing import MAX_EXPERTS, MAX_SLOTS

Halves = torch.Tensor | tuple[torch.Tensor, torch.Tensor]
WeightHalves = Weight | tuple[Weight, Weight]


def check(
    x: torch.Tensor,
    gate_up: WeightHalves,
    down: Weight,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: Activation,
    gate_up_bias: Halves | None,
    down_bias: torch.Tensor | None,
    out: torch.Tensor | None,
) -> None:
    tokens, hidden = checks.check_activations("x", x, ["tokens", "hidden"]).shape
    count, _, inner = checks.check_weight("down", down, ["experts", hidden, "inner"], x).shape
    checks.check_count("the number of experts in down", int(count), MAX_EXPERTS)
    for name, weight, rows in _parts("gate_up", gate_up, inner):
        checks.check_weight(name, weight, [count, rows, hidden], x)

    top_k = checks.check_tensor("ids", ids, [tokens, "top_k"], (torch.int32, torch.int64), x.device).shape[1]
    checks.check_count("the number of slots in ids", int(top_k), MAX_SLOTS)
    checks.check_tensor("weights", weights, [tokens, top_k], checks.FLOATS, x.device)

    checks.check_choice("activation", activation.name, ACTIVATIONS)
    checks.check_number("alpha", activation.alpha)
    if activation.limit != float("inf"):
        checks.check_number("limit", activation.limit)
    if gate_up_bias is not None:
        for name, bias, rows in _parts("gate_up_bias", gate_up_bias, inner):
            checks.check_tensor(name, bias, [count, rows], [x.dtype], x.device)
    if down_bias is not None:
        checks.check_tensor("down_bias", down_bias, [count, hidden], [x.dtype], x.device)
    if out is not None:
        checks.check_tensor("out", out, [tokens, hidden], [x.dtype], x.device)


def halves(value: Halves | WeightHalves) -> tuple[Any, ...]:
    """The gate's part and the up projection's, as views."""
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, torch.Tensor):
        return value.chunk(2, 1)
    return value[:, : value.shape[1] // 2], value[:, value.shape[1] // 2 :]


def _parts(name: str, value: object, inner: int) -> list[tuple[str, object, int]]:
    if not isinstance(value, tuple | list):
        return [(name, value, 2 * inner)]
    if len(value) != 2:
        raise ArgumentError(f"{name} holds {len(value)} items; it should be one tensor or a pair (gate, up)")
    return [(f"{name}[{index}]", part, inner) for index, part in enumerate(value)]
