"""What each layer caches. The memory plan and the allocation both read these specs, so they cannot disagree."""

import math
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import torch
from torch import Tensor

LayerCache = tuple[Tensor, ...]  # each tensor's first dimension is the pages, or the slots
Cache = tuple[LayerCache, ...]


class CacheKind(Enum):
    PAGED = "paged"  # every token, in pages
    WINDOWED = "windowed"  # the last `window` tokens, in pages
    RECURRENT = "recurrent"  # one state for a whole sequence, in a slot


class CacheSpec(NamedTuple):
    kind: CacheKind
    tensors: tuple[tuple[tuple[int, ...], torch.dtype], ...]  # the shape and type of each, for one page or slot
    window: int = 0

    @property
    def nbytes(self) -> int:
        """The size of one page or slot."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.tensors)

    def part(self, tensors: slice) -> "CacheSpec":
        return self._replace(tensors=self.tensors[tensors])

    def allocate(self, count: int, device: torch.device) -> LayerCache:
        """Kernels never read what they have not written, so nothing is cleared."""
        return tuple(torch.empty(count, *shape, dtype=dtype, device=device) for shape, dtype in self.tensors)


class CacheSize(NamedTuple):
    pages: int
    slots: int = 0
    window_pages: int = 0  # if 0, windowed layers keep every token, and use the page table of the others

    def count(self, kind: CacheKind) -> int:
        if kind is CacheKind.RECURRENT:
            return self.slots
        return self.window_pages if kind is CacheKind.WINDOWED and self.window_pages else self.pages

    def nbytes(self, specs: Iterable[CacheSpec]) -> int:
        return sum(self.count(spec.kind) * spec.nbytes for spec in specs)
