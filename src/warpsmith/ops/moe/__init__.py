"""The MoE layer: the public `moe`, and `feed_forward`, the same kernels with their prologue and epilogue."""

from typing import Any

import torch

from warpsmith import formats, jit
from warpsmith.ops import checks
from warpsmith.ops.epilogue import finish
from warpsmith.ops.linear import LIBRARY_TOKENS, project
from warpsmith.ops.moe import arguments, plan, schedule
from warpsmith.ops.moe.arguments import Halves, halves
from warpsmith.ops.moe.experts import Activation, Experts, Mixture
from warpsmith.ops.moe.plan import Routes
from warpsmith.ops.moe.reference import all_at_once, reference
from warpsmith.ops.norm import Norm, rms_norm
from warpsmith.ops.route import choose
from warpsmith.ops.tracing import needs_custom_op

__all__ = ["Activation", "Experts", "Mixture", "feed_forward", "moe"]


def moe(
    x: torch.Tensor,
    gate_up: Halves,
    down: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    activation: str = "silu",
    gate_up_bias: Halves | None = None,
    down_bias: torch.Tensor | None = None,
    alpha: float = 1.702,
    limit: float = 7.0,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the sum over its slots of weight * down(activation(gate(x), up(x))), in FP32.

    x is [tokens, hidden]. gate_up is [experts, 2 * inner, hidden] with the gate rows first, or a pair (gate, up);
    down is [experts, hidden, inner]. Their biases have the same shapes less the last dimension. ids (int32 or
    int64) and weights are [tokens, top_k]; an id that names no expert adds nothing. `activation` is "silu", "gelu",
    "gelu_tanh" or "swiglu_oai", which alone uses `alpha` and `limit`.
    """
    function = Activation(activation, alpha, limit)
    arguments.check(x, gate_up, down, ids, weights, function, gate_up_bias, down_bias, out)
    gate, up = halves(gate_up)
    gate_bias, up_bias = (None, None) if gate_up_bias is None else halves(gate_up_bias)
    tensors = x, ids, weights, gate, up, down, gate_bias, up_bias, down_bias
    if needs_custom_op(*tensors):
        y: torch.Tensor = _moe_op(*tensors, *function)
    else:
        y = _moe(x, Experts(gate, up, down, function, gate_bias, up_bias, down_bias), ids, weights, out)
    return y if out is None or y is out else out.copy_(y)


def feed_forward(
    x: torch.Tensor,
    mixture: Mixture,
    *,
    norm: Norm,
    residual: torch.Tensor,
    dtype: torch.dtype,
    scale: float = 1.0,
    prefetch: torch.Tensor | None = None,
) -> torch.Tensor:
    """residual + scale * mixture(norm(x)). x, the residual and the result are float32 [tokens, hidden].

    For one token this is three launches: the router, which also starts on `prefetch`, and the two halves.
    """
    experts, router, routing = mixture
    gpu, tokens = checks.kernels_for(x, dtype), len(x)
    fused = norm if gpu is not None and tokens == 1 else None
    if fused is None:
        x = rms_norm(x, norm, dtype)

    if router is None or routing is None:
        if gpu is None or (x.is_cuda and tokens > LIBRARY_TOKENS):
            return _dense(x, experts, residual, scale)
        routes = plan.DENSE
    else:
        logits = project(x, router, norm=fused, dtype=dtype, out_dtype=torch.float32, prefetch=prefetch)
        count, hidden, inner = experts.down.shape
        if gpu is not None and tokens <= plan.warp_tokens(
            schedule.Shape(count, routing.top_k, hidden, inner)
        ):
            routes = Routes.from_logits(logits, routing)
        else:
            ids, weights = choose(logits, routing)
            if gpu is None or _library_is_faster(gpu, experts, ids):
                return finish(_sorted(x, experts, ids, weights), residual, scale, torch.float32)
            routes = Routes.given(ids, weights)

    y = torch.empty_like(residual)
    plan.launch(gpu, x, experts, routes, y, dtype, fused, residual, scale)
    return y


def _moe(
    x: torch.Tensor,
    experts: Experts,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The result, in `out` if kernels can write there."""
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is None or _library_is_faster(gpu, experts, ids):
        return _sorted(x, experts, ids, weights).to(x.dtype)
    x = checks.packed(x)
    y = out if out is not None and out.is_contiguous() else torch.empty_like(x)
    if x.shape[0]:
        weights = weights.float() if weights.dtype == torch.float64 else weights
        plan.launch(gpu, x, experts, Routes.given(ids, weights), y, x.dtype)
    return y


def _library_is_faster(gpu: jit.Gpu, experts: Experts, ids: torch.Tensor) -> bool:
    """Whether PyTorch's grouped product takes this layer, without waiting for the GPU, and beats more launches."""
    return (
        ids.numel() > 2 * schedule.MOST_PAIRS
        and gpu.arch in ("sm_90a", "sm_100")
        and len(experts.down) < 1024
        and all(w.is_cuda and w.dtype == torch.bfloat16 and formats.is_aligned(w) for w in experts[:3])
    )


def _sorted(x: torch.Tensor, experts: Experts, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (
        reference(x, experts, ids, weights, all_at_once) if x.is_cuda else reference(x, experts, ids, weights)
    )


def _dense(x: torch.Tensor, experts: Experts, residual: torch.Tensor, scale: float) -> torch.Tensor:
    gate, up, down, activation, *biases = experts
    gate_bias, up_bias, down_bias = (None if bias is None else bias[0] for bias in biases)
    inner = activation(
        project(x, gate[0], gate_bias, dtype=x.dtype), project(x, up[0], up_bias, dtype=x.dtype)
    )
    return project(inner, down[0], down_bias, residual=residual, scale=scale, dtype=x.dtype)


def _unpacked(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    gate, up, down, gate_bias, up_bias, down_bias, *activation = rest
    return _moe(
        x, Experts(gate, up, down, Activation(*activation), gate_bias, up_bias, down_bias), ids, weights
    )


_moe_op = torch.library.custom_op(
    "warpsmith::moe",
    _unpacked,
    mutates_args=(),
    schema="(Tensor x, Tensor ids, Tensor weights, Tensor gate, Tensor up, Tensor down, Tensor? gate_bias, "
    "Tensor? up_bias, Tensor? down_bias, str activation, float alpha, float limit) -> Tensor",
)
_moe_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
