"""Experts whose records have one size, and so can change places between the GPU and pinned host memory."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import CapacityError
from warpsmith.jit.signature import extents_of
from warpsmith.ops.tiles import ceil_div

THREADS, DEPTH = 256, 2
MAX_SWAPS = 2**16 - 1  # in one launch: the second dimension of a grid


class Pool:
    """The experts of some layers, numbered through. Each has exactly one record, and no result depends on where."""

    def __init__(self, gpu: jit.Gpu, device: torch.device, experts: int, absent: int, record_bytes: int) -> None:
        """The absent experts are spread evenly at first. At least one must be resident."""
        self.gpu, self.record_bytes, self.moves = gpu, record_bytes, 0
        self._kernel = gpu.kernel(Path(__file__).with_name("swap_experts.cu"), THREADS=THREADS, DEPTH=DEPTH)
        self.on_device = torch.empty(experts - absent, record_bytes, dtype=torch.uint8, device=device)
        self._slabs = [_slab(count, record_bytes, device) for count in slabs(absent, record_bytes)]
        # The device reaches pinned memory at the host's own addresses.
        first = self.on_device.data_ptr()
        self._records: dict[int, Tensor] = {
            record.data_ptr() - first: record for slab in (self.on_device, *self._slabs) for record in slab
        }
        is_absent = np.diff(np.arange(experts + 1) * absent // experts)
        offsets = np.empty(experts, np.int64)
        offsets[np.argsort(is_absent, kind="stable")] = list(self._records)
        self.offsets = torch.tensor(offsets, device=device)  # the `Store` of store.cuh describes these two
        self.reads = torch.zeros(experts, 2, dtype=torch.int32, device=device)
        self._mirror: np.ndarray | None = offsets

    def absent(self) -> np.ndarray:
        """Whether each expert is on the host, once the work that is queued has run."""
        return self._known().view(np.uint64) >= self.on_device.nbytes

    def record(self, expert: int) -> Tensor:
        return self._records[int(self._known()[expert])]

    def fields(self, *arguments: jit.Argument) -> jit.Fields:
        """The argument of a kernel that finds records by their offsets, and so may touch any of them."""
        fields = jit.Fields.of(*arguments)
        fields.extents += extents_of([self.on_device, *self._slabs])
        return fields

    def swap(self, pairs: np.ndarray) -> None:
        """Exchange the places of the experts in each row. None may come twice.

        It follows all work that is queued. The next kernel may overlap it, so must not be one that reads experts.
        """
        offsets = self._known()
        swaps = torch.from_numpy(np.concatenate([pairs, offsets[pairs]], axis=1, dtype=np.int64))
        if self.offsets.is_cuda:
            swaps = swaps.pin_memory().to(self.offsets.device, non_blocking=True)
        blocks = ceil_div(self.record_bytes, formats.MAX_LOAD_BYTES * THREADS * DEPTH)
        records = self.fields(self.on_device, self.record_bytes, self.offsets)
        self._mirror, self.moves = None, self.moves + len(pairs)
        for part in torch.split(swaps, MAX_SWAPS):
            self._kernel.launch((blocks, len(part)), THREADS, records, part, pdl=False)
        offsets[pairs] = offsets[pairs[:, ::-1]]
        self._mirror = offsets

    def _known(self) -> np.ndarray:
        if self._mirror is None:  # a swap was interrupted, and only the device knows whether it happened
            self._mirror = self.offsets.cpu().numpy().copy()
        return self._mirror


def slabs(records: int, record_bytes: int) -> Iterator[int]:
    """The records of each allocation. PyTorch rounds pinned ones up to a power of two, so each nearly fills one."""
    while records:
        count = max(1, (1 << (records * record_bytes).bit_length() - 1) // record_bytes)
        yield count
        records -= count


def _slab(records: int, record_bytes: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(records, record_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    except RuntimeError as error:
        raise CapacityError(
            f"the system would not pin {records * record_bytes / 1e9:.2f} GB more of host memory, "
            "for the experts that do not fit on the GPU"
        ) from error
