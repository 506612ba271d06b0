"""The self-check of an MoE layer and of its backward pass: its real weights, with random tokens."""

import itertools
import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.formats import Weight
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Comparison, Inputs
from warpsmith.ops.gemm.gemm import token_bucket
from warpsmith.ops.linear import project
from warpsmith.ops.linear.trial import (
    DP4A_ROUNDING,
    FEWEST_TOKENS,
    MOST_TOKENS,
    SCALE,
    exact_input,
    exact_matmul,
    random_input,
    takes_tma,
)
from warpsmith.ops.moe.backward.reference import Gradients, reference_gradients
from warpsmith.ops.moe.layer import Experts, MoeLayer
from warpsmith.ops.moe.reference import reference
from warpsmith.ops.moe.select import Kind, MoeTraits, select
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import choose

# The input and the intermediate values are both rounded, and the activation multiplies two errors together.
_ROUNDINGS = 2


def checked(
    gpu: jit.Gpu, run: Callable[..., Tensor], traits: MoeTraits, experts: Experts, ids: Tensor, weights: Tensor
) -> jit.Gpu:
    """The check of the public `moe`. `run` takes x, the experts, the ids and their weights."""
    tokens, (count, top_k, hidden, _) = len(ids), traits.shape

    def key(gpu: jit.Gpu) -> selfcheck.Key | None:
        return _key(gpu, traits, tokens, experts, ids.dtype, weights.dtype)

    def draw(inputs: Inputs, tokens: int) -> tuple[Tensor, Tensor]:
        x, rows = inputs.normal(tokens, hidden, dtype=traits.dtype), selfcheck.some_rows(tokens)
        routes = inputs.choices(tokens, top_k, max(count, top_k)).to(ids.dtype), _weights(inputs, tokens, weights)
        expected = _exact(exact_input(x[rows], None), experts, routes[0][rows], routes[1][rows])
        selfcheck.require_signal(expected, traits.dtype)
        return run(x, experts, *routes)[rows], expected

    return selfcheck.passing("moe", gpu, ids.device, key, _trial(traits, tokens, draw))


def checked_sublayer(
    gpu: jit.Gpu,
    feed_forward: Callable[..., Tensor],
    traits: MoeTraits,
    x: Tensor,
    layer: MoeLayer,
    shared: MoeLayer | None,
    scored: bool,
) -> jit.Gpu:
    """The check of the engine's `feed_forward`. `scored` says whether a folded router gives it scores."""
    (tokens, hidden), dtype = x.shape, traits.dtype

    def key(gpu: jit.Gpu) -> selfcheck.Key | None:
        if not tokens or (shared is not None and not select(gpu, traits, tokens).fuses_shared):
            return None
        routing = layer.routing and layer.routing.constants(torch.float32, traits.shape.experts)
        return _key(gpu, traits, tokens, layer.experts, routing, scored, shared and shared.router is not None)

    def draw(inputs: Inputs, tokens: int) -> tuple[Tensor, Tensor]:
        (x, norm), rows = random_input(inputs, tokens, hidden, dtype, traits.normed), selfcheck.some_rows(tokens)
        if layer.table is not None:
            layer.table.gather()
        expected, scores = torch.zeros(len(rows), hidden, dtype=torch.float64), None
        for each in filter(None, (layer, shared)):
            logits, ids, weights = _routes(x, each, norm, dtype)
            expected += _exact(exact_input(x[rows], norm), each.experts, ids[rows], weights[rows])
            if scored and norm and logits is not None:
                scores = logits * (x.square().mean(1, keepdim=True) + norm.epsilon).sqrt()
        residual = inputs.normal(tokens, hidden, deviation=selfcheck.require_signal(expected, dtype) / 2)
        reads = None if layer.table is None else layer.table.pool.reads.clone()
        y = feed_forward(x, layer, norm=norm, dtype=dtype, residual=residual, scale=SCALE, shared=shared, scores=scores)
        if layer.table is not None and reads is not None:  # a trial must not sway which experts stay on the GPU
            layer.table.pool.reads.copy_(reads)
        return y[rows], residual[rows].cpu() + SCALE * expected

    return selfcheck.passing("moe", gpu, x.device, key, _trial(traits, tokens, draw))


