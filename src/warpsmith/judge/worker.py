"""The loop in a solution's process. The solution can rewrite all of it, so the judge relies on none of it."""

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

from warpsmith.judge.delivery import Delivery
from warpsmith.judge.layout import Layout, Scalars, join
from warpsmith.judge.memory import share
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import BuildError, Built, Call, bind
from warpsmith.judge.solution.libraries import watched
from warpsmith.judge.verdict import Rejection, Status
from warpsmith.measure.timer import stopwatch

_ORDER_BYTES = 1 << 18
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
class Job:
    problem: Problem
    built: Built
    device: torch.device
    shared_bytes: int
    cache: Path  # this solution's alone, so that it can poison no other's

    def __call__(self, channel: int, memory: int) -> None:
        """Obey the judge: each order is the name of a method of `Worker`, and its arguments."""
        os.environ.update({variable: str(self.cache.absolute() / variable.lower()) for variable in _CACHES})
        worker = Worker(self, memory)
        with socket.socket(fileno=channel) as judge:
            while order := judge.recv(_ORDER_BYTES):
                method, *arguments = pickle.loads(order)
                reply: dict[str, object]
                try:
                    reply = {"result": getattr(worker, method)(*arguments)}
                except Rejection as rejection:
                    reply = {"status": rejection.status, "reason": rejection.reason}
                except BuildError as error:
                    reply = {"status": Status.COMPILE_ERROR, "reason": str(error)[:_REASON_CHARACTERS]}
                except Exception as error:
                    traceback.print_exc()
                    reason = f"{type(error).__name__}: {error}"[:_REASON_CHARACTERS]
                    reply = {"status": Status.RUNTIME_ERROR, "reason": reason}
                judge.send(json.dumps(reply).encode())


class Worker:
    def __init__(self, job: Job, descriptor: int) -> None:
        self._job = job
        self._memory = share(job.shared_bytes, job.device, descriptor)
        self._stopwatches: dict[int, Callable[[], float]] = {}  # by the number of calls
        self._scalars: list[Scalars] = []

    def greet(self) -> None:
        """The answer says that the device is open."""

    def stand_in(self, layout: Layout) -> None:
        """Take up a function that only fills its outputs, in the solution's calling style."""
        passing = self._job.built.solution.spec.destination_passing_style

        def fill(inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            filled = list(outputs) if passing else [torch.empty_like(output) for output in outputs]
            for output in filled:
                output.view(-1).view(torch.uint8).zero_()
            return filled

        self._take_up(fill, layout)

    def load(self, workload: int, layout: Layout) -> None:
        """From here on, this process is the solution's."""
        job = self._job
        function = bind(job.built, job.problem, job.problem.workloads[workload], job.device)
        self._take_up(
            watched(function) if job.built.solution.is_python and not job.built.libraries else function, layout
        )

    def call(self, scalars: list[Scalars]) -> list[int]:
        """One plain call, untimed. It settles which outputs are delivered in the reference's order of dimensions."""
        self._scalars = scalars
        produced = self._produce(0)
        self._delivery.adapt_to(produced)
        self._delivery.deliver(0, self._delivery.hold(0, produced))
        if self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)
        return self._delivery.turned

    def rehearse(self, scalars: list[Scalars], capture: bool) -> None:
        """Get ready to time this many calls. Outputs that they return are copied to the judge after the last."""
        self._scalars, calls, delivery = scalars, range(len(scalars)), self._delivery
        held: list[list[torch.Tensor]] = []

        def hold(call: int, reused: bool) -> None:
            held.append(delivery.hold(call, self._produce(call), reused))

        def deliver_held() -> None:
            for call, outputs in enumerate(held):
                delivery.deliver(call, outputs)
            held.clear()

        for call in calls:
            hold(call, reused=False)
        addresses = [{output.data_ptr() for output in outputs if output.numel()} for outputs in held]
        reused = len(set().union(*addresses)) < sum(map(len, addresses))
        held.clear()
        lap = [functools.partial(hold, call, reused) for call in calls]
        self._stopwatches[len(lap)] = stopwatch(lap, self._job.device, capture=capture, then=deliver_held)

    def time(self, scalars: list[Scalars]) -> float:
        self._scalars = scalars
        return self._stopwatches[len(scalars)]()

    def _take_up(self, function: Call, layout: Layout) -> None:
        self._function, self._delivery = function, Delivery(layout, self._memory.data)
        self._stopwatches.clear()

    def _produce(self, call: int) -> list[torch.Tensor]:
        return self._function(join(self._delivery.inputs[call], self._scalars[call]), self._delivery.outputs[call])
