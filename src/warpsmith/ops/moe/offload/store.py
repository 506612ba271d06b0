"""The experts of a layer that does not fit on the GPU: the host's side of `store.cuh`."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.ops.moe.offload.courier import Courier
from warpsmith.ops.moe.offload.pool import Pool
from warpsmith.ops.tiles import ceil_div

LINE = 128  # bytes; each plane of a record starts on one
THREADS, DEPTH = 256, 8
NO_STORE = jit.Fields.of(None, 0, None)


def record_bytes(weights: Sequence[Weight]) -> int:
    """Of one expert of these stacks, which may be on the meta device."""
    return _starts(weights)[-1]


class Store:
    """Decode kernels read the records in place. For all others, `gather` fills the layer's ordinary weights.

    Those lie in memory that every such layer shares, and hold nothing of this one at any other time.
    """

    def __init__(self, weights: Sequence[Weight], pool: Pool, first: int, courier: Courier) -> None:
        """Moves the experts of `weights`, which are gate, up and down, into the pool's from `first` on."""
        own, starts = slice(first, first + weights[0].shape[0]), _starts(weights)
        self.pool, self._courier, self._index = pool, courier, courier.add(pool, own)
        self._planes = [(plane, at) for plane, at in zip(_planes(weights), starts, strict=False) if plane.numel()]
        self._table = pool.offsets[own], pool.on_device.nbytes
        self.argument = pool.fields(*self._table, pool.reads[own])
        self.matrices = tuple(
            (pool.on_device[0, starts[2 * i] :], pool.on_device[0, starts[2 * i + 1] :], 0, matrix[-1])
            for i, (_, matrix) in enumerate(map(formats.describe, weights))
        )

        landing = courier.landing(self._index)
        for plane, at in self._planes:
            landing[:, at : at + plane.shape[1]] = plane
        for expert, record in enumerate(landing, first):
            pool.record(expert).copy_(record)

    def gather(self) -> None:
        self._gather(None, absent=False)
        with self._courier.delivered(self._index) as landed:
            self._gather(landed, absent=True)

    def _gather(self, landed: Tensor | None, absent: bool) -> None:
        pool = self.pool
        kernel = pool.gpu.kernel(Path(__file__).with_name("gather_experts.cu"), THREADS=THREADS, DEPTH=DEPTH)
        records = pool.fields(pool.on_device, landed, pool.record_bytes, *self._table)
        for plane, at in self._planes:
            words = plane.view(torch.int64)
            grid = ceil_div(words.shape[1], THREADS * DEPTH), len(words)
            kernel.launch(grid, THREADS, records, (words, words.shape[1], words.stride(0), at), absent, pdl=False)


def _planes(weights: Sequence[Weight]) -> list[Tensor]:
    """The codes and the headers of each, as views: uint8 [experts, bytes]. Plain weights have no bytes of headers."""
    planes: list[Tensor] = []
    for codes, headers, _ in map(formats.flatten, weights):
        flat = codes.view(len(codes), -1).view(torch.uint8)
        planes += flat, headers.view(len(codes), -1) if headers is not None and headers.numel() else flat[:, :0]
    return planes


def _starts(weights: Sequence[Weight]) -> list[int]:
    """Of each plane within a record, and then its end."""
    starts = [0]
    for plane in _planes(weights):
        starts.append(starts[-1] + ceil_div(plane.shape[1], LINE) * LINE)
    return starts