def checked_backward(
    gpu: jit.Gpu,
    gradients: Callable[..., Gradients[Tensor | None]],
    dtype: torch.dtype,
    experts: Experts,
    ids: Tensor,
    weights: Tensor,
    wanted: Gradients[bool],
) -> jit.Gpu:
    """The trial's tokens go to only a few experts, so that the reference's gradients of the weights are small."""
    traits = experts.traits(ids.shape[1], dtype)
    tokens, (count, top_k, hidden, _) = len(ids), traits.shape

    def key(gpu: jit.Gpu) -> selfcheck.Key | None:
        if not tokens or not gpu.has_tensor_cores:
            return None
        options = experts.activation.name, ids.dtype, weights.dtype, wanted, takes_tma(gpu, experts[:3])
        return "moe backward", traits, token_bucket(tokens), *options

    def draw(inputs: Inputs, tokens: int) -> list[Comparison]:
        step = max(1, count // (top_k + 1))
        # Where a value is clamped its gradient jumps, so the reference could round to the other side.
        smooth = experts._replace(activation=experts.activation._replace(limit=math.inf))
        few = Experts._make(x[::step] if isinstance(x, Weight) else x for x in smooth)
        chosen = inputs.choices(tokens, top_k, max(few.down.shape[0], top_k)).to(ids.dtype)
        dy, x = (inputs.normal(tokens, hidden, dtype=traits.dtype) for _ in range(2))
        shares = _weights(inputs, tokens, weights)
        expected = reference_gradients(dy, x, few, chosen, shares, wanted)
        actual = gradients(dy, x, smooth, step * chosen, shares, wanted)
        comparisons = []
        for name, found, exact, is_wanted in zip(Gradients._fields, actual, expected, wanted, strict=True):
            if is_wanted and found is not None and exact is not None:
                found = found if name in ("x", "weights") else found[::step]
                if exact.ndim == 3:
                    found, exact = (matrix[:, selfcheck.some_rows(matrix.shape[1])] for matrix in (found, exact))
                selfcheck.require_signal(exact, traits.dtype)
                comparisons.append(Comparison(found.cpu(), exact.cpu(), 2 * _ROUNDINGS * selfcheck.BF16))
        return comparisons

    def trial(gpu: jit.Gpu, inputs: Inputs) -> list[Comparison]:
        size = selfcheck.trial_size(tokens, token_bucket, FEWEST_TOKENS, MOST_TOKENS)
        return selfcheck.repeated(size, lambda: draw(inputs, size))

    return selfcheck.passing("moe backward", gpu, ids.device, key, trial)


def _key(gpu: jit.Gpu, traits: MoeTraits, tokens: int, experts: Experts, *options: Hashable) -> selfcheck.Key | None:
    plan = select(gpu, traits, tokens)
    if plan.kind in (Kind.LINEAR, Kind.GROUPED_MM):
        return None
    mapped = takes_tma(gpu, experts[:3]) if plan.kind is Kind.GROUPED_GEMM else ()
    biased = tuple(bias is not None for bias in experts[4:])
    return f"moe {plan.kind}", traits, plan, experts.activation.name, biased, mapped, options


def _trial(traits: MoeTraits, tokens: int, draw: Callable[[Inputs, int], tuple[Tensor, Tensor]]) -> selfcheck.Trial:
    """`draw` runs so many random tokens, and returns some rows of the result and their exact values."""

    def trial(gpu: jit.Gpu, inputs: Inputs) -> list[Comparison]:
        size = selfcheck.trial_size(tokens, lambda size: select(gpu, traits, size), FEWEST_TOKENS, MOST_TOKENS)
        rounding = DP4A_ROUNDING if any(select(gpu, traits, tokens).dp4a) else _ROUNDINGS * selfcheck.BF16
        return selfcheck.repeated(size, lambda: [Comparison(*draw(inputs, size), rounding)])

    return trial


def _weights(inputs: Inputs, tokens: int, like: Tensor) -> Tensor:
    return (inputs.factors(tokens, like.shape[1]) / like.shape[1]).to(like.dtype)


def _routes(x: Tensor, layer: MoeLayer, norm: Norm | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor, Tensor]:
    """The logits, ids and weights by the kernels, which have checks of their own. Exact ones could break a near tie."""
    if layer.router is None or layer.routing is None:
        return None, x.new_zeros((len(x), 1), dtype=torch.int32), x.new_ones((len(x), 1), dtype=torch.float32)
    norm = layer.router_norm or norm
    logits = project(x, layer.router, layer.router_bias, norm=norm, dtype=dtype, out_dtype=torch.float32)
    return logits, *choose(logits, layer.routing)


def _exact(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor) -> Tensor:
    """The layer in FP64, on the CPU."""

    def grouped_matmul(rows: Tensor, weight: Weight, ends: Tensor) -> Tensor:
        result = rows.new_zeros((len(rows), weight.shape[1]))
        for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
            if end > start:
                result[start:end] = exact_matmul(rows[start:end], weight[expert])
        return result

    on_cpu = Experts(*experts[:4], *(None if bias is None else bias.cpu() for bias in experts[4:]))
    y: Tensor = reference(x, on_cpu, ids.cpu(), weights.cpu(), grouped_matmul)
    return y
