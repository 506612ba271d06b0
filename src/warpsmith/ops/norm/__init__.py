"""RMS normalisation of the FP32 residual stream."""

import functools
from dataclasses import dataclass
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.ops.checks import kernels_for, packed
from warpsmith.ops.tiles import MOST_STAGED

WARPS = 8


@dataclass(frozen=True)
class Norm:
    gain: torch.Tensor  # float32 [width]
    epsilon: float


def rms_norm(x: torch.Tensor, norm: Norm, dtype: torch.dtype) -> torch.Tensor:
    """x is float32 [tokens, width]; the result is `dtype`."""
    gpu = kernels_for(x, dtype)
    if gpu is None:
        return torch.rms_norm(x, norm.gain.shape, norm.gain, norm.epsilon).to(dtype)
    tokens, width = x.shape
    y = x.new_empty((tokens, width), dtype=dtype)
    if tokens:
        _kernel(gpu, width, dtype).launch(tokens, 32 * WARPS, packed(x), norm.gain, float(norm.epsilon), y)
    return y


def fuses(x: torch.Tensor) -> bool:
    """Whether a product can normalise `x` on the way in."""
    return len(x) == 1 and x.shape[1] <= MOST_STAGED


def input_arguments(x: torch.Tensor, norm: Norm | None) -> tuple[torch.Tensor, torch.Tensor | None, float]:
    """The values, gain and epsilon of a kernel that normalises on the way in."""
    return (x, None, 0.0) if norm is None else (x, norm.gain, float(norm.epsilon))


@functools.cache
def _kernel(gpu: jit.Gpu, width: int, dtype: torch.dtype) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("rms_norm.cu"), OUTPUT=dtype, WIDTH=width, WARPS=WARPS)
