"""Where the experts of an offloaded layer are: the host's side of `table.cuh`."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.jit.sizes import ceil_div
from warpsmith.offload.pool import ExpertPool
from warpsmith.offload.prefetcher import ExpertPrefetcher

PLANE_ALIGNMENT = 128  # bytes; each plane of a blob starts on a cache line
THREADS, LOADS_IN_FLIGHT = 256, 8
NO_TABLE = jit.Fields.of(None, 0, None)


def blob_bytes(weights: Sequence[Weight]) -> int:
    """The size of one expert of these weights, which may be on the meta device."""
    return _starts(weights)[-1]


class ExpertTable:
    """The GEMV and skinny GEMM kernels read the blobs in place. For all others, `gather` fills the layer's weights.

    Every offloaded layer shares the memory of those weights, so they are valid only until the next `gather`.
    """

    def __init__(self, weights: Sequence[Weight], pool: ExpertPool, first: int, prefetcher: ExpertPrefetcher) -> None:
        """Moves the experts of `weights`, which are gate, up and down, into the pool, from its expert `first` on."""
        experts, starts = slice(first, first + weights[0].shape[0]), _starts(weights)
        self.pool, self._prefetcher, self._index = pool, prefetcher, prefetcher.add(pool, experts)
        self._planes = [(plane, at) for plane, at in zip(_planes(weights), starts, strict=False) if plane.numel()]
        self._offsets = pool.offsets[experts], pool.on_device.nbytes
        self.argument = pool.fields(*self._offsets, pool.reads[experts])
        self.matrices = tuple(
            (pool.on_device[0, starts[2 * i] :], pool.on_device[0, starts[2 * i + 1] :], 0, matrix[-1])
            for i, (_, matrix) in enumerate(map(formats.describe, weights))
        )

        staging = prefetcher.staging(self._index)
        for plane, at in self._planes:
            staging[:, at : at + plane.shape[1]] = plane
        for expert, blob in enumerate(staging, first):
            pool.blob(expert).copy_(blob)

    def gather(self) -> None:
        self._gather(None, offloaded=False)
        with self._prefetcher.prefetched(self._index) as staged:
            self._gather(staged, offloaded=True)

    def _gather(self, staged: Tensor | None, offloaded: bool) -> None:
        pool = self.pool
        kernel = pool.gpu.kernel(
            Path(__file__).with_name("gather_experts.cu"), THREADS=THREADS, LOADS_IN_FLIGHT=LOADS_IN_FLIGHT
        )
        blobs = pool.fields(pool.on_device, staged, pool.blob_bytes, *self._offsets)
        for plane, at in self._planes:
            words = plane.view(torch.int64)
            grid = ceil_div(words.shape[1], THREADS * LOADS_IN_FLIGHT), len(words)
            kernel.launch(grid, THREADS, blobs, (words, words.shape[1], words.stride(0), at), offloaded, pdl=False)


def _planes(weights: Sequence[Weight]) -> list[Tensor]:
    """The codes and the headers of each, as views: uint8 [experts, bytes]. Plain weights have no bytes of headers."""
    planes: list[Tensor] = []
    for codes, headers, _ in map(formats.flatten, weights):
        flat = codes.view(len(codes), -1).view(torch.uint8)
        planes += flat, headers.view(len(codes), -1) if headers is not None and headers.numel() else flat[:, :0]
    return planes


def _starts(weights: Sequence[Weight]) -> list[int]:
    """The offset of each plane within a blob, and then the blob's size."""
    starts = [0]
    for plane in _planes(weights):
        starts.append(starts[-1] + ceil_div(plane.shape[1], PLANE_ALIGNMENT) * PLANE_ALIGNMENT)
    return starts
