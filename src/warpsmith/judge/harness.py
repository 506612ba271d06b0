"""The harness that calls a solution inside its process. The solution can rewrite it, so the judge never trusts it."""

import json
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from warpsmith.judge.canaries import GuardedAllocations
from warpsmith.judge.isolation import linux
from warpsmith.judge.layout import BufferLayout, Scalars, join
from warpsmith.judge.memory import SharedMemory, flush_buffer, share
from warpsmith.judge.outputs import CallBuffers
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import Bound, BuildError, Built, Call, bind
from warpsmith.judge.solution.libraries import without_torch_ops
from warpsmith.judge.verdict import Rejection, Status
from warpsmith.measure.timer import stopwatch

if TYPE_CHECKING:
    pass

_REQUEST_BYTES = 1 << 18
_REASON_CHARACTERS = 4000

# Compilers that run inside the process, and the variable that tells each where to keep its work.
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUTE_DSL_CACHE_DIR",
    "WARPSMITH_CACHE",
)


def use_cache(folder: Path) -> None:
    os.environ.update({variable: str(folder.absolute() / variable.lower()) for variable in _CACHES})


class _WithDescriptor(NamedTuple):
    result: object
    descriptor: int


@dataclass(frozen=True)
class HarnessMain:
    """The entry point of a solution's process. It is pickled and sent to the sandbox."""

    problem: Problem
    built: Built | None  # None in a process that runs no solution's host code
    device: torch.device
    cache: Path  # private to this solution, so that it cannot poison another's

    def __call__(self, channel: int) -> None:
        """Serve the judge's requests. Each is the name of a method of `Harness`, followed by its arguments."""
        use_cache(self.cache)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.zeros(1, device=self.device)  # opens the device while the judge is busy with other things
        harness = Harness(self)
        with socket.socket(fileno=channel) as judge:
            while (received := socket.recv_fds(judge, _REQUEST_BYTES, 1))[0]:
                method, *arguments = pickle.loads(received[0])
                reply, descriptors = _answer(getattr(harness, method), *arguments, *received[1])
                socket.send_fds(judge, [json.dumps(reply).encode()], descriptors)
                for descriptor in descriptors:
                    os.close(descriptor)


def _answer(method: Callable[..., object], *arguments: object) -> tuple[dict[str, object], list[int]]:
    try:
        result = method(*arguments)
    except Rejection as rejection:
        return {"status": rejection.status, "reason": rejection.reason}, []
    except BuildError as error:
        return {"status": Status.COMPILE_ERROR, "reason": str(error)[:_REASON_CHARACTERS]}, []
    except Exception as error:
        traceback.print_exc()
        return {"status": Status.RUNTIME_ERROR, "reason": f"{type(error).__name__}: {error}"[:_REASON_CHARACTERS]}, []
    if isinstance(result, _WithDescriptor):
        return {"result": result.result}, [result.descriptor]
    return {"result": result}, []


# Where an output is: its address in the process, or zero if it is in shared memory; and whether it is stored in the
# reference's dimension order.
Place = tuple[int, bool]


class Harness:
    def __init__(self, job: HarnessMain) -> None:
        self._job, self._gpu = job, job.device.type == "cuda"
        self._memory: SharedMemory | None = None
        self._stopwatch: Callable[[], float] | None = None
        self._dense: list[torch.Tensor] = []  # the last call's outputs, kept for the judge to read

    def open(self) -> _WithDescriptor | None:
        """On the CPU, let the judge read this process's memory, so that outputs need no copy."""
        return None if self._gpu else _WithDescriptor(None, linux.open_own_memory())

    def watch_cubins(self) -> None:
        """Start to keep the kernels that are loaded, which `record` needs."""
        from warpsmith.judge.replay.cubins import LoadedCubins

        self._cubins: LoadedCubins = LoadedCubins()
        torch.ones(1, device=self._job.device).cumsum(0).item()  # if watching breaks a launch, no solution is blamed

    def synchronize(self) -> None:
        if self._gpu:
            torch.cuda.synchronize(self._job.device)

    def load(self, layout: BufferLayout, scalars: Scalars, size: int, descriptor: int) -> None:
        """Map the judge's memory, and load the solution. Nothing in this process can be trusted afterwards."""
        job, self._stopwatch, self._dense = self._job, None, []
        if self._memory:
            self._memory.close()
        self._memory = share(size, job.device, descriptor)
        self._buffers, self._scalars = CallBuffers(layout, self._memory.data), scalars
        self._function: Call = _null_kernel
        if job.built:
            self._bound: Bound = bind(job.built, job.problem, job.problem.workloads[0], job.device)
            checked = job.built.solution.is_python and not job.built.libraries
            self._function = without_torch_ops(self._bound) if checked else self._bound

    def prepare(self, scalars: Scalars) -> None:
        self._bound.prepare(join(self._buffers.inputs, scalars))
        self.synchronize()

    def call(self, scalars: Scalars | None) -> list[Place]:
        """Make one call. `scalars` is None if they are the same in every draw."""
        if scalars is not None:
            self._scalars = scalars
        self._invoke()
        if self._gpu:
            self._buffers.deliver(self._dense)
            for output, given in zip(self._dense, self._buffers.outputs, strict=True):
                if output is given:
                    output.clone()  # the judge's clock covers `deliver`, so every side makes one copy
            self.synchronize()
        return self._places()

    def call_with_canaries(self) -> None:
        """Make one call, only to see whether it overruns a buffer of its own."""
        if "torch._dynamo" in sys.modules and any(map(torch._dynamo.utils.counters.get, ("frames", "stats"))):
            return  # `torch.compile` would give up on the function for good
        allocations = GuardedAllocations()
        try:
            with allocations:
                self._invoke()
        except Exception:  # a guarded tensor allows no `resize_`; other failures show in the other calls
            return
        allocations.check()

    def capture(self) -> list[Place]:
        """Prepare to time the call on the GPU, as a CUDA graph."""
        flush, device = flush_buffer(self._job.device), self._job.device
        self._stopwatch = stopwatch(
            self._invoke, device, before=flush.sum, then=lambda: self._buffers.deliver(self._dense)
        )
        return self._places()

    def time(self) -> float:
        assert self._stopwatch is not None
        return self._stopwatch()

    def record(self) -> _WithDescriptor:
        """Export the launches of one call, in GPU memory that another process can map."""
        from warpsmith.judge.replay.recorder import record

        assert self._memory is not None
        with closing(record(self._invoke, self._memory.data, self._cubins)) as exported:
            return _WithDescriptor(len(exported.data), os.dup(exported.descriptor))

    def load_recording(self, size: int, descriptor: int) -> None:
        """Take another process's launches as the function to call."""
        from warpsmith.judge.replay.player import Player

        assert self._memory is not None
        with closing(share(size, self._job.device, descriptor)) as exported:
            self._function = Player(exported.data, self._memory.data, self._buffers.layout.outputs)

    def _invoke(self) -> list[torch.Tensor]:
        buffers, self._dense = self._buffers, []
        for tensor in buffers.inputs:
            if tensor.requires_grad:
                tensor.grad = None  # which a backward pass would add to
        self._dense = buffers.densify(self._function(join(buffers.inputs, self._scalars), buffers.outputs))
        return self._dense

    def _places(self) -> list[Place]:
        pairs = zip(self._dense, self._buffers.outputs, strict=True)
        return [(0 if self._gpu or x is given else x.data_ptr(), not x.is_contiguous()) for x, given in pairs]


def _null_kernel(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
    return list(outputs)
