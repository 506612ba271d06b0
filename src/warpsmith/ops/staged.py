"""The host's side of `staged_product.cuh`: many tokens on a GPU with no matrix units."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.tiles import Tiles

TILES = Tiles(rows=128, warps_per_row=1, warps=4, loads_in_flight=1)
BUFFERS = 2
SLICE = 32  # activations that share a scale in int8

DECODE_TOKENS = 128  # up to the engine's largest decode batch, activations are never rounded to int8
WARP_REPEATS = 2  # tokens an expert, on average, up to which a layer takes the warp schedule
DENSE_WARP_TOKENS = 8  # the same for a dense product, whose repeated reads meet in the cache

_ROUNDING_WARPS, _ROUNDING_DEPTH = 8, 8

Activations = tuple[Tensor, Tensor | None]


class Arithmetic(NamedTuple):
    """One of those in `operands.cuh`, and the readers as it takes them."""

    name: str
    readers: tuple[Reader, ...]
    tile_tokens: int

    @staticmethod
    def choose(readers: Sequence[Reader], dtype: torch.dtype, prefill: bool) -> "Arithmetic":
        if prefill and all(reader.name.startswith("Packed<") for reader in readers):
            return Arithmetic("Dp4a", tuple(readers), 64)
        in_step = tuple(formats.in_step(readers))
        run = in_step[0].run
        # Two buffers of the longest runs fit in 48 KB only with fewer tokens.
        return Arithmetic(f"Fma<{formats.ELEMENTS[dtype]}, {run}>", in_step, 32 if run == 32 else 64)

    @property
    def rounds(self) -> bool:
        return self.name == "Dp4a"

    def empty(self, like: Tensor, values: int) -> Activations:
        if not self.rounds:
            return like.new_empty(values), None
        return like.new_empty(values, dtype=torch.int8), like.new_empty(values // SLICE, dtype=torch.float32)

    def activations(self, gpu: jit.Gpu, x: Tensor) -> Activations:
        """`x` as the product reads it."""
        if not self.rounds:
            return x, None
        rounded, slices = self.empty(x, x.numel()), x.numel() // SLICE
        blocks = ceil_div(slices, _ROUNDING_WARPS * _ROUNDING_DEPTH)
        _rounding(gpu, x.dtype).launch(blocks, _ROUNDING_WARPS * WARP, x, slices, rounded)
        return rounded


@functools.cache
def _rounding(gpu: jit.Gpu, dtype: torch.dtype) -> jit.Kernel:
    source = Path(__file__).with_name("quantize_activations.cu")
    return gpu.kernel(source, ELEMENT=dtype, WARPS=_ROUNDING_WARPS, DEPTH=_ROUNDING_DEPTH)
