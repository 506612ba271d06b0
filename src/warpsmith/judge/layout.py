"""The layout of a batch in one buffer: the inputs of every call, followed by the outputs of every call."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

_ALIGNMENT = 512  # what PyTorch's GPU allocator gives, and so what kernels assume

_NAN_BYTE = 0xFF  # repeated, a NaN in every floating-point type
_UNLIKELY_BYTE = 0x5B  # repeated, neither a boolean nor a likely index, as -1 would be


@dataclass(frozen=True)
class TensorMeta:
    """The shape, type and dimension order of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    # The dimensions from outermost to innermost in memory, if it is dense but not row-major. A transpose has (1, 0).
    order: tuple[int, ...] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorMeta":
        shape = tuple(tensor.shape)
        if tensor.is_contiguous():
            return cls(shape, tensor.dtype)
        order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
        return cls(shape, tensor.dtype, order if tensor.permute(order).is_contiguous() else None)

    @classmethod
    def all_of(cls, tensors: Iterable[torch.Tensor]) -> tuple["TensorMeta", ...]:
        return tuple(map(cls.of, tensors))

    def stack(self, rows: torch.Tensor, permuted: bool) -> torch.Tensor:
        """View rows of bytes as [calls, *shape]: row-major, or in `order` if `permuted`."""
        order = self.order if permuted and self.order else tuple(range(len(self.shape)))
        stored = rows[:, : self.nbytes].view(self.dtype).view(len(rows), *(self.shape[axis] for axis in order))
        return stored.permute(0, *(1 + order.index(axis) for axis in range(len(order))))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_bytes(self) -> int:
        return max(self.nbytes + -self.nbytes % _ALIGNMENT, _ALIGNMENT)


@dataclass(frozen=True)
class BufferLayout:
    inputs: tuple[TensorMeta, ...]  # the tensor arguments; the others are sent with each request
    outputs: tuple[TensorMeta, ...]  # the outputs, then a copy of each `checked` input as the call leaves it
    calls: int
    changed: tuple[int, ...] = ()  # the inputs that the reference writes
    checked: tuple[int, ...] = ()  # the changed inputs that the reference does not also return

    @property
    def input_bytes(self) -> int:
        return self.calls * sum(meta.padded_bytes for meta in self.inputs)

    @property
    def output_bytes(self) -> int:
        return self.calls * sum(meta.padded_bytes for meta in self.outputs)

    @property
    def nbytes(self) -> int:
        return self.input_bytes + self.output_bytes

    def stacks(
        self, metas: Sequence[TensorMeta], buffer: torch.Tensor, permuted: Container[int] = ()
    ) -> list[torch.Tensor]:
        """Returns a view [calls, *shape] for each of `metas`, from the start of `buffer`.

        The views are row-major, except for the indices in `permuted`.
        """
        pairs = enumerate(zip(metas, self.rows(metas, buffer), strict=True))
        return [meta.stack(rows, number in permuted) for number, (meta, rows) in pairs]

    def rows(self, metas: Sequence[TensorMeta], buffer: torch.Tensor) -> list[torch.Tensor]:
        """Returns the same views as bytes, [calls, padded bytes]."""
        sizes = [self.calls * meta.padded_bytes for meta in metas]
        return [piece.view(self.calls, -1) for piece in torch.split(buffer[: sum(sizes)], sizes)] if metas else []

    def poison(self, outputs: torch.Tensor) -> None:
        for meta, rows in zip(self.outputs, self.rows(self.outputs, outputs), strict=True):
            rows.fill_(_NAN_BYTE if meta.dtype.is_floating_point or meta.dtype.is_complex else _UNLIKELY_BYTE)


Scalars = dict[int, Any]  # the arguments that are not tensors, by position


def split(arguments: Sequence[Any]) -> tuple[list[torch.Tensor], Scalars]:
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return tensors, {place: value for place, value in enumerate(arguments) if not isinstance(value, torch.Tensor)}


def join(tensors: Sequence[torch.Tensor], scalars: Scalars) -> list[Any]:
    rest = iter(tensors)
    return [scalars[place] if place in scalars else next(rest) for place in range(len(tensors) + len(scalars))]
