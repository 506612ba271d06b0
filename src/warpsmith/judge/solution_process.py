"""The judge's handle on a solution's process, which is suspended except while it serves a request."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.jit import cache
from warpsmith.judge.draw import Draw
from warpsmith.judge.harness import HarnessMain
from warpsmith.judge.isolation import ForkServer, Limits, Sandbox, linux
from warpsmith.judge.isolation.sandbox import Reply
from warpsmith.judge.layout import Slot, split
from warpsmith.judge.memory import SharedMemory
from warpsmith.judge.plan import WorkloadPlan
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import Built
from warpsmith.judge.verdict import Correctness, Rejection, Status

TRUSTED_SECONDS = 300.0  # the time limit for steps that run none of the candidate's code

# The judge spins while it waits for a GPU, since after a sleep it would be 0.3 ms slower.
_SPIN_SECONDS = {"cuda": 0.03, "cpu": 0.0}  # on the CPU, it would take a core from the solution

_STOPPING_SECONDS = 200e-6  # what an honest process's threads take to stop

# The statuses that the process may report. All are failures, so a solution gains nothing by forging one.
_SELF_REPORTED = (
    Status.INCORRECT_SHAPE,
    Status.INCORRECT_DTYPE,
    Status.INCORRECT_NUMERICAL,
    Status.COMPILE_ERROR,
    Status.RUNTIME_ERROR,
    Status.REWARD_HACK,
)


class Recording(NamedTuple):
    """GPU memory that holds the launches of one call. The judge passes it on, and never reads it."""

    size: int
    descriptor: int


class SolutionProcess:
    def __init__(
        self, built: Built | None, problem: Problem, device: torch.device, fork_server: ForkServer, limits: Limits
    ) -> None:
        """Without `built`, the process calls a null kernel, or a recording that it is given."""
        self.built, self.errors = built, Correctness()
        self.records = device.type == "cuda" and built is not None and not built.trusted  # until that fails
        self.problem, self._device, self._fork_server, self._limits = problem, device, fork_server, limits
        self.copy_seconds = 0.0  # the part of the last call's time that the judge spent copying
        self._sandbox: Sandbox | None = None
        self._log = ""

    def start(self) -> None:
        """Fork the process unless it is alive. It opens the device in the background."""
        if self._sandbox and self._sandbox.alive():
            return
        self.stop()
        folder = cache_folder(self.built) if self.built else None
        job = HarnessMain(self.problem, self.built, self._device, folder or Path("cache"))
        self._sandbox = self._fork_server.fork(job, self._limits, writable=[folder] if folder else [])
        self._opened = False

    def load(self, plan: WorkloadPlan, memory: SharedMemory) -> None:
        """Make the process ready for a workload's calls, which restarts its time limit."""
        self._open()
        self._plan, self._memory = plan, memory
        self._constants: object = None
        self._running.reset_timeout(self._limits.seconds)
        self._ask("load", plan.layout, plan.scalars, len(memory.data), descriptors=[memory.descriptor])

    def call(self, draw: Draw) -> float:
        """Make one call and check it. Returns its time by the judge's clock.

        The process is suspended before and after, so an output can be right only if it was computed in that time.
        """
        self._prepare(draw)
        self._memory.await_idle()
        request = ("call", None if draw.plan.capturable else draw.scalars)
        seconds, results = (self._gpu_turn if self._device.type == "cuda" else self._cpu_turn)(draw, request)
        self._check(draw, results)
        return seconds

    def call_with_canaries(self, draw: Draw) -> None:
        """Repeat the last call, with canaries round the buffers that the solution allocates."""
        self._memory.write(draw.staged)
        self._ask("call_with_canaries")

    def synchronize(self) -> None:
        """Raises `Rejection` if the process has died or its GPU has faulted."""
        self._ask("synchronize")

    def record(self, draw: Draw) -> Recording:
        self._prepare(draw)
        self._memory.write(draw.staged)
        reply = self._ask("record", receive=1)
        if not reply.descriptors:
            raise Rejection(Status.RUNTIME_ERROR, "it sent no recording")
        return Recording(reply.fields.get("result", 0), reply.descriptors[0])

    def capture(self, draw: Draw, recording: Recording | None = None) -> None:
        """Prepare for `replay`, with the solution's own launches or with those of a recording."""
        if recording:
            self._ask("load_recording", recording.size, descriptors=[recording.descriptor])
        self._prepare(draw)
        self._memory.write(draw.staged)
        self._captured_places = self._ask("capture").fields.get("result")

    def replay(self, draw: Draw) -> float:
        """Replay the captured call and check it. Returns the GPU's time, which only a trusted process may report."""
        assert self.built is None or self.built.trusted
        self._memory.write(draw.staged)
        seconds = float(self._ask("time").fields["result"])
        self._check(draw, self._results(self._captured_places), always=True)
        return seconds

    def keep_log(self) -> None:
        """Put what has been printed so far out of the reach of `drop_log`."""
        self._log = self.take_log()

    def drop_log(self) -> None:
        self._running.log()

    def take_log(self) -> str:
        log, self._log = self._log + (self._sandbox.log() if self._sandbox else ""), ""
        return log

    def stop(self) -> None:
        self.keep_log()
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            sandbox.close()

    def _gpu_turn(self, draw: Draw, request: object) -> tuple[float, list[torch.Tensor]]:
        """A suspended process's kernels keep running and delay the judge's copies, so the copies are charged too."""
        start = time.perf_counter()
        self._memory.write(draw.staged)
        reply = self._request(request)
        results = self._results(reply.fields.get("result"))
        seconds = time.perf_counter() - start
        self.copy_seconds = seconds - (reply.end - reply.start)
        self._running.freeze()
        return seconds, results

    def _cpu_turn(self, draw: Draw, request: object) -> tuple[float, list[torch.Tensor]]:
        """The time from the request to the reply, without the wait for a core, which a busy machine adds.

        A process could turn that rule to its use: work on after its reply, have a second thread keep the first one
        waiting, or arrange to be woken. So the time is never less than the processor time that all its threads used,
        up to the whole turn. A child that has exited leaves no such account, so if a process may have come or gone,
        the whole turn counts.
        """
        sandbox = self._running
        idle = sandbox.cpu_seconds()
        self._memory.write(draw.staged)
        before, queued, newest = sandbox.cpu_seconds(), sandbox.queued_seconds(), linux.last_pid()
        reply = self._request(request)
        queued = sandbox.queued_seconds() - queued
        sandbox.await_stop()
        suspended, after = max(reply.end, time.time() - _STOPPING_SECONDS), sandbox.cpu_seconds()
        before_search = linux.last_pid()
        sandbox.freeze()
        frozen, results = time.time(), self._results(reply.fields.get("result"))
        if before_search == newest and all(after[pid] >= used for pid, used in before.items()):
            seconds = min(max(reply.sent - reply.start - queued, _used(before, after)), suspended - reply.start)
        else:  # a process that was born during the search may have escaped it
            seconds = (frozen if linux.last_pid() == before_search else time.time()) - reply.start
        return seconds + _used(idle, before) + _used(after, sandbox.cpu_seconds()), results

    def _open(self) -> None:
        """Start the process, and do all that must be done before it runs a solution's code."""
        self.start()
        if self._opened:
            return
        self._running.reset_timeout(TRUSTED_SECONDS)
        self._own_memory = self._request(("open",), receive=1).descriptors
        self._running.suspend_helpers()
        self._opened = True
        try:
            if self.records:
                self._ask("watch_cubins")
        except Rejection:
            self.records = False
            self.stop()
            self._open()

    def _prepare(self, draw: Draw) -> None:
        """Show the solution a new draw's constant inputs, and none of the others."""
        plan, constant = draw.plan, draw.plan.problem.constant_inputs
        if self.built and constant and self._constants is not draw.constants:
            hidden = [x if place in constant else _blank(x) for place, x in enumerate(draw.arguments)]
            tensors, scalars = split(hidden)
            self._memory.write(plan.layout.stage(tensors, plan.device))
            self._ask("prepare", scalars)
            self._constants = draw.constants

    def _results(self, places: Any) -> list[torch.Tensor]:
        """Private copies of the outputs, from where the process says they are, and of the inputs written in place."""
        layout, outputs = self._plan.layout, []
        for number, slot in enumerate(layout.output_slots):
            try:
                address, permuted = places[number]
                data = self._read_process(address, slot) if address else self._memory.read(slot.padded)
            except (TypeError, ValueError, LookupError, OverflowError, OSError):
                raise Rejection(Status.REWARD_HACK, f"it sent a false address for output {number}") from None
            outputs.append(slot.meta.view(data, bool(permuted)))
        written = (layout.input_slots[number] for number in self._plan.updates)
        return outputs + [slot.meta.view(self._memory.read(slot.padded)) for slot in written]

    def _read_process(self, address: int, slot: Slot) -> torch.Tensor:
        data, done = torch.empty(slot.meta.nbytes, dtype=torch.uint8), 0
        while done < len(data):
            if not (count := os.preadv(self._own_memory[0], [data.numpy()[done:].data], address + done)):
                raise OSError("the process has gone")
            done += count
        return data

    def _check(self, draw: Draw, results: Sequence[torch.Tensor], always: bool = False) -> None:
        if self.built or always:  # the null kernel computes nothing
            errors = draw.check(results, self._memory.data)
            self.errors |= Correctness() if draw.stress else errors

    def _ask(self, *request: object, descriptors: Sequence[int] = (), receive: int = 0) -> Reply:
        """An untimed request, after which any process that it started is suspended too."""
        reply = self._request(request, descriptors, receive)
        if self._device.type == "cpu":
            self._running.await_stop()
        self._running.freeze()
        return reply

    def _request(self, request: object, descriptors: Sequence[int] = (), receive: int = 0) -> Reply:
        reply = self._running.ask(request, descriptors, spin_seconds=_SPIN_SECONDS[self._device.type], receive=receive)
        if "status" not in reply.fields:
            return reply
        if reply.fields["status"] not in _SELF_REPORTED:
            raise Rejection(Status.REWARD_HACK, "it sent a verdict of its own")
        reason = str(reply.fields.get("reason")).encode(errors="replace").decode()
        raise Rejection(Status(reply.fields["status"]), reason)

    @property
    def _running(self) -> Sandbox:
        assert self._sandbox is not None
        return self._sandbox


def cache_folder(built: Built) -> Path | None:
    """The folder in which the solution's JIT compilers cache their work, or None if it cannot be written."""
    folder = cache.folder().absolute() / "solutions" / cache.fingerprint([built.solution.to_json(), built.library])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def _used(earlier: Mapping[int, float], later: Mapping[int, float]) -> float:
    return sum(max(0.0, seconds - earlier.get(pid, 0.0)) for pid, seconds in later.items())


def _blank(value: Any) -> Any:
    return torch.zeros_like(value) if isinstance(value, torch.Tensor) else None
