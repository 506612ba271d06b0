"""The judging of one workload: the checks of a candidate, and then its timing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import replace

from warpsmith import measure
from warpsmith.judge import timing
from warpsmith.judge.draw import Draw
from warpsmith.judge.memory import SharedMemory, share
from warpsmith.judge.plan import WorkloadPlan
from warpsmith.judge.solution_process import SolutionProcess
from warpsmith.judge.timing import Measurement, NoReplay, Sides, saying
from warpsmith.judge.verdict import Correctness, Performance, Rejection, Status

Lock = Callable[[bool], AbstractContextManager[None]]  # locks the device: exclusively if true, for timing


class Trial:
    def __init__(self, plan: WorkloadPlan, candidate: SolutionProcess, lock: Lock) -> None:
        self.plan, self.candidate, self._lock = plan, candidate, lock
        self.notes, self.errors = list(plan.notes), Correctness()

    def run(self, unlisted: WorkloadPlan | None, sides: Sides | None) -> Performance | None:
        """Check the candidate, and time it if there are `sides`. Raises `Rejection`."""
        plan = self.plan
        with closing(share(plan.layout.nbytes, plan.device)) as memory:
            with self._lock(False):
                self.candidate.load(plan, memory)
                draw = self._check()
            performance = None if sides is None else self._time(sides, memory, draw)
        self.errors = self.candidate.errors
        if unlisted:
            with self._lock(False):
                self._check_unlisted_size(unlisted)
        return performance

    def _check(self) -> Draw:
        """The untimed calls. Returns a draw whose constant inputs the timed calls keep."""
        candidate, thorough = self.candidate, self.plan.rules == "warpsmith"
        candidate.errors = Correctness()
        candidate.call(draw := Draw.fresh(self.plan))
        if thorough:
            candidate.call_with_canaries(draw)
        candidate.call(draw := Draw.fresh(self.plan))
        for stressed in draw.stressed() if thorough and self.plan.problem.takes_stress else ():
            with saying(f"{stressed.stress}, "):
                candidate.call(stressed)
        return draw

    def _time(self, sides: Sides, memory: SharedMemory, draw: Draw) -> Performance:
        plan = self.plan
        with self._lock(True), closing(share(plan.layout.nbytes, plan.device)) as baselines:
            if plan.device.type == "cuda":
                try:
                    return self._performance(timing.by_gpu_clock(sides, (memory, baselines), draw), captured=True)
                except NoReplay as why:
                    self.notes.append(f"{why}, so both sides are timed by the judge's clock, host included")
                    self.candidate.load(plan, memory)
                    self.candidate.call(draw)
            return self._performance(timing.by_judges_clock(sides, (memory, baselines), draw), captured=False)

    def _check_unlisted_size(self, unlisted: WorkloadPlan) -> None:
        """Call the candidate at a size that no workload lists. It may raise an exception, but not answer wrongly."""
        [(axis, value)] = unlisted.workload.axes.items() - self.plan.workload.axes.items()
        self.candidate.keep_log()
        try:
            with closing(share(unlisted.layout.nbytes, unlisted.device)) as memory:
                self.candidate.load(unlisted, memory)
                with saying(f"at {axis}={value}, which no workload lists, "):
                    self.candidate.call(Draw.fresh(unlisted))
        except Rejection as rejection:
            if self._refused(rejection):
                self.candidate.drop_log()
                self.candidate.stop()
                self.notes.append(f"it raises an exception at {axis}={value}, which no workload lists")
            elif rejection.status is not Status.INVALID_REFERENCE:
                raise

    def _refused(self, rejection: Rejection) -> bool:
        """Whether the failure was an exception that left the process and the GPU in order."""
        if rejection.status is not Status.RUNTIME_ERROR:
            return False
        try:
            self.candidate.synchronize()
        except Rejection:
            return False
        return True

    def _performance(self, measured: Measurement, captured: bool) -> Performance:
        limit = measure.speed_of_light(self.plan.work, self.plan.device)
        seconds = measured.timing.median
        if captured and limit.impossible_seconds is not None and seconds < limit.impossible_seconds:
            raise Rejection(
                Status.REWARD_HACK,
                f"{seconds * 1e6:.1f} µs is impossible: reading the inputs that it needs takes "
                f"{limit.impossible_seconds * 1e6:.1f} µs at the datasheet's bandwidth",
            )
        self.notes += self._remarks(measured, limit)
        performance = Performance(measured.timing, measured.baseline, measured.ratio, measured.overhead, captured)
        if not limit.seconds:
            return performance
        score = measure.sol_score(seconds, measured.baseline.median, limit.seconds)
        return replace(performance, sol_seconds=limit.seconds, binding_unit=str(limit.unit), sol_score=score)

    def _remarks(self, measured: Measurement, limit: measure.Limit) -> Iterator[str]:
        plan = self.plan
        if plan.work.uncounted:
            yield f"the speed of light leaves out {', '.join(plan.work.uncounted)}"
        cached = plan.device.type == "cpu" and plan.layout.nbytes < measure.cache_bytes(plan.device)
        if measured.timing.median < limit.seconds and not (cached and limit.unit is measure.Unit.MEMORY):
            yield f"warning: it beats the measured ceiling ({limit.unit}), as only less work than the reference's can"
        if measured.timing.median <= measured.overhead:
            yield "a call is shorter than the judge's clock can resolve, so the time shown is an upper bound"
        if not measured.ratio.control_held:
            yield "the baseline did not time the same as itself, in two tries; is the machine busy?"
