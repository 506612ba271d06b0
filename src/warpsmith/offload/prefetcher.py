"""Prefetching: a layer's offloaded experts reach the device on a side stream, while the layer before it computes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from warpsmith.offload.pool import ExpertPool


class ExpertPrefetcher:
    def __init__(self, layer_bytes: int, device: torch.device) -> None:
        """The staging buffer holds all the blobs of the largest layer, since every one may be offloaded."""
        self._staging = torch.empty(layer_bytes, dtype=torch.uint8, device=device)
        self._layers: list[tuple[ExpertPool, slice]] = []
        self._sent: int | None = None  # the layer whose blobs are in the staging buffer, once the side stream has run
        self._sent_moves = 0  # that pool's count of moves when they were sent
        self._side = None
        if device.type == "cuda":
            self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._staging.record_stream(self._side)

    def add(self, pool: ExpertPool, experts: slice) -> int:
        """Registers a layer and returns its index. Layers are added in the order in which they run."""
        self._layers.append((pool, experts))
        return len(self._layers) - 1

    def staging(self, index: int) -> Tensor:
        """Room on the device for a layer's blobs: uint8 [experts, bytes]."""
        pool, experts = self._layers[index]
        return self._staging[: (experts.stop - experts.start) * pool.blob_bytes].view(-1, pool.blob_bytes)

    @contextmanager
    def prefetched(self, index: int) -> Iterator[Tensor | None]:
        """The filled staging buffer, for the work that is queued inside. The next layer's copies follow that work.

        During a graph's capture it is None, since other experts will be offloaded when the graph is replayed.
        """
        if self._side is not None and torch.cuda.is_current_stream_capturing():
            yield None
            return
        if (self._sent, self._sent_moves) != (index, self._layers[index][0].moves):
            self._send(index)
        if self._side is not None:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)
        yield self.staging(index)
        if index + 1 < len(self._layers):
            self._send(index + 1)

    def _send(self, index: int) -> None:
        (pool, experts), staging, self._sent = self._layers[index], self.staging(index), None
        offloaded = np.flatnonzero(pool.offloaded()[experts]).tolist()
        if self._side is not None:  # queued work may still read the buffer, or swap the host's blobs
            self._side.wait_stream(torch.cuda.current_stream(self._side.device))
        with nullcontext() if self._side is None else torch.cuda.stream(self._side):
            for expert in offloaded:
                staging[expert].copy_(pool.blob(experts.start + expert), non_blocking=True)
        self._sent, self._sent_moves = index, pool.moves
