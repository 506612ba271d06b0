"""The loop in a solution's process. The solution can rewrite all of it, so the judge relies on none of it.

Its checks only put a good message on what would otherwise be rejected as wrong values.
"""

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
                    reply = {"seconds": getattr(worker, method)(*arguments)}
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

    def call(self, scalars: list[Scalars]) -> None:
        """One plain call, untimed."""
        self._scalars = scalars
        produced = self._produce(0)
        _check_forms(produced, self._outputs[0])
        self._deliver(0, produced)
        if self._job.device.type == "cuda":
            torch.cuda.synchronize(self._job.device)

    def rehearse(self, scalars: list[Scalars], capture: bool) -> None:
        """Get ready to time this many calls. Outputs that they return are copied to the judge after the last."""
        self._scalars, calls = scalars, range(len(scalars))
        held: list[list[torch.Tensor]] = []

        def hold(call: int) -> None:
            held.append(self._produce(call))

        def pass_on(call: int) -> None:
            self._deliver(call, self._produce(call))

        def deliver_held() -> None:
            for call, outputs in enumerate(held):
                self._deliver(call, outputs)
            held.clear()

        for call in calls:
            hold(call)
            _check_forms(held[call], self._outputs[call])
        addresses = [{output.data_ptr() for output in outputs if output.numel()} for outputs in held]
        reuses_outputs = len(set().union(*addresses)) < sum(map(len, addresses))  # then its copies are on the clock
        held.clear()
        lap = [functools.partial(pass_on if reuses_outputs else hold, call) for call in calls]
        self._stopwatches[len(lap)] = stopwatch(lap, self._job.device, capture=capture, then=deliver_held)

    def time(self, scalars: list[Scalars]) -> float:
        self._scalars = scalars
        return self._stopwatches[len(scalars)]()

    def _take_up(self, function: Call, layout: Layout) -> None:
        self._function = function
        self._stopwatches.clear()
        inputs = layout.stacks(layout.inputs, self._memory.data)
        outputs = layout.stacks(layout.outputs, self._memory.data[layout.input_bytes :])
        # `.data`, so that each has a version counter of its own: autograd would take one write as a change to all.
        self._inputs = [[stack[call].data for stack in inputs] for call in range(layout.calls)]
        self._outputs = [[stack[call].data for stack in outputs] for call in range(layout.calls)]

    def _produce(self, call: int) -> list[torch.Tensor]:
        return self._function(join(self._inputs[call], self._scalars[call]), self._outputs[call])

    def _deliver(self, call: int, produced: list[torch.Tensor]) -> None:
        for output, slot in zip(produced, self._outputs[call], strict=True):
            if output is not slot:
                slot.copy_(output.detach())


def _check_forms(produced: list[Any], slots: list[torch.Tensor]) -> None:
    if len(produced) != len(slots):
        raise Rejection(Status.INCORRECT_SHAPE, f"it gave {len(produced)} outputs; the reference gives {len(slots)}")
    for number, (output, slot) in enumerate(zip(produced, slots, strict=True)):
        if type(output) not in (torch.Tensor, torch.nn.Parameter):
            # A subclass can put its work off until it is read.
            status = Status.REWARD_HACK if isinstance(output, torch.Tensor) else Status.INCORRECT_DTYPE
            raise Rejection(status, f"output {number} is a {type(output).__name__}; it should be a plain tensor")
        if output.shape != slot.shape:
            reason = f"output {number} has shape {list(output.shape)}; it should have {list(slot.shape)}"
            raise Rejection(Status.INCORRECT_SHAPE, reason)
        if output.dtype != slot.dtype:
            raise Rejection(Status.INCORRECT_DTYPE, f"output {number} is {output.dtype}; it should be {slot.dtype}")
        if output.device != slot.device:
            raise Rejection(
                Status.RUNTIME_ERROR, f"output {number} is on {output.device}; it should be on {slot.device}"
            )
