"""The host's side of `sources.cuh`."""

from typing import NamedTuple

from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight


class Source(NamedTuple):
    """The device type and the kernel's argument. It keeps no tensor alive."""

    name: str
    argument: jit.Fields


def source_of(gpu: jit.Gpu, matrix: Weight, lines: int) -> Source:
    """The quickest way to load [rows, columns] or [experts, rows, columns], so many `lines` at a time."""
    if isinstance(matrix, Tensor):
        if gpu.hopper and jit.can_map(matrix):
            boxes = (lines,) if matrix.ndim == 2 else (1, lines)
            return Source(f"TmaLoader<{len(boxes) + 1}>", gpu.tensor_map(matrix, *boxes))
        if formats.is_aligned(matrix):
            return copied(matrix)
    reader, argument = formats.describe(matrix)
    return Source(f"DequantLoader<{reader.name}, {matrix.shape[-1]}>", jit.Fields.of(argument))


def copied(matrix: Tensor, pairs: Tensor | None = None, top_k: int = 0) -> Source:
    """Aligned rows. With `pairs`, line i is the row of the token whose pair is pairs[i]."""
    return Source(f"CpAsyncLoader<{matrix.shape[-1]}, {top_k}>", jit.Fields.of(formats.describe(matrix)[1], pairs))
