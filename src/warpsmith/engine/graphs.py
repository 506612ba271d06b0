"""CUDA graphs that never run at the same time, and so share their scratch memory."""

import gc
from collections.abc import Callable, Hashable

import torch


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self.captured: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._device = device
        # Every capture is on this stream, since a pool reuses memory only within one.
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]

    def capture(self, key: Hashable, work: Callable[[], None]) -> None:
        """Run `work` once, so that its kernels are compiled and loaded, and then record it."""
        work()
        gc.collect()  # to collect another engine's graph in the middle of a capture would spoil it
        pool = next((graph.pool() for graph in self.captured.values()), None)
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(self._device),
            torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"),
        ):
            work()
        self.captured[key] = graph
