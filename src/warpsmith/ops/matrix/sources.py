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
    if not isinstance(matrix, Tensor) or not formats.is_aligned(matrix):
        reader, argument = formats.describe(matrix)
        return Source(f"Decoded<{reader.name}, {matrix.shape[-1]}>", jit.Fields.of(argument))
    stack = matrix if matrix.ndim == 3 else matrix[None]
    if gpu.warpgroups and jit.can_map(stack):
        return Source("Mapped", gpu.tensor_map(stack, 1, lines))
    return copied(matrix)


def copied(matrix: Tensor, pairs: Tensor | None = None, top_k: int = 0) -> Source:
    """Aligned rows. With `pairs`, line i is the row of the token whose pair is pairs[i]."""
    return Source(f"Copied<{matrix.shape[-1]}, {top_k}>", jit.Fields.of(formats.describe(matrix)[1], pairs))
