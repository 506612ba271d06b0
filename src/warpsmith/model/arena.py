"""One allocation for all of a model's weights.

PyTorch rounds each large allocation up to 2 MB, and cannot give back a segment that a weight shares with the
temporaries of loading. Over hundreds of planes, that would be hundreds of megabytes.
"""

import ctypes
import mmap
import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.formats import Weight

ALIGNMENT = 256  # bytes, as the CUDA allocator's own
PLANES = 2  # the most that a weight has


class Arena:
    def __init__(self, size: int, weights: int, device: torch.device, pinned: bool = False) -> None:
        """Allocate room for so many `weights`, of `size` bytes together."""
        size += weights * PLANES * ALIGNMENT
        self._free = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
        if device.type == "cpu" and not pinned:
            _ask_for_huge_pages(self._free)

    def plain(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel() * dtype.itemsize
        taken, self._free = self._free[:size], self._free[size + -size % ALIGNMENT :]
        return taken.view(dtype).view(*shape)

    def packed(self, shape: Sequence[int], format: str) -> Weight:
        codes, headers, _ = formats.flatten(formats.empty(shape, format, torch.device("meta")))
        assert headers is not None
        planes = self.plain(codes.shape, codes.dtype), self.plain(headers.shape, headers.dtype)
        return formats.unflatten(*planes, format, shape[-1])


def _ask_for_huge_pages(memory: Tensor) -> None:
    """With pages of 4 KB, a CPU that streams through the weights keeps missing its TLB. Linux may decline."""
    if sys.platform == "linux":
        start = memory.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(memory.nbytes), mmap.MADV_HUGEPAGE)
