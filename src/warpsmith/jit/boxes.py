"""A tensor as Hopper's copy engine sees it: cut into boxes, each of which fills a panel of shared memory."""

from typing import NamedTuple

from torch import Tensor

from warpsmith.errors import ArgumentError

LINE_BYTES = 128
_ALIGNMENT = 16
_MOST_LINES = 256


class Boxes(NamedTuple):
    """The innermost dimension is first, as the hardware has it. Strides are in bytes."""

    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, lines: tuple[int, ...]) -> "Boxes":
        if not can_map(tensor) or len(lines) != tensor.ndim - 1 or not all(0 < n <= _MOST_LINES for n in lines):
            raise ArgumentError(
                f"a tensor of shape {list(tensor.shape)} and strides {list(tensor.stride())} cannot be copied in boxes "
                f"of {list(lines)} lines"
            )
        return cls(
            tensor.data_ptr(), tensor.shape[::-1], _strides(tensor), (LINE_BYTES // tensor.itemsize, *lines[::-1])
        )


def can_map(tensor: Tensor) -> bool:
    """It has 2 to 4 dimensions and some elements, and its rows are whole, aligned and not broadcast."""
    if not (2 <= tensor.ndim <= 4 and tensor.numel() and tensor.itemsize <= 2 and tensor.stride(-1) == 1):
        return False
    return all(bytes and bytes % _ALIGNMENT == 0 for bytes in (tensor.data_ptr(), *_strides(tensor)[1:]))


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """PyTorch leaves any stride on a dimension of one, which the driver would still check."""
    strides, extent = [tensor.itemsize], -(-tensor.shape[-1] * tensor.itemsize // _ALIGNMENT) * _ALIGNMENT
    for size, stride in zip(tensor.shape[-2::-1], tensor.stride()[-2::-1], strict=True):
        strides.append(stride * tensor.itemsize if size > 1 else extent)
        extent = size * strides[-1]
    return tuple(strides)
