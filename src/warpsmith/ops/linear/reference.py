"""A linear layer in PyTorch: the reference, which also serves the CPU, and the same by cuBLAS."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

from warpsmith.formats import Weight, plain
from warpsmith.ops.checks import without_autocast

EXPANDED_WEIGHTS = 1 << 25  # the most of a weight that is dequantised or widened at one time

Matmul = Callable[[Tensor, Tensor, torch.dtype], Tensor]

# oneDNN's switch is the whole process's: without this, a second thread would restore the first one's "off".
_onednn_switch = threading.Lock()


def reference(x: Tensor, parts: tuple[Weight, ...], bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """x @ parts.T + bias, where the rows of the parts follow one another."""
    return _by_parts(matmul, x, parts, bias, out_dtype)


def cublas(x: Tensor, parts: tuple[Weight, ...], bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    """`reference` on a GPU, where PyTorch can return the FP32 accumulators unrounded."""
    return _by_parts(_cublas_matmul, x, parts, bias, out_dtype)


def matmul(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    """x @ weight.T, for operands of one type."""
    if x.device.type != "cpu" or len(x) != 1:
        return torch.mm(x, weight.T).to(out_dtype)
    # oneDNN takes four times as long as PyTorch's own loop over one row of BF16.
    with _onednn_switch:
        enabled = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            return torch.mv(weight, x[0]).to(out_dtype)[None]
        finally:
            torch._C._set_mkldnn_enabled(enabled)


def _cublas_matmul(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> Tensor:
    return torch.mm(x, weight.T) if out_dtype == x.dtype else torch.mm(x, weight.T, out_dtype=out_dtype)


@without_autocast
def _by_parts(
    multiply: Matmul, x: Tensor, parts: tuple[Weight, ...], bias: Tensor | None, out_dtype: torch.dtype
) -> Tensor:
    """A part that is quantised, or of a narrower type than x, is expanded a band of rows at a time."""
    results = []
    for part in parts:
        if isinstance(part, Tensor) and part.dtype == x.dtype:
            results.append(multiply(x, part, out_dtype))
        else:
            rows = max(1, EXPANDED_WEIGHTS // part.shape[1])
            for start in range(0, part.shape[0], rows):
                results.append(multiply(x, plain(part[start : start + rows], x.dtype).to(x.dtype), out_dtype))
    y = results[0] if len(results) == 1 else torch.cat(results, 1)
    return y if bias is None else y.add_(bias)
