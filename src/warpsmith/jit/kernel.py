"""A loaded kernel: what every back end's launch has in common."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.jit.signature import Argument, ArgumentBlock, read_parameters
from warpsmith.jit.variant import Variant

Grid = int | tuple[int, ...]
Prepared = Callable[[Sequence[Tensor]], None]

_MAX_BLOCKS_X = 2**31 - 1
_MAX_BLOCKS_YZ = 2**16 - 1


class Resources(NamedTuple):
    registers: int  # a thread
    local_bytes: int  # a thread: spilled registers, and arrays indexed at run time
    static_shared_bytes: int
    max_dynamic_shared_bytes: int
    max_threads: int  # a block


class Kernel(ABC):
    def __init__(self, variant: Variant, binary: bytes, resources: Resources) -> None:
        self.variant = variant
        self.name = variant.name
        self.resources = resources
        self._arguments = ArgumentBlock(variant.name, read_parameters(binary))
        # Launches reuse one block of arguments, and a driver reads it with the interpreter lock released.
        self._lock = threading.Lock()

    def launch(self, grid: Grid, threads: int, *arguments: Argument, shared: int = 0, pdl: bool = True) -> None:
        """Queue the kernel on PyTorch's current stream of its GPU. An empty grid does nothing.

        There is one argument a parameter: a tensor or None for a pointer, a number for a number, a tuple for
        a struct of pointers and int64. `shared` is the bytes of dynamic shared memory. With `pdl`, the kernel
        may start while the previous one still runs, on GPUs that have programmatic dependent launch.
        """
        x, y, z = (grid, 1, 1) if isinstance(grid, int) else grid if len(grid) == 3 else (*grid, 1, 1)[:3]
        if not (0 < x <= _MAX_BLOCKS_X and 0 < y <= _MAX_BLOCKS_YZ and 0 < z <= _MAX_BLOCKS_YZ):
            if min(x, y, z) == 0:
                return
            self._check_grid(grid)
        if shared or not 0 < threads <= self.resources.max_threads:
            self._check_block(threads, shared)
        with self._lock:
            self._arguments.write(arguments)
            self._submit(self._arguments.address, x, y, z, threads, shared, pdl)

    def prepare(self, grid: tuple[int, int, int], threads: int, *arguments: Argument, shared: int = 0) -> Prepared:
        """A launch to repeat, at half the host's cost. It takes the tensors for which `Later` arguments stand."""
        self._check_grid(grid)
        self._check_block(threads, shared)
        block, gaps = self._arguments.prepare(arguments)

        def launch(tensors: Sequence[Tensor]) -> None:
            with self._lock:
                for word, index in gaps:
                    block.words[word] = tensors[index].data_ptr()
                self._submit(block.address, *grid, threads, shared, True)

        return launch

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        """How many blocks of this size one SM holds at once."""
        self._check_block(threads, shared)
        with self._lock:
            return self._resident_blocks(threads, shared)

    def _check_grid(self, grid: Grid) -> None:
        most = _MAX_BLOCKS_X, _MAX_BLOCKS_YZ, _MAX_BLOCKS_YZ
        sizes = (grid,) if isinstance(grid, int) else grid
        if not all(0 < size <= limit for size, limit in zip(sizes, most, strict=False)):
            raise ArgumentError(f"the grid of the kernel {self.name} is {grid}; it should be within {most}")

    def _check_block(self, threads: int, shared: int) -> None:
        limits = self.resources
        if not (0 < threads <= limits.max_threads and 0 <= shared <= limits.max_dynamic_shared_bytes):
            raise ArgumentError(
                f"a block of the kernel {self.name} has {threads} threads and {shared} bytes of dynamic "
                f"shared memory; it may have 1 to {limits.max_threads} threads and up to "
                f"{limits.max_dynamic_shared_bytes} bytes"
            )

    @abstractmethod
    def _submit(self, arguments: int, x: int, y: int, z: int, threads: int, shared: int, pdl: bool) -> None:
        """Launch with the `arguments` at this address of an `ArgumentBlock`."""

    @abstractmethod
    def _resident_blocks(self, threads: int, shared: int) -> int: ...
