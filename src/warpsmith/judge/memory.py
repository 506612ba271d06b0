"""Memory that the judge shares with a solution. On the CPU and on a GPU alike, a file descriptor names it."""

import fcntl
import functools
import mmap
import os
import time
from abc import ABC, abstractmethod
from types import SimpleNamespace

import numpy
import torch

from warpsmith.judge.isolation import linux
from warpsmith.measure.cache import TURNOVERS, cache_bytes


class SharedMemory(ABC):
    descriptor: int
    data: torch.Tensor  # bytes

    @abstractmethod
    def await_idle(self) -> None:
        """Wait for the judge's work on the device to end, so that no solution is timed for it."""

    @abstractmethod
    def write(self, staged: torch.Tensor) -> None:
        """Overwrite the start with `staged`. On a GPU, none of it is left in L2."""

    @abstractmethod
    def read(self, part: slice) -> torch.Tensor:
        """A private copy of some of the bytes."""

    def close(self) -> None:
        del self.data
        os.close(self.descriptor)


def share(size: int, device: torch.device, descriptor: int | None = None) -> SharedMemory:
    """Allocate shared memory, or map the memory behind another process's `descriptor`."""
    return _GpuMemory(size, device, descriptor) if device.type == "cuda" else _HostMemory(size, descriptor)


class _HostMemory(SharedMemory):
    """Shared host memory. NumPy copies on one thread, because PyTorch's pool keeps spinning after each operation."""

    def __init__(self, size: int, descriptor: int | None) -> None:
        if descriptor is None:
            descriptor = os.memfd_create("tensors", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            os.ftruncate(descriptor, size)
            fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # or a solution could SIGBUS the judge
        self.descriptor = descriptor
        self.data = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)

    def await_idle(self) -> None:
        for _ in range(20):  # a pool's threads spin for a few milliseconds; other threads may never rest
            if linux.running_threads(os.getpid()) <= 1:
                return
            time.sleep(0.5e-3)

    def write(self, staged: torch.Tensor) -> None:
        numpy.copyto(self.data[: len(staged)].numpy(), staged.numpy())

    def read(self, part: slice) -> torch.Tensor:
        private = torch.empty_like(self.data[part])
        numpy.copyto(private.numpy(), self.data[part].numpy())
        return private


class _GpuMemory(SharedMemory):
    """Shared GPU memory, through CUDA's virtual memory API.

    Unlike CUDA IPC, that needs no shared files or process ids.
    """

    def __init__(self, size: int, device: torch.device, descriptor: int | None) -> None:
        from cuda.bindings import driver

        from warpsmith.jit.nvidia import call_driver

        self._driver = driver
        torch.cuda.set_device(device)
        torch.zeros(1, device=device)  # makes the context current
        kind = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        properties, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = kind
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (properties.location, access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        self._size = size + -size % int(call_driver(driver.cuMemGetAllocationGranularity, properties, recommended))

        if descriptor is None:
            handle = call_driver(driver.cuMemCreate, self._size, properties, 0)
            descriptor = int(call_driver(driver.cuMemExportToShareableHandle, handle, kind, 0))
        else:
            handle = call_driver(driver.cuMemImportFromShareableHandle, descriptor, kind)
        self.descriptor = descriptor
        self._address = call_driver(driver.cuMemAddressReserve, self._size, 0, 0, 0)
        call_driver(driver.cuMemMap, self._address, self._size, 0, handle, 0)
        call_driver(driver.cuMemRelease, handle)  # the mapping keeps it alive
        call_driver(driver.cuMemSetAccess, self._address, self._size, [access], 1)
        interface = {"shape": (size,), "typestr": "|u1", "data": (int(self._address), False), "version": 2}
        self.data = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)

    def await_idle(self) -> None:
        torch.cuda.synchronize(self.data.device)

    def write(self, staged: torch.Tensor) -> None:
        self._copy(self.data[: len(staged)], staged)
        self._driver.cuCtxResetPersistingL2Cache()  # unpins every line; it fails only where none can be pinned
        flush_buffer(self.data.device).sum()
        torch.cuda.synchronize(self.data.device)

    def read(self, part: slice) -> torch.Tensor:
        private = torch.empty_like(self.data[part])
        if len(private):
            self._copy(private, self.data[part])
        torch.cuda.synchronize(self.data.device)
        return private

    def close(self) -> None:
        torch.cuda.synchronize(self.data.device)
        super().close()
        self._driver.cuMemUnmap(self._address, self._size)
        self._driver.cuMemAddressFree(self._address, self._size)

    @staticmethod
    def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy with a kernel, which queues behind another process's kernels. A DMA copy would overlap with them."""
        torch.add(source.view(torch.int64), 0, out=target.view(torch.int64))


@functools.cache
def flush_buffer(device: torch.device) -> torch.Tensor:
    """A buffer whose reading flushes the caches, and leaves no dirty line for the solution to write back."""
    return torch.ones(TURNOVERS * cache_bytes(device) // 8, dtype=torch.int64, device=device)
