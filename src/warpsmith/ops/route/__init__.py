"""Router logits to each token's experts and their weights."""

import functools
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops import checks
from warpsmith.ops.route import trial
from warpsmith.ops.route.backward import backward, save
from warpsmith.ops.route.routing import WARPS, Routing, reference
from warpsmith.ops.tracing import needs_custom_op

__all__ = ["Routing", "choose", "route"]


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = True,
    selection_bias: torch.Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    group_score: str = "top2",
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's best `top_k` experts: int32 ids and float32 weights, both [tokens, top_k], best first.

    `scoring` ("softmax" or "sigmoid") turns logits [tokens, experts] into scores. `renormalize` makes the chosen
    ones sum to 1, which for a softmax is the same as taking it after the top-k; `scale` then multiplies them.
    `selection_bias` [experts] is added to the scores for the choice alone. With `groups`, only experts in the
    best `top_groups` are eligible, by the sum of a group's two best scores ("top2") or by its best ("max").
    Ties go to the lower id, and NaN ranks last. The weights are differentiable once, for the logits.
    """
    checks.check_tensor("logits", logits, ["tokens", "experts"], checks.FLOATS)
    routing = Routing(top_k, scoring, renormalize, selection_bias, groups, top_groups, group_score, scale)
    routing.check(logits)
    if not needs_custom_op(logits):
        return choose(logits, routing)
    ids, weights = _route_op(
        logits, top_k, scoring, bool(renormalize), selection_bias, groups, top_groups, group_score, scale
    )
    return ids, weights


def choose(logits: torch.Tensor, routing: Routing) -> tuple[torch.Tensor, torch.Tensor]:
    """`route`, for a rule that has been checked."""
    gpu = jit.gpu_for(logits.device)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, choose, logits, routing)
    if gpu is None:
        return reference(logits, routing)
    tokens, experts = logits.shape
    ids, weights = _results(logits, routing.top_k)
    if tokens:
        logits = (logits.float() if logits.dtype == torch.float64 else logits).contiguous()
        kernel = _kernel(gpu, routing.constants(logits.dtype, experts))
        kernel.launch(ceil_div(tokens, WARPS), WARPS * WARP, logits, routing.bias_argument(), tokens, ids, weights)
    return ids, weights


@functools.cache
def _kernel(gpu: jit.Gpu, constants: tuple[tuple[str, jit.Constant], ...]) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("route.cu"), WARPS=WARPS, **dict(constants))


def _results(logits: torch.Tensor, top_k: int, *_options: object) -> tuple[torch.Tensor, torch.Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_route_op = torch.library.custom_op(
    "warpsmith::route",
    lambda logits, *options: choose(logits, Routing(*options)),
    mutates_args=(),
    schema="(Tensor logits, int top_k, str scoring, bool renormalize, Tensor? selection_bias, int? groups, "
    "int? top_groups, str group_score, float scale) -> (Tensor, Tensor)",
)
_route_op.register_fake(_results)
_route_op.register_autograd(backward, setup_context=save)
