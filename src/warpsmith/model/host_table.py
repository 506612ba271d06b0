"""A table of embeddings that is too large for the GPU, and of which a step reads a few rows."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import psutil
import torch
from torch import Tensor

from warpsmith import jit, progress
from warpsmith.checkpoint import WeightDef
from warpsmith.checkpoint.codecs import pieces, put
from warpsmith.checkpoint.ngram_table import Shards
from warpsmith.errors import CapacityError
from warpsmith.formats import Weight
from warpsmith.model.arena import ALIGNMENT, PLANES, Arena
from warpsmith.ops.host_call import on_host
from warpsmith.ops.ngram.slabs import Slabs

PINNED_SHARE = 0.5  # of the host's free memory. A table that would take more stays in its file.
SLAB_BYTES = 1 << 30  # a power of two, since PyTorch rounds each pinned allocation up to one

Lookup = Callable[[], Tensor]  # gives the rows: [ids, width], in the model's type

_log = logging.getLogger(__name__)


class HostTable(ABC):
    @abstractmethod
    def look_up(self, ids: Tensor) -> Lookup:
        """Starts to fetch the rows that these int32 `ids`, which are on the device, will name."""

    def expect(self, ids: Callable[[], np.ndarray]) -> None:  # noqa: B027
        """Says which rows the next step is likely to read. The GPU is busy now, so the host may take its time."""


class PinnedTable(HostTable):
    """The GPU reads its rows in place, over PCIe, so the host has no part in a step."""

    def __init__(self, shards: Shards, dtype: torch.dtype, device: torch.device, gpu: jit.Gpu) -> None:
        def allocate(rows: int, on: torch.device, pinned: bool = False) -> Weight:
            arena = Arena(rows * row_bytes, 1, on, pinned)
            return arena.packed((rows, width), shards.format) if shards.format else arena.plain((rows, width), dtype)

        height, width = shards.shape
        row_bytes = WeightDef((1, width)).nbytes(dtype, shards.format)
        starts, host = range(0, height, (SLAB_BYTES - PLANES * ALIGNMENT) // row_bytes), torch.device("cpu")
        try:
            slabs = [allocate(min(starts.step, height - start), host, device.type == "cuda") for start in starts]
        except RuntimeError as error:
            raise CapacityError("the system would not pin the n-gram table") from error
        with progress.task("Loading the n-gram table", total=height) as advance:
            for start, slab in zip(starts, slabs, strict=True):
                for (rows,) in pieces(slab.shape):  # the device repacks them, many times faster than the host
                    shards.read_into(piece := allocate(rows.stop - rows.start, device), start + rows.start)
                    put(slab[rows], piece)
                    advance(rows.stop - rows.start)
        self._slabs, self._dtype, self._gpu = Slabs(slabs, device), dtype, gpu

    def look_up(self, ids: Tensor) -> Lookup:
        rows = self._slabs.read(self._gpu, ids, self._dtype)
        return lambda: rows


class MappedTable(HostTable):
    """The host reads its rows from the file, or from the system's cache of it, while the GPU runs the first layers."""

    def __init__(self, shards: Shards, dtype: torch.dtype) -> None:
        self._shards, self._dtype = shards, dtype
        self._expected: tuple[np.ndarray, Tensor] | None = None  # ids in order, and their rows

    def expect(self, ids: Callable[[], np.ndarray]) -> None:
        distinct = np.unique(ids())
        self._expected = distinct, self._shards.take(distinct).to(self._dtype)

    def look_up(self, ids: Tensor) -> Lookup:
        rows = ids.new_empty(len(ids), self._shards.shape[1], dtype=self._dtype)
        downloads: list[tuple[Tensor, torch.cuda.Event | None]] = []

        def download() -> None:
            on_its_way = ids.to("cpu", non_blocking=True)
            downloads[:] = [(on_its_way, torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None)]

        @torch.inference_mode()
        def gather() -> None:
            host_ids, arrived = downloads.pop()
            if arrived is not None:
                arrived.synchronize()
            values = self._take(host_ids.numpy())
            rows.copy_(values.pin_memory() if rows.is_cuda else values, non_blocking=True)

        def finish() -> Tensor:
            on_host(gather)
            return rows

        on_host(download)
        return finish

    def _take(self, ids: np.ndarray) -> Tensor:
        if self._expected is None:
            return self._shards.take(ids).to(self._dtype)
        (known, rows), self._expected = self._expected, None
        places = np.searchsorted(known, ids).clip(max=len(known) - 1)
        values, missing = rows[torch.from_numpy(places)], np.flatnonzero(known[places] != ids)
        if len(missing):
            values[torch.from_numpy(missing)] = self._shards.take(ids[missing]).to(self._dtype)
        return values


def open_table(shards: Shards, dtype: torch.dtype, device: torch.device) -> HostTable:
    """Pins the table for a GPU, if the host has plenty of room."""
    if (gpu := jit.gpu_for(device)) is None or device.type == "meta":
        return MappedTable(shards, dtype)
    size = WeightDef(shards.shape).nbytes(dtype, shards.format)
    if size <= PINNED_SHARE * psutil.virtual_memory().available:
        with suppress(CapacityError):
            return PinnedTable(shards, dtype, device, gpu)
    _log.warning("The n-gram table (%.1f GB) stays in its file, from which each step reads a few rows.", size / 1e9)
    return MappedTable(shards, dtype)
