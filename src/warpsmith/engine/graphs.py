"""CUDA graphs that never run at the same time, and so share their scratch memory."""

import gc
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class Graphs:
    """The first run of some work is eager, which compiles and loads its kernels. The second captures it, so that work
    which comes only once pays for no capture. Both give the same bits. The CPU always runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.seen: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._device = device
        # Every capture is on this stream, since a pool reuses memory only within one.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None  # type: ignore[no-untyped-call]

    def run(self, key: Hashable, work: Callable[[], Result]) -> Result:
        """`work` must depend only on `key` and on tensors that never move. Its result lasts until the next run."""
        result: Result
        if key not in self.seen or self._stream is None:
            result = work()
            self.seen.add(key)
            return result
        if key not in self._captured:
            self._captured[key] = self._capture(work)
        graph, result = self._captured[key]
        graph.replay()
        return result

    def _capture(self, work: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        pool = next((graph.pool() for graph, _ in self._captured.values()), None)
        graph, collects = torch.cuda.CUDAGraph(), gc.isenabled()
        try:
            gc.disable()  # to collect another engine's graph in the middle of a capture would spoil it
            with (
                torch.cuda.device(self._device),
                torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"),
            ):
                return graph, work()
        finally:
            if collects:
                gc.enable()
