"""A weight, plain or quantised, as ops need it."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.formats.quant_formats import QUANT_FORMATS
from warpsmith.formats.quantized import Quantized, from_planes

ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "f16"}
MAX_LOAD_BYTES = 16  # bytes

Weight = Tensor | Quantized
Matrix = tuple[Tensor, Tensor | None, int, int]


class Reader(NamedTuple):
    """The device type that reads a weight, as `reader.cuh` describes it."""

    name: str
    vec: int  # the weights in one vector: kVec
    bits: int  # of a weight, about
    is_quantized: bool = False  # whether its vectors are long and take arithmetic to decode
    integer_codes: bool = False  # whether its weights are small integers under a scale, as IMMA and DP4A need

    @property
    def title(self) -> str:
        return title_of(self.name)

    def widened(self, vec: int) -> "Reader":
        """A reader of longer vectors, which keeps step with a quantised one and is then scheduled like it."""
        return self if vec == self.vec else Reader(f"Widened<{self.name}, {vec}>", vec, self.bits, is_quantized=True)


def title_of(type_name: str) -> str:
    """A C++ type as a tuning key has it: without the hundreds of numbers of a code book."""
    return re.sub(r"<Grid<.*?>>", "", type_name)


@functools.cache
def reader_of(format: str) -> Reader:
    quant = QUANT_FORMATS[format]
    return Reader(quant.reader, quant.run, quant.bits, quant.block > 1, quant.integer_codes)


def describe(weight: Weight) -> tuple[Reader, Matrix]:
    """The reader and the kernel's `Matrix` argument, for [rows, columns] or [experts, rows, columns]."""
    if isinstance(weight, Quantized):
        return reader_of(weight.format), weight._matrix()
    strides = weight.stride()
    return _DENSE[weight.dtype, is_aligned(weight)], (weight, None, strides[0], strides[-2])


def in_step(readers: Sequence[Reader]) -> list[Reader]:
    """The same readers with vectors of one length, so that they can multiply the same activations."""
    return [reader.widened(max(other.vec for other in readers)) for reader in readers]


def is_aligned(weight: Tensor) -> bool:
    """Whether every row of 16-bit weights starts where the widest load can."""
    strides = weight.stride()
    return (weight.data_ptr() | 2 * strides[0] | 2 * strides[-2]) % MAX_LOAD_BYTES == 0


def plain(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.dequantize(dtype) if isinstance(weight, Quantized) else weight


def rows_of(weight: Weight, index: Tensor) -> Tensor:
    """weight[index], as plain floats."""
    return weight._map(lambda plane: plane[index]).dequantize() if isinstance(weight, Quantized) else weight[index]


def flatten(weight: Weight) -> tuple[Tensor, Tensor | None, str]:
    """What a custom op can take, and `unflatten` puts together again."""
    return (weight._codes, weight._headers, weight.format) if isinstance(weight, Quantized) else (weight, None, "")


def unflatten(codes: Tensor, headers: Tensor | None, format: str, width: int) -> Weight:
    return codes if headers is None else from_planes(codes, headers, format, width)


_WIDE_ELEMENTS = {torch.float32: "float", torch.float64: "double"}  # which only a reference's plan meets
_DENSE = {
    (dtype, aligned): Reader(f"Dense<{element}>" if aligned else f"Dense<{element}, false>", 8, 16)
    for dtype, element in (ELEMENTS | _WIDE_ELEMENTS).items()
    for aligned in (True, False)
}
