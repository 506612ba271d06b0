"""Weight formats, and how a kernel is told which one it reads."""

from typing import NamedTuple

import torch

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
WIDEST_LOAD = 16  # bytes


class Reader(NamedTuple):
    """The device type that reads a weight, as `reader.cuh` describes it."""

    name: str
    run: int


Matrix = tuple[torch.Tensor, int, int]


def describe(weight: torch.Tensor) -> tuple[Reader, Matrix]:
    """The reader for a weight [rows, columns] or [experts, rows, columns], and the kernel's `Matrix` argument."""
    strides = weight.stride()
    return _DENSE[weight.dtype, is_aligned(weight)], (weight, 2 * strides[0], 2 * strides[-2])


def is_aligned(weight: torch.Tensor) -> bool:
    """Whether every row starts where the widest load can."""
    strides = weight.stride()
    return (weight.data_ptr() | 2 * strides[0] | 2 * strides[-2]) % WIDEST_LOAD == 0


_DENSE = {
    (dtype, aligned): Reader(f"Dense<{element}, {str(aligned).lower()}>", 8)
    for dtype, element in ELEMENTS.items()
    for aligned in (True, False)
}
