"""The engine's feed-forward sublayer: the kernels of `moe`, with the norm, the top-k and the residual fused in."""

import torch
from torch import Tensor

from warpsmith.ops import checks
from warpsmith.ops.epilogue import finish
from warpsmith.ops.linear import prefers_cublas, project
from warpsmith.ops.moe import plan, schedule, shared_expert
from warpsmith.ops.moe.experts import Experts, MoeLayer
from warpsmith.ops.moe.library import by_sorting, library_is_faster
from warpsmith.ops.moe.plan import Routes
from warpsmith.ops.norm import Norm, fuses, rms_norm
from warpsmith.ops.route import choose


def feed_forward(
    x: Tensor,
    mixture: MoeLayer,
    *,
    norm: Norm,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    scale: float = 1.0,
    shared: MoeLayer | None = None,
    scores: Tensor | None = None,
) -> Tensor:
    """residual + scale * mixture(norm(x)). x, the residual and the result are float32 [tokens, hidden].

    For one token this is three launches: the router and the two halves. The `scores` of a `FoldedRouter` take the place
    of the first. A `shared` expert reads the same input and adds to the result, in the same launches if it can.
    """
    stream, experts, router, routing, table = x, mixture.experts, mixture.router, mixture.routing, mixture.table
    gpu, tokens = checks.kernels_for(x, dtype), len(x)
    joined = None if shared is None or gpu is None else shared_expert.join(gpu, mixture, shared, tokens)
    if shared is not None and joined is None:
        routed = feed_forward(x, mixture, norm=norm, dtype=dtype, residual=residual, scale=scale)
        return feed_forward(x, shared, norm=norm, dtype=dtype, residual=routed, scale=scale)

    fused = norm if gpu is not None and fuses(x) else None
    if fused is None:
        x = rms_norm(x, norm, dtype)

    if router is None or routing is None:
        if gpu is None or prefers_cublas(gpu, x):
            return _dense(x, experts, residual, scale)
        routes = plan.DENSE
    elif gpu is not None and scores is not None:
        routes = Routes.from_scores(scores, routing, stream, norm.epsilon)
    else:
        count, hidden, inner = experts.down.shape
        shape = schedule.Shape(count, routing.top_k, hidden, inner)
        if table is not None and gpu is not None and not plan.reads_offloaded(gpu, shape, tokens):
            table.gather()
            table = None
        source, router_norm = (x, fused) if mixture.router_norm is None else (stream, mixture.router_norm)
        rows = (router, *joined.gate) if joined else router
        logits = project(source, rows, mixture.router_bias, norm=router_norm, dtype=dtype, out_dtype=torch.float32)
        if gpu is not None and schedule.bucket(gpu, shape, tokens).schedule == "gemv":
            routes = Routes.from_logits(logits, routing)
        else:
            ids, weights = choose(logits, routing)
            if gpu is None or (table is None and library_is_faster(gpu, experts, ids)):
                return finish(by_sorting(x, experts, ids, weights), residual, scale, torch.float32)
            routes = Routes.given(ids, weights)

    y = stream.new_empty(stream.shape)
    layer = plan.Layer(gpu, experts, routes, tokens, (dtype, y.dtype), fused is not None, table, joined)
    layer.launch(x, routes.argument, (y, residual), fused, scale)
    return y


def _dense(x: Tensor, experts: Experts, residual: Tensor | None, scale: float) -> Tensor:
    gate, up, down, activation, *biases = experts
    gate_bias, up_bias, down_bias = (None if bias is None else bias[0] for bias in biases)
    inner = activation(project(x, gate[0], gate_bias, dtype=x.dtype), project(x, up[0], up_bias, dtype=x.dtype))
    return project(inner, down[0], down_bias, residual=residual, scale=scale, dtype=x.dtype, out_dtype=torch.float32)
