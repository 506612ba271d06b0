"""The harness that calls a solution inside its process. The solution can rewrite it, so the judge never trusts it."""

import functools
import json
import os
import pickle
import socket
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from warpsmith.judge.layout import BufferLayout, Scalars, join
from warpsmith.judge.memory import share
from warpsmith.judge.outputs import OutputWriter
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import BuildError, Built, Call, bind
from warpsmith.judge.solution.libraries import without_torch_ops
from warpsmith.judge.verdict import Rejection, Status
from warpsmith.measure.timer import stopwatch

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


@dataclass(frozen=True)
class HarnessMain:
    """The entry point of a solution's process. It is pickled and sent to the sandbox."""

    problem: Problem
    built: Built
    device: torch.device
    shared_bytes: int
    cache: Path  # private to this solution, so that it cannot poison another's

    def __call__(self, channel: int, memory: int) -> None:
        """Serve the judge's requests. Each is the name of a method of `Harness`, followed by its arguments."""
        os.environ.update({variable: str(self.cache.absolute() / variable.lower()) for variable in _CACHES})
        harness = Harness(self, memory)
        with socket.socket(fileno=channel) as judge:
            while request := judge.recv(_REQUEST_BYTES):
                method, *arguments = pickle.loads(request)
                reply: dict[str, object]
                try:
                    reply = {"result": getattr(harness, method)(*arguments)}
                except Rejection as rejection:
                    reply = {"status": rejection.status, "reason": rejection.reason}
                except BuildError as error:
                    reply = {"status": Status.COMPILE_ERROR, "reason": str(error)[:_REASON_CHARACTERS]}
                except Exception as error:
                    traceback.print_exc()
                    reason = f"{type(error).__name__}: {error}"[:_REASON_CHARACTERS]
                    reply = {"status": Status.RUNTIME_ERROR, "reason": reason}
                judge.send(json.dumps(reply).encode())


class Harness:
    def __init__(self, job: HarnessMain, descriptor: int) -> None:
        self._job = job
        self._memory = share(job.shared_bytes, job.device, descriptor)
        self._timers: dict[int, Callable[[], float]] = {}  # by the number of calls
        self._scalars: list[Scalars] = []

    def ping(self) -> None:
        """Do nothing. The reply tells the judge that the device is open."""

    def load_null_kernel(self, layout: BufferLayout) -> None:
        """Load a function that only zeroes its outputs, in the solution's calling style, for calibration."""
        passing = self._job.built.solution.spec.destination_passing_style

        def fill(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            filled = list(outputs) if passing else [torch.empty_like(output) for output in outputs]
            for output in filled:
                output.view(-1).view(torch.uint8).zero_()
            return filled

        self._install(fill, layout)

    def load(self, workload: int, layout: BufferLayout) -> None:
        """Load the solution. Nothing in this process can be trusted afterwards."""
        job = self._job
        function = bind(job.built, job.problem, job.problem.workloads[workload], job.device)
        self._install(
            without_torch_ops(function) if job.built.solution.is_python and not job.built.libraries else function,
            layout,
        )

    def call(self, scalars: list[Scalars]) -> list[int]:
        """Make one untimed call. Returns the outputs that are stored in the reference's dimension order."""
        self._scalars = scalars
        produced = self._invoke(0)
        self._writer.adapt_to(produced)
        self._writer.deliver(0, self._writer.hold(0, produced))
        if self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)
        return self._writer.permuted

    def warm_up(self, scalars: list[Scalars], capture: bool) -> None:
        """Prepare to time this many calls. Returned outputs are copied to shared memory after the last call."""
        self._scalars, calls, writer = scalars, range(len(scalars)), self._writer
        held: list[list[torch.Tensor]] = []

        def hold(call: int, reused: bool) -> None:
            held.append(writer.hold(call, self._invoke(call), reused))

        def deliver_held() -> None:
            for call, outputs in enumerate(held):
                writer.deliver(call, outputs)
            held.clear()

        for call in calls:
            hold(call, reused=False)
        addresses = [{output.data_ptr() for output in outputs if output.numel()} for outputs in held]
        reused = len(set().union(*addresses)) < sum(map(len, addresses))
        held.clear()
        timed_calls = [functools.partial(hold, call, reused) for call in calls]
        self._timers[len(timed_calls)] = stopwatch(timed_calls, self._job.device, capture=capture, then=deliver_held)

    def time(self, scalars: list[Scalars]) -> float:
        self._scalars = scalars
        return self._timers[len(scalars)]()

    def _install(self, function: Call, layout: BufferLayout) -> None:
        self._function, self._writer = function, OutputWriter(layout, self._memory.data)
        self._timers.clear()

    def _invoke(self, call: int) -> list[torch.Tensor]:
        return self._function(join(self._writer.inputs[call], self._scalars[call]), self._writer.outputs[call])
