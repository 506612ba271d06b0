"""A solution in its process, as the judge sees it: stopped, except while it answers an order."""

import functools
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from warpsmith.jit import cache
from warpsmith.judge.batch import Batch
from warpsmith.judge.clock import Overhead, Reading
from warpsmith.judge.isolation import Cell, Limits, WarmProcess
from warpsmith.judge.memory import share
from warpsmith.judge.plan import Plan
from warpsmith.judge.solution import Built
from warpsmith.judge.verdict import Correctness, Rejection, Status
from warpsmith.judge.worker import Job

PATIENT_SECONDS = 300.0  # for all that is not the candidate's doing, however short its own limit
_RESTING_SECONDS = 0.003

# A judge that has slept for milliseconds is 0.3 ms slower afterwards, which the stand-in's short rounds do not show.
_AWAKE_SECONDS = {"cuda": 0.03, "cpu": 0.0}  # on the CPU, it would take a core from the solution

# The process is believed only when it speaks against its solution.
_CONFESSIONS = (
    Status.INCORRECT_SHAPE,
    Status.INCORRECT_DTYPE,
    Status.COMPILE_ERROR,
    Status.RUNTIME_ERROR,
    Status.REWARD_HACK,
)


class Contestant:
    def __init__(self, built: Built, plans: Sequence[Plan], warm: WarmProcess, limits: Limits) -> None:
        self.built = built
        self.plans = list(plans)  # that it may yet be asked to run
        self.capturable = True  # until a capture fails
        self.overheads: dict[Plan, Overhead] = {}
        self.errors = Correctness()
        self.miswritten: dict[str, str] = {}  # see `Batch.miswritten`
        self._warm, self._limits = warm, limits
        self._cell: Cell | None = None
        self._held = ExitStack()
        self._log = ""
        self._turned: list[int] = []  # the outputs that it delivers in the reference's order of dimensions

    def captures(self, plan: Plan) -> bool:
        return plan.device.type == "cuda" and self.capturable and plan.capturable

    def start(self) -> None:
        """Fork its process if it has none, and leave that to open the device."""
        if self._cell and self._cell.alive():
            return
        self.stop()
        problem, device = self.plans[0].problem, self.plans[0].device
        size = max(plan.layout.nbytes for plan in self.plans)
        self._memory = share(size, device)
        self._held.callback(self._memory.close)
        folder = _cache_folder(self.built)
        job = Job(problem, self.built, device, size, folder or Path("cache"))
        self._cell = self._held.enter_context(
            self._warm.fork(job, self._limits, [self._memory.descriptor], writable=[folder] if folder else [])
        )

    def greet(self) -> None:
        """Wait for a new process to have opened the device."""
        if not self.overheads:
            self._process.allow(PATIENT_SECONDS)
            self._ask("greet")
            self._process.trust_the_rest()
            self._process.freeze()

    def calibrate(self) -> None:
        """Measure what a round costs beyond its calls. For every workload now, while the process is still honest."""
        for plan in self.plans:
            batch = Batch(plan)
            self._ask("stand_in", plan.layout)
            self._ask("rehearse", batch.scalars, self.captures(plan))
            self.overheads[plan] = Overhead.measured(functools.partial(self._stand_in_round, batch))

    def load(self, plan: Plan) -> None:
        self.errors, self.miswritten = Correctness(), {}
        self._process.allow(self._limits.seconds)
        self._ask("load", plan.problem.workloads.index(plan.workload), plan.layout)
        self._process.freeze()

    def call(self, batch: Batch) -> None:
        self._checked_round(batch, "call")

    def rehearse(self, batch: Batch) -> None:
        self._memory.reveal(batch.staged, cold=False)
        self._ask("rehearse", batch.scalars, self.captures(batch.plan))
        self._process.freeze()

    def time(self, batch: Batch) -> Reading:
        return self._checked_round(batch, "time")

    def take_log(self) -> str:
        log, self._log = self._log + (self._cell.log() if self._cell else ""), ""
        return log

    def stop(self) -> None:
        self._log = self.take_log()
        self._cell = None
        self.overheads.clear()
        self._held.close()

    def _stand_in_round(self, batch: Batch) -> Reading:
        """A real round wakes a stopped process after the judge has had the device, which on a GPU costs 0.4 ms more."""
        self._process.freeze()
        torch.equal(batch.staged, self._memory.data[: len(batch.staged)])
        time.sleep(_RESTING_SECONDS)
        return self._round(batch, "time")

    def _checked_round(self, batch: Batch, order: str) -> Reading:
        reading = self._round(batch, order)
        self._process.freeze()
        self.errors |= batch.check(self._memory, self._turned)
        self.miswritten.update(batch.miswritten())
        return reading

    def _round(self, batch: Batch, order: str) -> Reading:
        """The judge's clock. No output can be right unless its work was done between `start` and `end`."""
        self._memory.await_idle()
        used = self._process.cpu_seconds()
        start = time.perf_counter()
        # A lone call only sets a floor, and on a CPU cold code would put that far above an honest call's share.
        self._memory.reveal(batch.staged, cold=len(batch.scalars) == batch.plan.layout.calls)
        stolen = self._process.cpu_seconds() - used
        ordered = time.perf_counter()
        result = self._ask(order, batch.scalars)
        answered = time.perf_counter()
        self._memory.collect(batch.plan.layout.input_bytes, batch.collected)
        end = time.perf_counter()
        if order == "call":
            self._turned = result if isinstance(result, list) else []
        inner = result if isinstance(result, float) and 0 < result < math.inf else 0.0  # nothing credible
        # Stopping a process does not stop its kernels, but they hold up the judge's. On the CPU it does stop the
        # work, so the copies' noise stays out, and only processor time used by slipping the stop is charged.
        copying = (ordered - start) + (end - answered)
        return Reading(inner, answered - ordered, copying if batch.plan.device.type == "cuda" else stolen)

    def _ask(self, *order: object) -> object:
        """What the process says that the order gave."""
        reply = self._process.ask(order, _AWAKE_SECONDS[self._memory.data.device.type])
        if "status" in reply:
            status = Status(reply["status"]) if reply["status"] in _CONFESSIONS else Status.REWARD_HACK
            reason = str(reply.get("reason")) if reply["status"] in _CONFESSIONS else "it sent a verdict of its own"
            raise Rejection(status, reason.encode(errors="replace").decode())
        return reply.get("result")

    @property
    def _process(self) -> Cell:
        assert self._cell is not None
        return self._cell


def _cache_folder(built: Built) -> Path | None:
    """Where compilers inside its process keep their work between runs; None if the cache cannot be written."""
    folder = cache.folder().absolute() / "solutions" / cache.fingerprint([built.solution.to_json(), built.library])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
