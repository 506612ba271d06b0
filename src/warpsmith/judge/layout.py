"""The layout of one call's tensors in one buffer: the inputs, then the outputs, with canaries round each."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

_ALIGNMENT = 512  # what PyTorch's GPU allocator gives, and so what kernels assume
CANARY_BYTES = 1024

NAN_BYTE = 0xFF  # repeated, a NaN in every floating-point type
UNLIKELY_BYTE = 0x5B  # repeated, neither a boolean nor a likely index, as -1 would be
CANARY_BYTE = 0xA7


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

    def view(self, data: torch.Tensor, permuted: bool = False) -> torch.Tensor:
        """View the first bytes of `data` as this tensor: row-major, or in `order` if `permuted`."""
        values = data[: self.nbytes].view(self.dtype)
        if not (permuted and self.order):
            return values.view(self.shape)
        stored = values.view([self.shape[axis] for axis in self.order])
        return stored.permute([self.order.index(axis) for axis in range(len(self.order))])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Slot:
    """The place of a tensor in the buffer. It has canaries of its own, before `start` and after `end`."""

    meta: TensorMeta
    start: int

    @property
    def end(self) -> int:
        return self.start + self.meta.nbytes

    @property
    def padded(self) -> slice:
        return slice(self.start, self.end + -self.end % _ALIGNMENT)

    @property
    def guarded(self) -> slice:
        return slice(self.start - CANARY_BYTES, self.padded.stop + CANARY_BYTES)

    def view(self, buffer: torch.Tensor) -> torch.Tensor:
        # `.data`, so that each has a version counter of its own: autograd would take one write as a change to all.
        return self.meta.view(buffer[self.padded]).data


@dataclass(frozen=True)
class BufferLayout:
    inputs: tuple[TensorMeta, ...]  # the tensor arguments; the others are sent with each request
    outputs: tuple[TensorMeta, ...]
    changed: tuple[int, ...] = ()  # the inputs that a solution may write

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """The inputs' slots, then the outputs'."""
        metas = (*self.inputs, *self.outputs)
        sizes = (meta.nbytes + -meta.nbytes % _ALIGNMENT + 2 * CANARY_BYTES for meta in metas)
        return list(map(Slot, metas, accumulate(sizes, initial=CANARY_BYTES)))

    @property
    def input_slots(self) -> list[Slot]:
        return self.slots[: len(self.inputs)]

    @property
    def output_slots(self) -> list[Slot]:
        return self.slots[len(self.inputs) :]

    @property
    def nbytes(self) -> int:
        return int(self.slots[-1].guarded.stop)

    def stage(self, inputs: Sequence[torch.Tensor], device: torch.device) -> torch.Tensor:
        """The buffer as a call finds it.

        Outputs are poisoned, so that an unwritten value shows. The canaries of an input are NaN, so that a read past
        its end shows too. Those of an output differ, or a kernel that overran both would write what was there.
        """
        buffer = torch.empty(self.nbytes, dtype=torch.uint8, device=device)
        for number, slot in enumerate(self.slots):
            canary = NAN_BYTE if number < len(inputs) else CANARY_BYTE
            buffer[slot.guarded.start : slot.start] = canary
            buffer[slot.end : slot.guarded.stop] = canary
            if number < len(inputs):
                slot.view(buffer).copy_(inputs[number].detach())
            else:
                dtype = slot.meta.dtype
                buffer[slot.start : slot.end] = (
                    NAN_BYTE if dtype.is_floating_point or dtype.is_complex else UNLIKELY_BYTE
                )
        return buffer


Scalars = dict[int, Any]  # the arguments that are not tensors, by position


def split(arguments: Sequence[Any]) -> tuple[list[torch.Tensor], Scalars]:
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    return tensors, {place: value for place, value in enumerate(arguments) if not isinstance(value, torch.Tensor)}


def join(tensors: Sequence[torch.Tensor], scalars: Scalars) -> list[Any]:
    rest = iter(tensors)
    return [scalars[place] if place in scalars else next(rest) for place in range(len(tensors) + len(scalars))]
