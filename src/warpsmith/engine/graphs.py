"""CUDA graphs that never run at the same time, and so share their scratch memory."""

import gc
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from warpsmith.ops.host_call import HostCall, recording

Result = TypeVar("Result")


class Graphs:
    """The first run of some work is eager, which compiles and loads its kernels. The second captures it, so that work
    which comes only once pays for no capture. Both give the same bits. The CPU always runs eagerly."""

    def __init__(self, device: torch.device) -> None:
        self.seen: set[Hashable] = set()
        self._captured: dict[Hashable, tuple[list[HostCall], Any]] = {}
        self._graphs: list[torch.cuda.CUDAGraph] = []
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
        steps, result = self._captured[key]
        for step in steps:
            step()
        return result

    def _capture(self, work: Callable[[], Result]) -> tuple[list[HostCall], Result]:
        """The steps of a replay: one graph, unless the work makes calls `on_host`, each of which ends a graph."""
        steps: list[HostCall] = []
        graphs: list[torch.cuda.CUDAGraph] = []
        collects, capturing = gc.isenabled(), ExitStack()

        def begin() -> None:
            first = next(iter(self._graphs + graphs), None)
            graphs.append(graph := torch.cuda.CUDAGraph())
            options = {"pool": first and first.pool(), "stream": self._stream, "capture_error_mode": "thread_local"}
            capturing.enter_context(torch.cuda.graph(graph, **options))  # type: ignore[arg-type]
            steps.append(graph.replay)

        def interrupt(call: HostCall) -> None:
            capturing.close()
            steps.append(call)
            begin()

        try:
            gc.disable()  # to collect another engine's graph in the middle of a capture would spoil it
            with torch.cuda.device(self._device), capturing, recording(interrupt):
                begin()
                result = work()
            self._graphs += graphs
            return steps, result
        finally:
            if collects:
                gc.enable()
