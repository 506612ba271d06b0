"""A pool of experts whose blobs have one size, so that any two can swap between the GPU and pinned host memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.errors import CapacityError
from warpsmith.jit.signature import extents_of
from warpsmith.jit.sizes import ceil_div

THREADS, LOADS_IN_FLIGHT = 256, 2
MAX_SWAPS = 2**16 - 1  # in one launch: the second dimension of a grid


class ExpertPool:
    """The experts of several layers, numbered consecutively. Each has one blob, whose place changes no result."""

    def __init__(self, gpu: jit.Gpu, device: torch.device, experts: int, offloaded: int, blob_bytes: int) -> None:
        """The offloaded experts are spread evenly at first. At least one must be resident."""
        self.gpu, self.blob_bytes, self.moves = gpu, blob_bytes, 0
        self._kernel = gpu.kernel(
            Path(__file__).with_name("swap_experts.cu"), THREADS=THREADS, LOADS_IN_FLIGHT=LOADS_IN_FLIGHT
        )
        self.on_device = torch.empty(experts - offloaded, blob_bytes, dtype=torch.uint8, device=device)
        self._slabs = host_slabs(offloaded, blob_bytes, device)
        starts = [0, *(gpu.address_of(slab) - self.on_device.data_ptr() for slab in self._slabs)]
        self._blobs: dict[int, Tensor] = {
            start + index * blob_bytes: blob
            for start, slab in zip(starts, (self.on_device, *self._slabs), strict=True)
            for index, blob in enumerate(slab)
        }
        is_offloaded = np.diff(np.arange(experts + 1) * offloaded // experts)
        offsets = np.empty(experts, np.int64)
        offsets[np.argsort(is_offloaded, kind="stable")] = list(self._blobs)
        self.offsets = torch.tensor(offsets, device=device)  # the `ExpertTable` of table.cuh describes these two
        self.reads = torch.zeros(experts, 2, dtype=torch.int32, device=device)
        self._mirror: np.ndarray | None = offsets

    def offloaded(self) -> np.ndarray:
        """Whether each expert is on the host, once the work that is queued has run."""
        return self._host_offsets().view(np.uint64) >= self.on_device.nbytes

    def blob(self, expert: int) -> Tensor:
        return self._blobs[int(self._host_offsets()[expert])]

    def fields(self, *arguments: jit.Argument) -> jit.Fields:
        """The argument of a kernel that finds blobs by their offsets, and so may touch any of them."""
        fields = jit.Fields.of(*arguments)
        fields.extents += extents_of([self.on_device, *self._slabs])
        return fields

    def swap(self, pairs: np.ndarray) -> None:
        """Exchange the places of the experts in each row. None may come twice.

        The swap runs after all queued work. The next kernel may overlap it by PDL, so that one must not read experts.
        """
        offsets = self._host_offsets()
        swaps = torch.from_numpy(np.concatenate([pairs, offsets[pairs]], axis=1, dtype=np.int64))
        if self.offsets.is_cuda:
            swaps = swaps.pin_memory().to(self.offsets.device, non_blocking=True)
        blocks = ceil_div(self.blob_bytes, formats.MAX_LOAD_BYTES * THREADS * LOADS_IN_FLIGHT)
        blobs = self.fields(self.on_device, self.blob_bytes, self.offsets)
        self._mirror, self.moves = None, self.moves + len(pairs)
        for part in torch.split(swaps, MAX_SWAPS):
            self._kernel.launch((blocks, len(part)), THREADS, blobs, part, pdl=False)
        offsets[pairs] = offsets[pairs[:, ::-1]]
        self._mirror = offsets

    def _host_offsets(self) -> np.ndarray:
        if self._mirror is None:  # a swap was interrupted, and only the device knows whether it happened
            self._mirror = self.offsets.cpu().numpy().copy()
        return self._mirror


def slabs(blobs: int, blob_bytes: int) -> Iterator[int]:
    """The number of blobs in each pinned allocation, which nearly fills the power of two that PyTorch rounds it to."""
    while blobs:
        count = max(1, (1 << (blobs * blob_bytes).bit_length() - 1) // blob_bytes)
        yield count
        blobs -= count


def host_slabs(blobs: int, blob_bytes: int, device: torch.device) -> list[Tensor]:
    empty = partial(torch.empty, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    try:
        return [empty(count, blob_bytes) for count in slabs(blobs, blob_bytes)]
    except RuntimeError as error:
        raise CapacityError(
            f"the system would not pin {blobs * blob_bytes / 1e9:.2f} GB of host memory for the experts that do not "
            "fit on the GPU. WSL2 may allow 1 GB or less: there, take a smaller file or a shorter context"
        ) from error
