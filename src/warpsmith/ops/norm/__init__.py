"""RMS normalisation of the FP32 residual stream."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.jit import selfcheck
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
    if gpu is not None and not gpu.verified:
        gpu = _checked(gpu, x, dtype)
    if gpu is None:
        return _reference(x, norm).to(dtype)
    tokens, width = x.shape
    y = x.new_empty((tokens, width), dtype=dtype)
    if tokens:
        _kernel(gpu, width, dtype).launch(tokens, 32 * WARPS, packed(x), norm.weight, float(norm.epsilon), y)
    return y


def add_normed(residual: torch.Tensor, x: torch.Tensor | Branches, norm: Norm, scale: float = 1.0) -> torch.Tensor:
    """scale * (residual + norm(x)), all float32 [tokens, width]. Two branches are each normed, then added."""
    gpu, branched = jit.gpu_for(residual.device), isinstance(x, tuple)
    if gpu is not None and not gpu.verified:
        gpu = _checked_adding(gpu, residual, branched)
    if gpu is None:
        return _adding_reference(residual, x, norm, scale)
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


# ---- References and self-checks


def _reference(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)


def _adding_reference(residual: torch.Tensor, x: torch.Tensor | Branches, norm: Norm, scale: float) -> torch.Tensor:
    if isinstance(x, tuple):
        x = torch.add(*(_reference(*branch) for branch in x))
    return _reference(x, norm).add_(residual).mul_(scale)


def _checked(gpu: jit.Gpu, x: torch.Tensor, dtype: torch.dtype) -> jit.Gpu:
    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[torch.Tensor]:
        branch = _random_branch(inputs, x.shape[1])
        return [rms_norm(*branch, dtype) if gpu else _reference(*branch)]

    key = "rms_norm", x.shape[1], dtype
    return selfcheck.passing("rms_norm", gpu, x.device, lambda _: key, selfcheck.against_reference(run))


def _checked_adding(gpu: jit.Gpu, residual: torch.Tensor, branched: bool) -> jit.Gpu:
    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[torch.Tensor]:
        (stream, norm), first, second = (_random_branch(inputs, residual.shape[1]) for _ in range(3))
        x = (first, second) if branched else first[0]
        return [(add_normed if gpu else _adding_reference)(stream, x, norm, 0.75)]

    key = "add_normed", residual.shape[1], branched
    return selfcheck.passing("add_normed", gpu, residual.device, lambda _: key, selfcheck.against_reference(run))


def _random_branch(inputs: selfcheck.Inputs, width: int) -> tuple[torch.Tensor, Norm]:
    return inputs.normal(8, width, deviation=3.0), Norm(inputs.factors(width), 0.5)
