"""The engine's feed-forward sublayer: the kernels of `moe`, with the norm, the top-k and the residual fused in."""

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops import checks
from warpsmith.ops.cpu import cpu_for
from warpsmith.ops.gemm.epilogue import bias_argument, finish
from warpsmith.ops.linear import Stack, project
from warpsmith.ops.moe import trial
from warpsmith.ops.moe.api import BY_PYTORCH, LAUNCHERS
from warpsmith.ops.moe.launcher import KernelSpec, Launcher, kernel_of
from warpsmith.ops.moe.layer import DENSE_ROUTES, SHARED_GATE, Experts, MoeLayer, Routes
from warpsmith.ops.moe.select import Caller, Kind, MoeTraits, Plan, SharedTraits, select
from warpsmith.ops.norm import Norm, rms_norm
from warpsmith.ops.route import choose

_THREADS = 256  # of `activate_rows`


def feed_forward(
    x: Tensor,
    layer: MoeLayer,
    *,
    norm: Norm | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    scale: float = 1.0,
    shared: MoeLayer | None = None,
    scores: Tensor | None = None,
) -> Tensor:
    """residual + scale * layer(norm(x)). x, the residual and the result are float32 [tokens, hidden].

    Without a norm, x is in `dtype`.

    For one token this is three launches: the router and the two halves. The `scores` of a `FoldedRouter` take the place
    of the first. A `shared` expert reads the same input and adds to the result, in the same launches if it can.
    """
    if cpu := cpu_for(x.device, dtype):
        return cpu.feed_forward(x, layer, shared, norm, residual, scale)
    gpu, traits = checks.kernels_for(x, dtype), _traits(layer, dtype, shared, norm is not None)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked_sublayer(gpu, feed_forward, traits, x, layer, shared, scores is not None)
    plan = select(gpu, traits, x.shape[0])
    if shared is not None and not plan.fuses_shared:
        routed = feed_forward(x, layer, norm=norm, dtype=dtype, residual=residual, scale=scale)
        return feed_forward(x, shared, norm=norm, dtype=dtype, residual=routed, scale=scale)

    if plan.kind is Kind.STACKED:
        assert gpu is not None
        return _as_stack(gpu, x, layer, traits, norm, residual, scale)
    fused_norm = norm if plan.fuses_norm else None
    rows = x if fused_norm or norm is None else rms_norm(x, norm, dtype)
    if plan.kind is Kind.LINEAR:
        return _as_linear_layers(rows, layer.experts, residual, scale)
    if plan.gathers:
        assert layer.table is not None
        layer.table.gather()

    if layer.router is None or layer.routing is None:
        routes = DENSE_ROUTES
    elif scores is not None and norm is not None and plan.fuses_top_k:
        routes = Routes.from_scores(scores, layer.routing, x, norm.epsilon)
    else:
        router = layer.router if shared is None or shared.router is None else (layer.router, shared.router)
        source, router_norm = (rows, fused_norm) if layer.router_norm is None else (x, layer.router_norm)
        logits = _logits(source, router, layer.router_bias, router_norm, dtype)
        if plan.fuses_top_k:
            routes = Routes.from_logits(logits, layer.routing)
        else:
            ids, weights = choose(logits, layer.routing)
            if plan.kind in BY_PYTORCH:
                return finish(BY_PYTORCH[plan.kind](rows, layer.experts, ids, weights), residual, scale, torch.float32)
            routes = Routes.given(ids, weights)

    assert gpu is not None
    y = x.new_empty(x.shape, dtype=torch.float32)
    launcher = _launcher(gpu, layer, traits, plan, routes, shared)
    launcher.launch(rows, routes.argument, (y, residual), fused_norm, scale)
    return y


def plan_of(
    gpu: jit.Gpu | None, layer: MoeLayer, tokens: int, dtype: torch.dtype, shared: MoeLayer | None = None
) -> Plan:
    """The plan by which `feed_forward` runs so many tokens."""
    return select(gpu, _traits(layer, dtype, shared), tokens)


