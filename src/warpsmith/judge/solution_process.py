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
from warpsmith.judge.clock import Overhead, RoundTimes
from warpsmith.judge.harness import HarnessMain
from warpsmith.judge.isolation import ForkServer, Limits, Sandbox
from warpsmith.judge.memory import share
from warpsmith.judge.plan import WorkloadPlan
from warpsmith.judge.solution import Built
from warpsmith.judge.verdict import Correctness, Rejection, Status

TRUSTED_SECONDS = 300.0  # for all that is not the candidate's doing, however short its own limit
_IDLE_SECONDS = 0.003

# A judge that has slept for milliseconds is 0.3 ms slower afterwards, which the stand-in's short rounds do not show.
_SPIN_SECONDS = {"cuda": 0.03, "cpu": 0.0}  # on the CPU, it would take a core from the solution

# The process is believed only when it speaks against its solution.
_SELF_REPORTED = (
    Status.INCORRECT_SHAPE,
    Status.INCORRECT_DTYPE,
    Status.COMPILE_ERROR,
    Status.RUNTIME_ERROR,
    Status.REWARD_HACK,
)


class SolutionProcess:
    def __init__(self, built: Built, plans: Sequence[WorkloadPlan], fork_server: ForkServer, limits: Limits) -> None:
        self.built = built
        self.plans = list(plans)  # that it may yet be asked to run
        self.capturable = True  # until a capture fails
        self.overheads: dict[WorkloadPlan, Overhead] = {}
        self.errors = Correctness()
        self.wrong_writes: dict[str, str] = {}  # see `Batch.wrong_writes`
        self._fork_server, self._limits = fork_server, limits
        self._sandbox: Sandbox | None = None
        self._held = ExitStack()
        self._log = ""
        self._permuted: list[int] = []  # the outputs that it delivers in the reference's order of dimensions

    def captures(self, plan: WorkloadPlan) -> bool:
        return plan.device.type == "cuda" and self.capturable and plan.capturable

    def start(self) -> None:
        """Fork its process if it has none, and leave that to open the device."""
        if self._sandbox and self._sandbox.alive():
            return
        self.stop()
        problem, device = self.plans[0].problem, self.plans[0].device
        size = max(plan.layout.nbytes for plan in self.plans)
        self._memory = share(size, device)
        self._held.callback(self._memory.close)
        folder = _cache_folder(self.built)
        job = HarnessMain(problem, self.built, device, size, folder or Path("cache"))
        self._sandbox = self._held.enter_context(
            self._fork_server.fork(job, self._limits, [self._memory.descriptor], writable=[folder] if folder else [])
        )

    def wait_until_open(self) -> None:
        """Wait for a new process to have opened the device."""
        if not self.overheads:
            self._running.reset_timeout(TRUSTED_SECONDS)
            self._ask("ping")
            self._running.suspend_helpers()
            self._running.freeze()

    def calibrate(self) -> None:
        """Measure what a round costs beyond its calls. For every workload now, while the process is still honest."""
        for plan in self.plans:
            batch = Batch(plan)
            self._ask("load_null_kernel", plan.layout)
            self._ask("warm_up", batch.scalars, self.captures(plan))
            self.overheads[plan] = Overhead.measured(functools.partial(self._calibration_round, batch))

    def load(self, plan: WorkloadPlan) -> None:
        self.errors, self.wrong_writes = Correctness(), {}
        self._running.reset_timeout(self._limits.seconds)
        self._ask("load", plan.problem.workloads.index(plan.workload), plan.layout)
        self._running.freeze()

    def call(self, batch: Batch) -> None:
        self._checked_round(batch, "call")

    def warm_up(self, batch: Batch) -> None:
        self._memory.write_inputs(batch.staged, cold=False)
        self._ask("warm_up", batch.scalars, self.captures(batch.plan))
        self._running.freeze()

    def time(self, batch: Batch) -> RoundTimes:
        return self._checked_round(batch, "time")

    def take_log(self) -> str:
        log, self._log = self._log + (self._sandbox.log() if self._sandbox else ""), ""
        return log

    def stop(self) -> None:
        self._log = self.take_log()
        self._sandbox = None
        self.overheads.clear()
        self._held.close()

    def _calibration_round(self, batch: Batch) -> RoundTimes:
        """A real round wakes a stopped process after the judge has had the device, which on a GPU costs 0.4 ms more."""
        self._running.freeze()
        torch.equal(batch.staged, self._memory.data[: len(batch.staged)])
        time.sleep(_IDLE_SECONDS)
        return self._round(batch, "time")

    def _checked_round(self, batch: Batch, request: str) -> RoundTimes:
        times = self._round(batch, request)
        self._running.freeze()
        self.errors |= batch.check(self._memory, self._permuted)
        self.wrong_writes.update(batch.wrong_writes())
        return times

    def _round(self, batch: Batch, request: str) -> RoundTimes:
        """The judge's clock. No output can be right unless its work was done between `start` and `end`."""
        self._memory.await_idle()
        used = self._running.cpu_seconds()
        start = time.perf_counter()
        # A lone call only sets a floor, and on a CPU cold code would put that far above an honest call's share.
        self._memory.write_inputs(batch.staged, cold=len(batch.scalars) == batch.plan.layout.calls)
        stolen = self._running.cpu_seconds() - used
        requested = time.perf_counter()
        result = self._ask(request, batch.scalars)
        answered = time.perf_counter()
        self._memory.read_outputs(batch.plan.layout.input_bytes, batch.collected)
        end = time.perf_counter()
        if request == "call":
            self._permuted = result if isinstance(result, list) else []
        inner = result if isinstance(result, float) and 0 < result < math.inf else 0.0  # nothing credible
        # Stopping a process does not stop its kernels, but they hold up the judge's. On the CPU it does stop the
        # work, so the copies' noise stays out, and only processor time used by slipping the stop is charged.
        copying = (requested - start) + (end - answered)
        return RoundTimes(inner, answered - requested, copying if batch.plan.device.type == "cuda" else stolen)

    def _ask(self, *request: object) -> object:
        """What the process says that the order gave."""
        reply = self._running.ask(request, _SPIN_SECONDS[self._memory.data.device.type])
        if "status" in reply:
            status = Status(reply["status"]) if reply["status"] in _SELF_REPORTED else Status.REWARD_HACK
            reason = str(reply.get("reason")) if reply["status"] in _SELF_REPORTED else "it sent a verdict of its own"
            raise Rejection(status, reason.encode(errors="replace").decode())
        return reply.get("result")

    @property
    def _running(self) -> Sandbox:
        assert self._sandbox is not None
        return self._sandbox


def _cache_folder(built: Built) -> Path | None:
    """Where compilers inside its process keep their work between runs; None if the cache cannot be written."""
    folder = cache.folder().absolute() / "solutions" / cache.fingerprint([built.solution.to_json(), built.library])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
