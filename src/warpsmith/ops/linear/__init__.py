"""Dense products: the public `linear`, and `project`, the same kernels with their prologue and epilogue."""

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight
from warpsmith.ops import checks
from warpsmith.ops.epilogue import finish
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.linear.plan import launch
from warpsmith.ops.linear.reference import reference
from warpsmith.ops.norm import Norm, fuses, rms_norm
from warpsmith.ops.tracing import needs_custom_op

Stack = Weight | tuple[Weight, ...]  # up to three matrices of one width, whose rows follow one another

LIBRARY_TOKENS = 64  # above this a product is not bound by its bytes, and the engine gives it to cuBLAS off Hopper


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None, *, out_dtype: torch.dtype | None = None) -> Tensor:
    """x @ weight.T + bias, summed in FP32.

    x is [..., K], weight [N, K] and bias [N], all of one type unless the weight is `Quantized`; K is a multiple
    of 8. The result is [..., N], in `out_dtype` or else the type of x.
    """
    leading = ["..."] * (x.ndim - 1) if isinstance(x, Tensor) else []
    checks.check_activations("x", x, [*leading, "K"])
    height, width = checks.check_weight("weight", weight, ["N", x.shape[-1]], x).shape
    if bias is not None:
        checks.check_tensor("bias", bias, [height], [x.dtype], x.device)
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ArgumentError(f"out_dtype is {out_dtype}; it should be {x.dtype} or torch.float32")
    run = _linear_op if needs_custom_op(x, weight, bias) else _linear
    y: Tensor = run(x.reshape(-1, width), *formats.flatten(weight), bias, out_dtype or x.dtype)
    return y.view(*x.shape[:-1], height)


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
    gpu = checks.kernels_for(x, dtype)
    if norm is not None and (gpu is None or not fuses(x)):
        x, norm = rms_norm(x, norm, dtype), None
    if gpu is None or prefers_cublas(gpu, x):
        return finish(reference(x, parts, bias, out_dtype), residual, scale, out_dtype)
    return launch(gpu, x, parts, bias, (dtype, out_dtype), norm, residual, scale, weights_settled=True)


def project_and_score(
    gpu: jit.Gpu, x: Tensor, weight: Weight, residual: Tensor, scale: float, router: FoldedRouter
) -> tuple[Tensor, Tensor]:
    """`project` for one token, and in the same launch the router's scores for its result."""
    scores, dtypes = residual.new_empty((1, router.experts)), (x.dtype, residual.dtype)
    return launch(gpu, x, (weight,), None, dtypes, None, residual, scale, True, (router, scores)), scores


def prefers_cublas(gpu: jit.Gpu, x: Tensor) -> bool:
    return x.is_cuda and gpu.has_tensor_cores and not gpu.hopper and len(x) > LIBRARY_TOKENS


def _linear(
    x: Tensor, codes: Tensor, headers: Tensor | None, format: str, bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    parts = (formats.unflatten(codes, headers, format, x.shape[1]),)
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is None:  # there PyTorch rounds its sums to the type of the operands
        return reference(x.to(torch.promote_types(x.dtype, out_dtype)), parts, bias, out_dtype)
    return launch(gpu, x, parts, bias, (x.dtype, out_dtype))


_linear_op = torch.library.custom_op("warpsmith::linear", _linear, mutates_args=())
_linear_op.register_fake(lambda x, codes, *rest: x.new_empty((x.shape[0], codes.shape[0]), dtype=rest[-1]))
