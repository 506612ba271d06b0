"""Tracking which elements of its inputs a function reads.

A view reads nothing, and a gather only what it selects. An elementwise operator reads what is later read of its
result, so `cache.float()[pages]` costs the selected pages, as it would in a kernel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import torch

from warpsmith.measure.calls import OpCall

# For each gather: the argument that it selects from, and how to set the selected elements in flags of that shape.
_GATHERS: dict[str, tuple[str, Callable[[OpCall, torch.Tensor], object]]] = {
    "embedding": ("weight", lambda call, flags: _set_rows(flags, 0, call["indices"])),
    "_embedding_bag": ("weight", lambda call, flags: _set_rows(flags, 0, call["indices"])),
    "_embedding_bag_forward_only": ("weight", lambda call, flags: _set_rows(flags, 0, call["indices"])),
    "index_select": ("self", lambda call, flags: _set_rows(flags, call["dim"], call["index"])),
    "gather": ("self", lambda call, flags: flags.scatter_(call["dim"], call["index"].long(), True)),
    "index": ("self", lambda call, flags: torch.ops.aten.index_put_(flags, call["indices"], flags.new_ones(()))),
    "take": ("self", lambda call, flags: flags.put_(call["index"], torch.ones_like(call["index"], dtype=torch.bool))),
}


def _set_rows(flags: torch.Tensor, dim: int, rows: torch.Tensor) -> None:
    flags.index_fill_(dim, rows.flatten().long(), True)


class _View(NamedTuple):
    """Where a tensor lies in its storage. Unlike the tensor, it keeps no memory alive."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def repeated(self) -> list[int]:
        """The dimensions along which it is broadcast."""
        return [dim for dim, size in enumerate(self.shape) if size > 1 and not self.strides[dim]]

    def once(self) -> Self:
        repeated = self.repeated
        return self._replace(shape=tuple(1 if dim in repeated else size for dim, size in enumerate(self.shape)))

    def covers(self, elements: int) -> bool:
        span = 1
        for stride, size in sorted(zip(self.strides, self.once().shape, strict=True)):
            if size != 1 and stride != span:
                return False
            span *= size
        return span == elements


@dataclass(eq=False)
class _Storage:
    """An input, or an elementwise function of inputs, with a flag for each element that has been read."""

    layout: _View
    elements: int
    itemsize: int
    device: torch.device
    sources: list[tuple["_Storage", _View]] = field(default_factory=list)  # each broadcast to the layout's shape
    whole: bool = False  # the usual case, which needs no flags
    flags: torch.Tensor | None = None

    def flags_of(self, view: _View) -> torch.Tensor:
        if self.flags is None:
            self.flags = torch.zeros(self.elements, dtype=torch.bool, device=self.device)
        return self.flags.as_strided(*view)

    def mark(self, view: _View, where: torch.Tensor | None = None) -> None:
        if self.whole or (where is None and view.covers(self.elements)):
            self.whole, self.flags = True, None
        elif where is None:
            self.flags_of(view.once()).fill_(True)
        else:
            where = where.any(view.repeated, keepdim=True) if view.repeated else where
            self.flags_of(view.once()).logical_or_(where.to(self.device))


class ReadTracker:
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        self._storages: WeakKeyDictionary[torch.UntypedStorage, _Storage] = WeakKeyDictionary()
        self._inputs = [self._follow(tensor) for tensor in inputs if tensor.layout == torch.strided]
        self._derived: list[_Storage] = []

    def note(self, call: OpCall) -> None:
        if call.elementwise and not call.in_place:
            self._defer(call)
            return
        operands = call.operands
        if call.name in _GATHERS:
            argument, select = _GATHERS[call.name]
            self._select(call[argument], lambda flags: select(call, flags))
            operands = [operand for operand in operands if operand is not call[argument]]
        for operand in operands:
            self.mark(operand)

    def mark(self, tensor: torch.Tensor) -> None:
        """Record that every element of `tensor` is read."""
        if storage := self._storage_of(tensor):
            storage.mark(_View.of(tensor))

    def total(self) -> int:
        """The bytes of the inputs that were read, each counted once."""
        while self._derived:
            storage = self._derived.pop()  # the newest first, so that all its readers have had their turn
            if storage.whole or storage.flags is not None:
                for source, view in storage.sources:
                    source.mark(view, None if storage.whole else storage.flags_of(storage.layout))
                storage.flags = None
        flagged = (one.itemsize * int(one.flags.count_nonzero()) for one in self._inputs if one.flags is not None)
        return sum(flagged) + sum(one.itemsize * one.elements for one in self._inputs if one.whole)

    def _defer(self, call: OpCall) -> None:
        sources = [
            (storage, _View.of(operand.expand(call.result.shape)))
            for operand in call.operands
            if (storage := self._storage_of(operand)) and not storage.whole
        ]
        if sources:
            self._derived.append(self._follow(call.result))
            self._derived[-1].sources = sources

    def _select(self, table: torch.Tensor, select: Callable[[torch.Tensor], object]) -> None:
        storage, view = self._storage_of(table), _View.of(table)
        if storage is None or storage.whole:
            return
        if view.repeated:  # PyTorch will not write through a broadcast view
            flags = torch.zeros(view.shape, dtype=torch.bool, device=table.device)
            select(flags)
            storage.mark(view, flags)
        else:
            select(storage.flags_of(view))

    def _follow(self, tensor: torch.Tensor) -> _Storage:
        elements = tensor.untyped_storage().nbytes() // tensor.itemsize
        storage = _Storage(_View.of(tensor), elements, tensor.itemsize, tensor.device)
        self._storages[tensor.untyped_storage()] = storage
        return storage

    def _storage_of(self, tensor: torch.Tensor) -> _Storage | None:
        storage = self._storages.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if storage and storage.itemsize != tensor.itemsize:  # its bits are viewed as another type: lose the detail
            storage.mark(storage.layout)
            return None
        return storage
