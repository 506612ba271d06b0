"""The gradient of `route`'s logits, from that of its weights."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpsmith import jit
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
