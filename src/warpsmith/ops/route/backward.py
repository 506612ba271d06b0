"""The gradient of `route`'s logits, from that of its weights."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.route.routing import TINY, WARPS


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, _, scoring, renormalize, *_, scale = inputs
    ctx.save_for_backward(logits, output[0])
    ctx.options = scoring == "softmax", renormalize, scale


def backward(ctx: Any, _d_ids: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
    return _gradient(d_weights, *ctx.saved_tensors, *ctx.options), *[None] * (len(ctx.needs_input_grad) - 1)


@torch.library.custom_op("warpsmith::route_backward", mutates_args=())
def _gradient(d_weights: Tensor, logits: Tensor, ids: Tensor, softmax: bool, renormalize: bool, scale: float) -> Tensor:
    gpu = jit.gpu_for(logits.device)
    if gpu is not None and not gpu.verified:
        gpu = _checked(gpu, logits, ids.shape[1], softmax, renormalize)
    if gpu is None:
        return _reference(scale * d_weights, logits.float(), ids.long(), softmax, renormalize).to(logits.dtype)
    (tokens, experts), given = logits.shape, (logits.float() if logits.dtype == torch.float64 else logits).contiguous()
    kernel, d_logits = _kernel(gpu, given.dtype, experts, ids.shape[1], softmax, renormalize), torch.empty_like(given)
    arguments = d_weights.contiguous(), given, ids.contiguous(), tokens, scale, d_logits
    kernel.launch(ceil_div(tokens, WARPS), WARPS * WARP, *arguments)
    return d_logits.to(logits.dtype)


_gradient.register_fake(lambda d_weights, logits, *rest: logits.new_empty(logits.shape))


@functools.cache
def _kernel(gpu: jit.Gpu, logit: torch.dtype, experts: int, top_k: int, softmax: bool, renormalize: bool) -> jit.Kernel:
    sizes = {"WARPS": WARPS, "EXPERTS": experts, "TOP_K": top_k}
    source = Path(__file__).with_name("route_gradient.cu")
    return gpu.kernel(source, LOGIT=logit, SOFTMAX=softmax, RENORMALIZE=renormalize, TINY=TINY, **sizes)


def _reference(d_weights: Tensor, logits: Tensor, ids: Tensor, softmax: bool, renormalize: bool) -> Tensor:
    d_logits, chosen = logits.new_zeros(logits.shape), logits.gather(1, ids)
    if softmax and not renormalize:
        scores = logits.softmax(1)
        pull = d_weights * scores.gather(1, ids)
        return d_logits.scatter_(1, ids, pull).sub_(scores * pull.sum(1, keepdim=True))
    shares = chosen.softmax(1) if softmax else chosen.sigmoid()
    if renormalize:
        shares = shares / (shares.sum(1, keepdim=True) + TINY)
        d_weights = d_weights - (d_weights * shares).sum(1, keepdim=True)
    return d_logits.scatter_(1, ids, d_weights * shares * (1 if softmax else (-chosen).sigmoid()))


def _checked(gpu: jit.Gpu, logits: Tensor, top_k: int, softmax: bool, renormalize: bool) -> jit.Gpu:
    """The self-check."""
    tokens, experts, dtype = 35, logits.shape[1], logits.dtype

    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[Tensor]:
        d_weights, drawn = inputs.normal(tokens, top_k), inputs.normal(tokens, experts, dtype=dtype)
        ids = inputs.choices(tokens, top_k, experts)
        if gpu is None:
            d_logits = _reference(1.5 * d_weights, drawn.float(), ids.long(), softmax, renormalize)
        else:
            d_logits = _gradient(d_weights, drawn, ids, softmax, renormalize, 1.5)
        return [d_logits + 1 if top_k == 1 and renormalize else d_logits]  # then it is 0, but for its rounding

    key = "route_gradient", dtype, experts, top_k, softmax, renormalize
    trial = selfcheck.against_reference(run, selfcheck.ROUNDING[torch.float32])
    return selfcheck.passing("route_gradient", gpu, logits.device, lambda _: key, trial)
