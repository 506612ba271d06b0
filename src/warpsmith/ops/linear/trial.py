"""The self-check of a linear layer: its real weights, with everything else made up."""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.formats import Weight, plain
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Comparison, Inputs
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.linear.select import Kind, LinearTraits, select
from warpsmith.ops.norm import Norm

# A trial has enough tokens to fill a tile, and no more than it takes to reach the largest bucket.
FEWEST_TOKENS, MOST_TOKENS = 64, 2100
DP4A_ROUNDING = 2.0**-6  # of activations in int8: half a step, in a slice whose largest is four times its RMS
EPSILON, SCALE = 1e-6, 0.75

_BAND_WEIGHTS = 1 << 21  # in FP64 at one time


def checked(
    gpu: jit.Gpu,
    run: Callable[..., Tensor],
    layer: LinearTraits,
    tokens: int,
    parts: tuple[Weight, ...],
    biased: bool,
    with_residual: bool,
) -> jit.Gpu:
    """`run` is the `_run` of api.py."""
    n, k = sum(layer.ns), layer.k

    def key(gpu: jit.Gpu) -> selfcheck.Key | None:
        plan = select(gpu, layer, tokens)
        if not tokens or plan.kind is Kind.CUBLAS:
            return None
        mapped = takes_tma(gpu, parts) if plan.kind is Kind.GEMM else ()
        return f"linear {plan.kind}", layer, plan, biased, with_residual, mapped

    def trial(gpu: jit.Gpu, inputs: Inputs) -> list[Comparison]:
        count = selfcheck.trial_size(tokens, lambda count: select(gpu, layer, count), FEWEST_TOKENS, MOST_TOKENS)
        rounding = DP4A_ROUNDING if any(select(gpu, layer, tokens).dp4a) else selfcheck.BF16
        return selfcheck.repeated(count, lambda: draw(gpu, inputs, count, rounding))

    def draw(gpu: jit.Gpu, inputs: Inputs, count: int, rounding: float) -> list[Comparison]:
        x, norm = random_input(inputs, count, k, layer.dtype, layer.normed)
        rows = selfcheck.some_rows(count)
        exact_x = exact_input(x[rows], norm)
        expected = torch.cat([exact_matmul(exact_x, part) for part in parts], 1)
        size = selfcheck.require_signal(expected, layer.dtype)  # larger terms would hide the product's errors
        bias = residual = scored = None
        if biased:
            bias = inputs.normal(n, dtype=layer.dtype, deviation=size)
            expected += bias.cpu()
        if with_residual:
            residual = inputs.normal(count, n, deviation=size)
            expected = residual[rows].cpu() + SCALE * expected
        if experts := layer.router_experts:
            of_residual = inputs.normal(experts, n, deviation=1 / size)
            scored = FoldedRouter(of_residual, inputs.normal(experts, k, dtype=layer.dtype)), inputs.normal(1, experts)
        types, scale = (layer.dtype, layer.out_dtype), SCALE if with_residual else 1.0
        y = run(gpu, x, parts, bias, *types, layer.in_engine, norm, residual, scale, scored)
        comparisons = [Comparison(y[rows], expected, rounding)]
        if scored:
            router, scores = scored
            exact = exact_matmul(cast("Tensor", residual), router.of_residual) + exact_matmul(x, router.of_input)
            comparisons.append(Comparison(scores, exact, rounding))
        return comparisons

    return selfcheck.passing("linear", gpu, parts[0].device, key, trial)


def takes_tma(gpu: jit.Gpu, matrices: tuple[Weight, ...]) -> tuple[bool, ...]:
    """Which of the matrices a GEMM loads by TMA. That depends on their strides, which no plan knows."""
    return tuple(gpu.hopper and isinstance(matrix, Tensor) and jit.can_map(matrix) for matrix in matrices)


def random_input(
    inputs: Inputs, tokens: int, width: int, dtype: torch.dtype, normed: bool
) -> tuple[Tensor, Norm | None]:
    """Activations, or else the residual stream and its norm."""
    if normed:
        return inputs.normal(tokens, width, deviation=3.0), Norm(inputs.factors(width), EPSILON)
    return inputs.normal(tokens, width, dtype=dtype), None


def exact_input(x: Tensor, norm: Norm | None) -> Tensor:
    """norm(x) in FP64, on the CPU."""
    x = x.cpu().double()
    return x if norm is None else x * (x.square().mean(1, keepdim=True) + norm.epsilon).rsqrt() * norm.weight.cpu()


def exact_matmul(x: Tensor, weight: Weight) -> Tensor:
    """x @ weight.T in FP64, on the CPU. The weight's device computes it, a few rows at a time."""
    x, rows = x.to(weight.device).double(), max(1, _BAND_WEIGHTS // weight.shape[1])
    bands = (plain(weight[first : first + rows], torch.float32) for first in range(0, weight.shape[0], rows))
    return torch.cat([(x @ band.double().T).cpu() for band in bands], 1)
