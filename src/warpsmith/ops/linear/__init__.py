"""Dense products: the public `linear`, and `project`, the same kernels with their prologue and epilogue."""

import torch

from warpsmith.errors import ArgumentError
from warpsmith.ops import checks
from warpsmith.ops.epilogue import finish
from warpsmith.ops.linear.plan import launch
from warpsmith.ops.linear.reference import reference
from warpsmith.ops.norm import Norm, rms_norm
from warpsmith.ops.tracing import needs_custom_op

LIBRARY_TOKENS = (
    64  # above this the product is no longer bound by the weights' bytes, and the engine uses cuBLAS
)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, summed in FP32.

    x is [..., K], weight [N, K] and bias [N], all of one type; K is a multiple of 8. The result is [..., N],
    in `out_dtype` or else the type of x.
    """
    leading = ["..."] * (x.ndim - 1) if isinstance(x, torch.Tensor) else []
    checks.check_activations("x", x, [*leading, "K"])
    checks.check_weight("weight", weight, ["N", x.shape[-1]], x)
    if bias is not None:
        checks.check_tensor("bias", bias, [weight.shape[0]], [x.dtype], x.device)
    if out_dtype not in (None, x.dtype, torch.float32):
        raise ArgumentError(f"out_dtype is {out_dtype}; it should be {x.dtype} or torch.float32")
    run = _linear_op if needs_custom_op(x, weight, bias) else _linear
    y: torch.Tensor = run(x.reshape(-1, x.shape[-1]), weight, bias, out_dtype or x.dtype)
    return y.view(*x.shape[:-1], weight.shape[0])


def project(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    dtype: torch.dtype,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
    prefetch: torch.Tensor | None = None,
) -> torch.Tensor:
    """residual + scale * (norm(x) @ weight.T + bias), for weights that no running kernel writes.

    x is [tokens, K], in float32 with a norm and in the model's `dtype` without. The result is `out_dtype`, or
    else float32 with a residual and `dtype` without. `prefetch` is a weight that a later launch will read.
    """
    out_dtype = out_dtype or (dtype if residual is None else torch.float32)
    gpu = checks.kernels_for(x, dtype)
    if norm is not None and (gpu is None or len(x) != 1):
        x, norm = rms_norm(x, norm, dtype), None
    if gpu is None or (x.is_cuda and len(x) > LIBRARY_TOKENS):
        return finish(reference(x, weight, bias, out_dtype), residual, scale, out_dtype)
    return launch(
        gpu, x, weight, bias, dtype, out_dtype, norm, residual, scale, prefetch, weights_settled=True
    )


def _linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    gpu = checks.kernels_for(x, x.dtype)
    if gpu is None:
        return reference(x, weight, bias, out_dtype)
    return launch(gpu, x, weight, bias, x.dtype, out_dtype)


_linear_op = torch.library.custom_op("warpsmith::linear", _linear, mutates_args=())
_linear_op.register_fake(
    lambda x, weight, bias, out_dtype: x.new_empty((len(x), len(weight)), dtype=out_dtype)
)
