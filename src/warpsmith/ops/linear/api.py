"""The entry points of a linear layer. Each asks `select` for a plan, and runs it."""

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight
from warpsmith.ops import checks
from warpsmith.ops.cpu import cpu_for
from warpsmith.ops.gemm.epilogue import finish
from warpsmith.ops.linear import trial
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.linear.launch import LAUNCHES, NO_ROUTER, Operands
from warpsmith.ops.linear.reference import cublas, reference
from warpsmith.ops.linear.select import Kind, LinearTraits, select
from warpsmith.ops.norm import Norm, rms_norm
from warpsmith.ops.tracing import needs_custom_op

Stack = Weight | tuple[Weight, ...]  # up to three matrices with one K, whose rows follow one another

_BY_PYTORCH = {Kind.REFERENCE: reference, Kind.CUBLAS: cublas}


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x @ weight.T + bias, summed in FP32.

    x is [..., K], weight [N, K] and bias [N], all of one type unless the weight is `Quantized`; K is a multiple
    of 8. The result is [..., N], in `out_dtype` or else the type of x.
    """
    leading = ["..."] * (x.ndim - 1) if isinstance(x, Tensor) else []
    checks.check_activations("x", x, [*leading, "K"])
    n, k = checks.check_weight("weight", weight, ["N", x.shape[-1]], x).shape
    if bias is not None:
        checks.check_tensor("bias", bias, [n], [x.dtype], x.device)
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ArgumentError(f"out_dtype is {out_dtype}; it should be {x.dtype} or torch.float32")
    run = _linear_op if needs_custom_op(x, weight, bias) else _linear
    y: Tensor = run(x.reshape(-1, k), *formats.flatten(weight), bias, out_dtype or x.dtype)
    return y.view(*x.shape[:-1], n)


def project(
    x: Tensor,
    weight: Stack,
    bias: Tensor | None = None,
    *,
    dtype: torch.dtype,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """residual + scale * (norm(x) @ weight.T + bias), for weights that no running kernel writes.

    x is [tokens, K], in float32 with a norm and in the model's `dtype` without. The result is `out_dtype`, or
    else float32 with a residual and `dtype` without.
    """
    parts = weight if isinstance(weight, tuple) else (weight,)
    out_dtype = out_dtype or (dtype if residual is None else torch.float32)
    if cpu := cpu_for(x.device, dtype):
        return cpu.project(x, parts, bias, norm, residual, scale).to(out_dtype)
    return _run(checks.kernels_for(x, dtype), x, parts, bias, dtype, out_dtype, True, norm, residual, scale)


def project_and_score(
    gpu: jit.Gpu, x: Tensor, weight: Weight, residual: Tensor, scale: float, router: FoldedRouter
) -> tuple[Tensor, Tensor]:
    """`project` for one token, and in the same launch the router's scores for its result."""
    if x.shape[0] != 1:
        raise ArgumentError(f"x has {x.shape[0]} tokens; a folded router takes one")
    scores = residual.new_empty((1, router.experts))
    y = _run(gpu, x, (weight,), None, x.dtype, residual.dtype, True, None, residual, scale, (router, scores))
    return y, scores


def _linear(
    x: Tensor, codes: Tensor, headers: Tensor | None, format: str, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    parts = (formats.unflatten(codes, headers, format, x.shape[1]),)
    return _run(checks.kernels_for(x, x.dtype), x, parts, bias, x.dtype, out_dtype)


def _run(
    gpu: jit.Gpu | None,
    x: Tensor,
    parts: tuple[Weight, ...],
    bias: Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    in_engine: bool = False,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    scale: float = 1.0,
    scored: tuple[FoldedRouter, Tensor] | None = None,
) -> Tensor:
    """`scored` is a folded router, and where its scores go."""
    (tokens, k), ns = x.shape, tuple([part.shape[0] for part in parts])
    readers, matrices = zip(*map(formats.describe, parts), strict=True)
    experts, router = 0, NO_ROUTER
    if scored:
        experts, router = scored[0].experts, (scored[0].of_residual, scored[0].of_input, scored[1])
    layer = LinearTraits(readers, ns, k, dtype, out_dtype, norm is not None, in_engine, experts)
    if gpu is not None and not gpu.verified:
        gpu = trial.checked(gpu, _run, layer, tokens, parts, bias is not None, residual is not None)
    plan = select(gpu, layer, tokens)

    if norm is not None and not plan.fuses_norm:
        x, norm = rms_norm(x, norm, dtype), None
    if plan.kind in _BY_PYTORCH:
        if not in_engine:  # on a CPU, PyTorch rounds its sums to the type of the operands
            x = x.to(torch.promote_types(dtype, out_dtype))
        return finish(_BY_PYTORCH[plan.kind](x, parts, bias, out_dtype), residual, scale, out_dtype)
    assert gpu is not None
    y = x.new_empty((tokens, sum(ns)), dtype=out_dtype)
    if tokens:
        operands = Operands(checks.packed(x), parts, matrices, bias, y, norm, residual, float(scale), router)
        LAUNCHES[plan.kind](gpu, layer, plan, operands)
    return y


_linear_op = torch.library.custom_op("warpsmith::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, codes, *rest: x.new_empty((x.shape[0], codes.shape[0]), dtype=rest[-1]))