def route_tokens(x: Tensor, layer: MoeLayer, *, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The ids and routing weights that `feed_forward` finds for x, in a layer that has a router."""
    assert layer.router is not None
    assert layer.routing is not None
    return choose(_logits(x, layer.router, layer.router_bias, layer.router_norm or norm, dtype), layer.routing)


def _logits(x: Tensor, router: Stack, bias: Tensor | None, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    return project(x, router, bias, norm=norm, dtype=dtype, out_dtype=torch.float32)


def _as_linear_layers(x: Tensor, experts: Experts, residual: Tensor | None, scale: float) -> Tensor:
    (gate, up, down, activation, *biases), dtype = experts, x.dtype
    gate_bias, up_bias, down_bias = (None if bias is None else bias[0] for bias in biases)
    intermediate = activation(project(x, gate[0], gate_bias, dtype=dtype), project(x, up[0], up_bias, dtype=dtype))
    return project(
        intermediate, down[0], down_bias, residual=residual, scale=scale, dtype=dtype, out_dtype=torch.float32
    )


def _as_stack(
    gpu: jit.Gpu,
    x: Tensor,
    layer: MoeLayer,
    traits: MoeTraits,
    norm: Norm | None,
    residual: Tensor | None,
    scale: float,
) -> Tensor:
    (gate, up, down, activation, gate_bias, up_bias, down_bias), dtype = layer.experts, traits.dtype
    stack = gate[0], up[0], *(() if layer.router is None else (layer.router,))
    sums = project(x, stack, norm=norm, dtype=dtype, out_dtype=torch.float32)
    (tokens, width), n = sums.shape, traits.shape.intermediate
    spec = KernelSpec(gpu, traits, Plan(Kind.STACKED), DENSE_ROUTES.constants, activation.name, dtype)
    kernel = kernel_of(spec, "activate_rows", ACTIVATION=activation.name, WIDTH=width, THREADS=_THREADS)
    intermediate = x.new_empty((tokens, n), dtype=dtype)
    constants = bias_argument(gate_bias), bias_argument(up_bias), float(activation.alpha), float(activation.limit)
    kernel.launch((ceil_div(n, _THREADS), tokens), _THREADS, sums, *constants, intermediate)
    bias = None if down_bias is None else down_bias[0]
    return project(intermediate, down[0], bias, residual=residual, scale=scale, dtype=dtype, out_dtype=torch.float32)


def _traits(layer: MoeLayer, dtype: torch.dtype, shared: MoeLayer | None, normed: bool = True) -> MoeTraits:
    traits: MoeTraits | None = layer.memo.get((dtype, shared, normed))
    if traits is None:
        routing = None if layer.router is None else layer.routing
        traits = layer.experts.traits(
            routing.top_k if routing else 1, dtype, Caller.ROUTED if routing else Caller.DENSE
        )
        slots = _as_slots(shared, layer) if shared and routing else None
        traits = traits._replace(offloaded=layer.table is not None, shared=slots, lone=_is_lone(layer), normed=normed)
        layer.memo[dtype, shared, normed] = traits
    return traits


def _is_lone(layer: MoeLayer) -> bool:
    if layer.router is None or layer.routing is None:
        return layer.router is None and layer.table is None
    extras = layer.experts.down_bias, layer.router_bias, layer.router_norm, layer.table
    return layer.routing is SHARED_GATE and all(extra is None for extra in extras)


def _as_slots(shared: MoeLayer, routed: MoeLayer) -> SharedTraits | None:
    """The shared expert as more slots of the routed layer, if it differs only in its width, formats and gate."""
    (count, _, width), intermediate = shared.experts.down.shape, routed.experts.down.shape[2]
    extras = *shared.experts[4:], shared.router_bias, shared.router_norm, routed.router_bias, routed.router_norm
    alike = shared.experts.activation == routed.experts.activation and all(extra is None for extra in extras)
    if not alike or count > 1 or width % intermediate or shared.routing not in (None, SHARED_GATE):
        return None
    return SharedTraits(width // intermediate, tuple(formats.describe(matrix)[0] for matrix in shared.experts[:3]))


def _launcher(
    gpu: jit.Gpu, layer: MoeLayer, traits: MoeTraits, plan: Plan, routes: Routes, shared: MoeLayer | None
) -> Launcher:
    key = gpu, plan, traits.dtype, routes.constants, shared
    launcher: Launcher | None = layer.memo.get(key)
    if launcher is None:
        spec = KernelSpec(gpu, traits, plan, routes.constants, layer.experts.activation.name, torch.float32)
        table = None if plan.gathers else layer.table
        launcher = layer.memo[key] = LAUNCHERS[plan.kind](
            spec, layer.experts, table, shared.experts if shared else None
        )
    return launcher
