"""The judge's handle on a solution's process, which is suspended except while it serves a request."""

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

TRUSTED_SECONDS = 300.0  # the time limit for steps that run none of the candidate's code
_IDLE_SECONDS = 0.003

# The judge spins while it waits for a GPU. After a sleep it would be 0.3 ms slower, which calibration misses.
_SPIN_SECONDS = {"cuda": 0.03, "cpu": 0.0}  # on the CPU, it would take a core from the solution

# The statuses that the process may report. All are failures, so a solution gains nothing by forging one.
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
        self.plans = list(plans)  # the workloads that it has yet to run
        self.capturable = True  # until a capture fails
        self.overheads: dict[WorkloadPlan, Overhead] = {}
        self.errors = Correctness()
        self.wrong_writes: dict[str, str] = {}  # see `Batch.wrong_writes`
        self._fork_server, self._limits = fork_server, limits
        self._sandbox: Sandbox | None = None
        self._held = ExitStack()
        self._log = ""
        self._permuted: list[int] = []  # the outputs that it stores in the reference's dimension order

    def captures(self, plan: WorkloadPlan) -> bool:
        return plan.device.type == "cuda" and self.capturable and plan.capturable

    def start(self) -> None:
        """Fork the process unless it is alive. It opens the device in the background."""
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
        """Wait until a new process has opened the device."""
        if not self.overheads:
            self._running.reset_timeout(TRUSTED_SECONDS)
            self._ask("ping")
            self._running.suspend_helpers()
            self._running.freeze()

    def calibrate(self) -> None:
        """Measure the overhead of a round for every workload, before the solution is loaded and can interfere."""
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
        """Time the null kernel as a real round runs.

        A real round resumes a suspended process after the judge has used the device, which costs 0.4 ms on a GPU.
        """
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
        """Run one round under the outer clock. An output can be right only if it was computed inside that time."""
        self._memory.await_idle()
        used = self._running.cpu_seconds()
        start = time.perf_counter()
        # A single call skips the cache flush. It only sets a floor, and on a CPU cold code would raise that far above
        # an honest call's share of a batch.
        self._memory.write_inputs(batch.staged, cold=len(batch.scalars) == batch.plan.layout.calls)
        stolen = self._running.cpu_seconds() - used
        requested = time.perf_counter()
        result = self._ask(request, batch.scalars)
        answered = time.perf_counter()
        self._memory.read_outputs(batch.plan.layout.input_bytes, batch.collected)
        end = time.perf_counter()
        if request == "call":
            self._permuted = result if isinstance(result, list) else []
        # A reply that is not a time counts as zero, which the outer clock overrules.
        inner = result if isinstance(result, float) and 0 < result < math.inf else 0.0
        # On a GPU, a suspended process's kernels keep running and delay the judge's copies, so the copies are charged.
        # On the CPU, suspension stops the work, so only CPU time that the solution used despite it is charged.
        copying = (requested - start) + (end - answered)
        return RoundTimes(inner, answered - requested, copying if batch.plan.device.type == "cuda" else stolen)

    def _ask(self, *request: object) -> object:
        """Send a request, and return the result that the process reports."""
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
    """The folder in which the solution's JIT compilers cache their work, or None if it cannot be written."""
    folder = cache.folder().absolute() / "solutions" / cache.fingerprint([built.solution.to_json(), built.library])
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None
