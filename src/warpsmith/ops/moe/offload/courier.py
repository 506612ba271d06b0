"""Copies each layer's absent experts to the device on a second stream, while the layer before it computes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from warpsmith.ops.moe.offload.pool import Pool


class Courier:
    def __init__(self, layer_bytes: int, device: torch.device) -> None:
        """With room for the records of the largest layer, since all of one may be absent."""
        self._landing = torch.empty(layer_bytes, dtype=torch.uint8, device=device)
        self._layers: list[tuple[Pool, slice]] = []
        self._sent: int | None = None  # the layer whose records are in the landing, once the side stream has run
        self._sent_moves = 0  # its pool's count at that time
        self._side = None
        if device.type == "cuda":
            self._side = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            self._landing.record_stream(self._side)

    def add(self, pool: Pool, experts: slice) -> int:
        """The index of a layer. They are added in the order in which they run."""
        self._layers.append((pool, experts))
        return len(self._layers) - 1

    def landing(self, index: int) -> Tensor:
        """Room on the device for a layer's records: uint8 [experts, bytes]."""
        pool, experts = self._layers[index]
        return self._landing[: (experts.stop - experts.start) * pool.record_bytes].view(-1, pool.record_bytes)

    @contextmanager
    def delivered(self, index: int) -> Iterator[Tensor | None]:
        """The landing, for work that is queued inside. The next layer's records set out as soon as that has run.

        A graph gets None, since other experts will be absent when it is replayed.
        """
        if self._side is not None and torch.cuda.is_current_stream_capturing():
            yield None
            return
        if (self._sent, self._sent_moves) != (index, self._layers[index][0].moves):
            self._send(index)
        if self._side is not None:
            torch.cuda.current_stream(self._side.device).wait_stream(self._side)
        yield self.landing(index)
        if index + 1 < len(self._layers):
            self._send(index + 1)

    def _send(self, index: int) -> None:
        (pool, experts), landing, self._sent = self._layers[index], self.landing(index), None
        absent = np.flatnonzero(pool.absent()[experts]).tolist()
        if self._side is not None:  # queued work may still read the landing, or swap the host's records
            self._side.wait_stream(torch.cuda.current_stream(self._side.device))
        with nullcontext() if self._side is None else torch.cuda.stream(self._side):
            for expert in absent:
                landing[expert].copy_(pool.record(experts.start + expert), non_blocking=True)
        self._sent, self._sent_moves = index, pool.moves
