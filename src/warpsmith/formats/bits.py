"""Bit fields and small floats in uint8 tensors [blocks, bytes]."""

import torch
from torch import Tensor


def spread(data: Tensor, bits: int, group: int) -> Tensor:
    """Give each field of `bits` bits a byte. Within each `group` of bytes, all the lowest fields come first."""
    groups = torch.unflatten(data, 1, (-1, group))
    return torch.stack([groups >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], 2).flatten(1)


def gather(values: Tensor, bits: int, group: int) -> Tensor:
    """The inverse of `spread`, for the low `bits` bits of each value."""
    first, *rest = torch.unflatten(values & (1 << bits) - 1, 1, (-1, 8 // bits, group)).unbind(2)
    for index, field in enumerate(rest, 1):
        first = first | field << index * bits
    return first.flatten(1)


def read(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes as values of `dtype`, widened to float32."""
    return data.clone(memory_format=torch.contiguous_format).view(dtype).float()


def write(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values.to(dtype).contiguous().view(torch.uint8)


def half(data: Tensor, index: int = 0) -> Tensor:
    """One FP16 value of each block, as float32 [blocks, 1]."""
    return read(data[:, 2 * index : 2 * index + 2], torch.float16)


def by_spans(scales: Tensor, values: Tensor) -> Tensor:
    """Multiply each scale by its equal share of the values."""
    return (scales[..., None] * torch.unflatten(values, 1, (scales.shape[1], -1))).flatten(1)
