"""A tensor as Hopper's copy engine sees it: cut into boxes, each of which fills a panel of shared memory."""

import functools
from typing import NamedTuple

from torch import Tensor

from warpsmith.errors import ArgumentError

LINE_BYTES = 128
_ALIGNMENT = 16
_MAX_LINES = 256


class TensorMapDesc(NamedTuple):
    """The innermost dimension is first, as the hardware has it. Strides are in bytes."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, lines: tuple[int, ...]) -> "TensorMapDesc":
        address, shape, itemsize = tensor.data_ptr(), tensor.shape, tensor.itemsize
        strides = _strides(shape, tensor.stride(), itemsize)
        fits = len(lines) == len(shape) - 1 and min(lines, default=0) > 0 and max(lines) <= _MAX_LINES
        if not (strides and fits) or address % _ALIGNMENT:
            raise ArgumentError(
                f"a tensor of shape {list(shape)} and strides {list(tensor.stride())} cannot be copied in boxes "
                f"of {list(lines)} lines"
            )
        return cls(address, tuple(shape)[::-1], strides, (LINE_BYTES // itemsize, *lines[::-1]))

    @property
    def extent(self) -> range:
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return range(self.address, self.address + last + self.strides[0])


def can_map(tensor: Tensor) -> bool:
    """It has 2 to 4 dimensions and some elements, and its rows are whole, aligned and not broadcast."""
    return tensor.data_ptr() % _ALIGNMENT == 0 and bool(_strides(tensor.shape, tensor.stride(), tensor.itemsize))


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...], steps: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Empty if no map takes them. PyTorch leaves any stride on a dimension of one, which the driver would check."""
    if not (2 <= len(shape) <= 4 and all(shape) and itemsize <= 2 and steps[-1] == 1):
        return ()
    strides, extent = [itemsize], -(-shape[-1] * itemsize // _ALIGNMENT) * _ALIGNMENT
    for size, step in zip(shape[-2::-1], steps[-2::-1], strict=True):
        strides.append(step * itemsize if size > 1 else extent)
        extent = size * strides[-1]
    return tuple(strides) if all(stride and stride % _ALIGNMENT == 0 for stride in strides[1:]) else ()
