"""The judging of one workload: untimed checks, then timed rounds that alternate between candidate and baseline."""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from warpsmith import measure
from warpsmith.judge.batch import Batch
from warpsmith.judge.clock import RoundTimes, baseline_timing, drifted, single_call_timing, solution_timing
from warpsmith.judge.plan import WorkloadPlan
from warpsmith.judge.solution_process import SolutionProcess
from warpsmith.judge.verdict import Performance, Rejection, Status
from warpsmith.measure.timer import ROUNDS, alternating

_PLAIN_CALLS = 2

# Slow workloads get fewer rounds. The number is always even, so that each side goes first equally often.
_MIN_ROUNDS, _ENOUGH_SECONDS = 4, 10.0

_MAX_TIMINGS = 3


class BaselineFailure(Exception):
    def __init__(self, rejection: Rejection) -> None:
        super().__init__(f"{rejection.status}: {rejection.reason}")


@dataclass(frozen=True)
class Trial:
    plan: WorkloadPlan
    candidate: SolutionProcess
    baseline: SolutionProcess
    lock: Callable[[bool], AbstractContextManager[None]]  # locks the device: exclusively if true, for timing
    strict: bool  # whether the candidate must write in place all that the baseline does

    def run(self) -> tuple[Performance, list[str]]:
        """Returns the measurements and notes on them, or raises `Rejection`."""
        processes = (self.candidate, self.baseline)
        for process in processes:
            process.start()
        for process in processes:
            with self._blaming(process):
                process.wait_until_open()
        batch = Batch(self.plan)
        for process in processes:
            with self._blaming(process):
                self._check_and_warm_up(process, batch)
        candidate_rounds, baseline_rounds = self._time_rounds(batch)
        for _ in range(_MAX_TIMINGS - 1):
            if not drifted(candidate_rounds, self.candidate.overheads[self.plan]):
                break
            # Only a process that has not loaded the solution can measure the overhead again.
            self._restart(self.candidate, batch)
            candidate_rounds, baseline_rounds = self._time_rounds(batch)
        timing, note = self._candidate_timing(candidate_rounds, batch)
        baseline = baseline_timing(baseline_rounds, self.plan.layout.calls, self.baseline.overheads[self.plan])
        notes = [note, *self._side_effects(), *self._warnings(timing)]
        return self._performance(timing, baseline), list(filter(None, notes))

    def _check_and_warm_up(self, process: SolutionProcess, batch: Batch) -> None:
        """Load a solution, check its outputs, and prepare it for timing."""
        if not process.overheads:
            with self.lock(True):
                process.calibrate()
        process.load(self.plan)
        with self.lock(False):
            for _ in range(_PLAIN_CALLS):
                batch.draw(1)
                process.call(batch)
            try:
                for calls in sorted({1, self.plan.layout.calls}):
                    batch.repeat_first(calls)
                    process.warm_up(batch)
                if process.captures(self.plan):
                    self._time_single_call(process, batch)  # a graph that missed a launch gives wrong outputs
                return
            except Rejection as rejection:
                if not process.captures(self.plan) or rejection.status is Status.TIMEOUT:
                    raise
        # The capture failed, because the solution waits for the GPU or launches on another stream. PyTorch is
        # unreliable after a failed capture, so the process is restarted.
        process.capturable = False
        self._restart(process, batch)

    def _restart(self, process: SolutionProcess, batch: Batch) -> None:
        process.stop()
        process.take_log()
        process.start()
        process.wait_until_open()
        self._check_and_warm_up(process, batch)

    def _time_rounds(self, batch: Batch) -> tuple[list[RoundTimes], list[RoundTimes]]:
        """Returns the times of the candidate's rounds and of the baseline's."""
        rounds: dict[SolutionProcess, list[RoundTimes]] = {self.candidate: [], self.baseline: []}
        with self.lock(True):
            start = time.monotonic()
            for done, order in enumerate(alternating(list(rounds), ROUNDS)):
                if done >= _MIN_ROUNDS and done % 2 == 0 and time.monotonic() - start > _ENOUGH_SECONDS:
                    break
                batch.draw(self.plan.layout.calls)
                for process in order:
                    with self._blaming(process, "in a timed call, "):
                        rounds[process].append(process.time(batch))
        return rounds[self.candidate], rounds[self.baseline]

    def _candidate_timing(self, rounds: Sequence[RoundTimes], batch: Batch) -> tuple[measure.Timing, str | None]:
        """The candidate's time, and any note on it."""
        calls, overhead = self.plan.layout.calls, self.candidate.overheads[self.plan]
        timing, note = solution_timing(rounds, calls, overhead)
        if calls > 1:
            time_one = functools.partial(self._time_single_call, self.candidate, batch)
            with self.lock(True):
                if pooled := single_call_timing(time_one, timing.median, overhead):
                    return pooled, "a call alone takes much longer than its share of a batch, so that counts"
        return timing, note

    def _time_single_call(self, process: SolutionProcess, batch: Batch) -> RoundTimes:
        batch.draw(1)
        return process.time(batch)

    def _side_effects(self) -> Iterator[str]:
        """Yields a warning for each wrong write in place.

        It is no failure by default: both problem formats ask only for outputs, and an input may be mere scratch space.
        """
        for name, wrong in self.candidate.wrong_writes.items():
            complaint = f"the reference writes {name} in place, and the solution leaves it otherwise: {wrong}"
            if self.strict and name not in self.baseline.wrong_writes:
                remedy = "If that write is no part of the problem, the reference should clone the input first"
                raise Rejection(Status.INCORRECT_NUMERICAL, f"{complaint}. {remedy}", self.candidate.errors)
            yield f"warning: {complaint}"

    def _warnings(self, timing: measure.Timing) -> Iterator[str]:
        limit = self.plan.limit
        if limit.impossible_seconds is not None and timing.median < limit.impossible_seconds:
            raise Rejection(
                Status.REWARD_HACK,
                f"{timing.median * 1e6:.1f} µs is impossible: reading the inputs that it needs takes "
                f"{limit.impossible_seconds * 1e6:.1f} µs at the datasheet's bandwidth",
            )
        if timing.median < limit.seconds:
            yield f"warning: it beats the measured ceiling ({limit.unit}), as only less work than the reference's can"
        for name, process in (("solution", self.candidate), ("baseline", self.baseline)):
            if self.plan.device.type == "cuda" and not process.captures(self.plan):
                yield f"the {name} cannot be replayed as a CUDA graph, so its time includes the host's"

    def _performance(self, timing: measure.Timing, baseline: measure.Timing) -> Performance:
        limit, calls = self.plan.limit, self.plan.layout.calls
        resolution = self.candidate.overheads[self.plan].allowance(timing.median * calls) / calls
        captured = self.candidate.captures(self.plan)
        if not limit.seconds:
            return Performance(timing, baseline, resolution, captured)
        score = measure.sol_score(timing.median, baseline.median, limit.seconds)
        return Performance(timing, baseline, resolution, captured, limit.seconds, str(limit.unit), score)

    @contextmanager
    def _blaming(self, process: SolutionProcess, when: str = "") -> Iterator[None]:
        try:
            yield
        except Rejection as rejection:
            if rejection.status is Status.INVALID_REFERENCE:
                raise
            if process is self.baseline:
                raise BaselineFailure(rejection) from rejection
            raise Rejection(rejection.status, when + rejection.reason, rejection.correctness) from rejection
