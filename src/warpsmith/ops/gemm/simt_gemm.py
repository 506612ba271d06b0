"""The host's side of `simt_gemm.cuh` and `simt_math.cuh`: many tokens on a GPU with no tensor cores."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div

BLOCK_ROWS, THREADS = 128, 4 * WARP  # as in simt_gemm.cuh
SLICE = 32  # the activations that share a scale in int8
MAX_DECODE_TOKENS = 128  # up to the engine's largest decode batch, activations are never quantised

_QUANTIZE_WARPS, _QUANTIZE_LOADS = 8, 8

Activations = tuple[Tensor, Tensor | None]  # the values, and their scales if they are int8


def takes_dp4a(readers: Sequence[Reader], tokens: int) -> bool:
    """Whether a SIMT GEMM with these weights quantises its activations, which only a prefill may."""
    return tokens > MAX_DECODE_TOKENS and all(reader.integer_codes for reader in readers)


class Math(NamedTuple):
    """An inner product of `simt_math.cuh`, and the readers as it takes them."""

    name: str
    dp4a: bool
    readers: tuple[Reader, ...]
    tile_tokens: int

    @staticmethod
    def of(readers: Sequence[Reader], dtype: torch.dtype, dp4a: bool) -> "Math":
        if dp4a:
            return Math("Dp4a", True, tuple(readers), 64)
        in_step = tuple(formats.in_step(readers))
        vec = in_step[0].vec
        # Two buffers of the longest vectors fit in 48 KB only with fewer tokens.
        return Math(f"Fma<{formats.ELEMENTS[dtype]}, {vec}>", False, in_step, 32 if vec == 32 else 64)

    def empty(self, like: Tensor, values: int) -> Activations:
        return _empty_int8(like, values) if self.dp4a else (like.new_empty(values), None)

    def activations(self, gpu: jit.Gpu, x: Tensor) -> Activations:
        """`x` as the GEMM reads it."""
        return quantize_activations(gpu, x) if self.dp4a else (x, None)


def quantize_activations(gpu: jit.Gpu, x: Tensor) -> Activations:
    quantized, slices = _empty_int8(x, x.numel()), x.numel() // SLICE
    blocks = ceil_div(slices, _QUANTIZE_WARPS * _QUANTIZE_LOADS)
    _quantize_kernel(gpu, x.dtype).launch(blocks, _QUANTIZE_WARPS * WARP, x, slices, quantized)
    return quantized


def _empty_int8(like: Tensor, values: int) -> Activations:
    return like.new_empty(values, dtype=torch.int8), like.new_empty(values // SLICE, dtype=torch.float32)


@functools.cache
def _quantize_kernel(gpu: jit.Gpu, dtype: torch.dtype) -> jit.Kernel:
    source = Path(__file__).with_name("quantize_activations.cu")
    return gpu.kernel(source, ELEMENT=dtype, WARPS=_QUANTIZE_WARPS, LOADS_IN_FLIGHT=_QUANTIZE_LOADS)
