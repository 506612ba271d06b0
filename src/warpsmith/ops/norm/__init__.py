"""RMS normalisation of the FP32 residual stream."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.ops.checks import kernels_for, packed
from warpsmith.ops.gemm.config import gemv_can_normalise

WARPS = 8


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor  # float32 [width]
    epsilon: float


Branches = tuple[tuple[torch.Tensor, Norm], ...]


def rms_norm(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    """x * weight / rms(x) in `dtype`, for float32 [tokens, width]."""
    gpu = kernels_for(x, dtype)
    if gpu is None:
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon).to(dtype)
    tokens, width = x.shape
    y = x.new_empty((tokens, width), dtype=dtype)
    if tokens:
        _kernel(gpu, width, dtype).launch(tokens, 32 * WARPS, packed(x), norm.weight, float(norm.epsilon), y)
    return y


def add_normed(residual: torch.Tensor, x: torch.Tensor | Branches, norm: Norm, scale: float = 1.0) -> torch.Tensor:
    """scale * (residual + norm(x)), all float32 [tokens, width]. Two branches are each normed, then added."""
    gpu, branched = jit.gpu_for(residual.device), isinstance(x, tuple)
    if gpu is None:
        if isinstance(x, tuple):
            x = torch.add(*(rms_norm(*branch, torch.float32) for branch in x))
        return rms_norm(x, norm, torch.float32).add_(residual).mul_(scale)
    (first, first_norm), (second, second_norm) = x if isinstance(x, tuple) else ((x, norm),) * 2
    tokens, width = residual.shape
    y = residual.new_empty((tokens, width))
    if tokens:
        norms = (part for each in (norm, first_norm, second_norm) for part in (each.weight, float(each.epsilon)))
        rows = map(packed, (residual, first, second))
        _adding_kernel(gpu, width, branched).launch(tokens, 32 * WARPS, *rows, *norms, float(scale), y)
    return y


def fuses(x: torch.Tensor) -> bool:
    """Whether the GEMV that reads `x` can fuse its norm."""
    return gemv_can_normalise(x.shape[0], x.shape[1])


def input_arguments(x: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, torch.Tensor | None, float]:
    """The input, the norm's weight and its epsilon, as a GEMV takes them."""
    return (x, None, 0.0) if norm is None else (x, norm.weight, float(norm.epsilon))


@functools.cache
def _kernel(gpu: jit.Gpu, width: int, dtype: torch.dtype) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("rms_norm.cu"), OUTPUT=dtype, WIDTH=width, WARPS=WARPS)


@functools.cache
def _adding_kernel(gpu: jit.Gpu, width: int, branched: bool) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("add_normed.cu"), WIDTH=width, BRANCHED=branched, WARPS=WARPS)
