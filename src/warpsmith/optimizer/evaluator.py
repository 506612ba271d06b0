"""Evaluators, and the pool that spreads requests over them.

An evaluator builds and judges proposals on one device. Each has a separate process, either on this machine (local.py)
or on a node of a cluster (cluster.py).
"""

import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import Protocol

from warpsmith.errors import ArgumentError
from warpsmith.judge import Judge, Status, Verdict, overall
from warpsmith.judge.isolation import SandboxPolicy
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import BuildError, Built, Solution
from warpsmith.judge.solution.libraries import forbid_libraries
from warpsmith.judge.verdict import Rejection
from warpsmith.optimizer.task import Mode, Outcome, Proposal, TurnOver, WorkloadResult

_LOG_CHARACTERS, _REASON_CHARACTERS = 16_000, 2_000

_TRIES = 3  # a request during which this many evaluators died is taken to have killed them
_HEALTH_CHECK_SECONDS = 1.0
_ROUNDS_TO_NOTICE = 3  # health checks; an evaluator may have passed one just before it died


@dataclass(frozen=True)
class EvalRequest:
    """A proposal with everything that is needed to judge it, so that an evaluator shares no files with the job."""

    problem: Problem
    proposal: Proposal
    baseline: Solution | None
    libraries: bool
    mode: Mode = "judge"
    known: frozenset[str] = frozenset()  # binaries that need no verdict: the outcome then has only `binary`


class Evaluator:
    """The judge of one device. Requests from many threads compile in parallel, and use the device one at a time."""

    def __init__(self, device: str, sandbox: SandboxPolicy = "required") -> None:
        self._judge = Judge(device, sandbox=sandbox)
        self._judge.check_sandbox()  # before a model is paid for a kernel that would be refused
        self._device = threading.Lock()
        self._compilers = threading.Semaphore(len(os.sched_getaffinity(0)))
        sys.stdout = sys.stderr  # a problem's own code may print

    def ready(self) -> None:
        """Do nothing. The reply tells a cluster's pool that the device is open."""

    def evaluate(self, request: EvalRequest) -> Outcome:
        """Build and judge a proposal. A failing proposal raises nothing, but a failing problem or baseline does."""
        judge, problem, proposal = self._judge, request.problem, request.proposal
        if request.mode == "sheet":
            with self._device:
                return Outcome(status=Status.PASSED, log=judge.sheet())
        # Where the device is the processor, a compiler would disturb a timing.
        with self._device if judge.device.type == "cpu" else nullcontext(), self._compilers:
            try:
                baseline = judge.build(request.baseline, problem) if request.baseline else None
            except BuildError as error:
                raise BuildError(f"the baseline does not build: {error}") from None
            try:
                built = judge.build(proposal.solution, problem, proposal.defines)
                built = built if request.libraries else forbid_libraries(built, judge.device)
            except (BuildError, ArgumentError) as error:
                return Outcome(status=Status.COMPILE_ERROR, reason="it does not build", log=_clipped(str(error)))
            except Rejection as rejection:
                return Outcome(status=rejection.status, reason=rejection.reason[:_REASON_CHARACTERS])
        if request.mode == "build" or built.digest in request.known:
            return Outcome(status=Status.PASSED, reason="it builds", log=_clipped(built.log), binary=built.digest)
        with self._device:
            return replace(self._run(request.mode, problem, built, baseline), binary=built.digest)

    def _run(self, mode: Mode, problem: Problem, built: Built, baseline: Built | None) -> Outcome:
        judge = self._judge
        if mode == "check":
            return outcome_of(judge.check(problem, built))
        if mode == "profile":
            profiles = judge.profile(problem, built)
            outcome = outcome_of([profile.verdict for profile in profiles])
            return replace(outcome, log=_clipped("\n\n".join(map(str, profiles)))) if outcome.passed else outcome
        outcome = outcome_of(judge.judge(problem, built, baseline))
        is_foreign_leader = mode == "confirm" and outcome.passed and not problem.trusts_solutions
        if is_foreign_leader and (sanitized := judge.sanitize(problem, built)):
            return outcome if sanitized.passed else outcome_of([sanitized])
        return outcome


def outcome_of(verdicts: Sequence[Verdict]) -> Outcome:
    failures = [verdict for verdict in verdicts if not verdict.passed]
    # A reward hack outranks any other failure.
    worst = max(failures or verdicts, key=lambda verdict: verdict.status is Status.REWARD_HACK)
    outcome = Outcome(
        status=worst.status,
        reason=worst.reason[:_REASON_CHARACTERS],
        log=_clipped(worst.log),
        notes=tuple(dict.fromkeys(note for verdict in verdicts for note in verdict.notes)),
        hardware=worst.hardware,
        workloads=tuple(map(_result_of, verdicts)),
        traces=tuple(verdict.to_trace() for verdict in verdicts),
    )
    measured = [verdict.performance for verdict in verdicts if verdict.performance]
    if failures or len(measured) < len(verdicts):
        return outcome
    fractions, ratio = [fraction for one in measured if (fraction := one.sol_fraction)], overall(verdicts)
    return replace(
        outcome,
        seconds=geometric_mean(one.timing.median for one in measured),
        speedup=ratio.value,
        low=ratio.low,
        high=ratio.high,
        finding=ratio.finding.value,
        fraction=geometric_mean(fractions) if fractions else None,
        binding_unit=max(measured, key=lambda one: one.timing.median).binding_unit,
        spread=max(one.timing.spread for one in measured),
    )


def _result_of(verdict: Verdict) -> WorkloadResult:
    axes = " ".join(f"{name}={size}" for name, size in verdict.workload.get("axes", {}).items())
    name, measured = axes or str(verdict.workload.get("uuid", "")), verdict.performance
    if not measured:
        return WorkloadResult(name, verdict.status.value)
    times, ratio = (measured.timing.median, measured.baseline.median), measured.ratio
    limit = measured.sol_fraction, measured.binding_unit
    return WorkloadResult(name, verdict.status.value, *times, ratio.value, ratio.low, ratio.high, *limit)


def _clipped(log: str) -> str:
    half = _LOG_CHARACTERS // 2
    return log if len(log) <= _LOG_CHARACTERS else f"{log[:half]}\n[...]\n{log[-half:]}"


class EvaluatorLost(Exception):
    """An evaluator's process or node died."""


class EvaluatorHandle(Protocol):
    """The pool's connection to one evaluator. Each call may raise `EvaluatorLost`."""

    def ready(self) -> bool:
        """Whether the evaluator has opened its device.

        It never waits, and raises the evaluator's error if that failed.
        """

    def evaluate(self, request: EvalRequest) -> Outcome: ...

    def close(self) -> None: ...


class EvaluatorPool(ABC):
    """Keeps one evaluator alive on each device, and retries a request whose evaluator dies."""

    def __init__(self, report: Callable[[str, str], None]) -> None:
        self._report = report
        self._handles: dict[Hashable, EvaluatorHandle] = {}
        self._load: Counter[EvaluatorHandle] = Counter()  # the requests in progress on each ready evaluator
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._monitor_thread = threading.Thread(target=self._monitor, name="pool", daemon=True)

    @abstractmethod
    def devices(self) -> list[Hashable]:
        """Returns an id for each device that is available now."""

    @abstractmethod
    def start(self, device_id: Hashable) -> EvaluatorHandle: ...

    @property
    def size(self) -> int:
        return len(self._load)

    def open(self) -> None:
        """Wait for the first evaluator. A failure raises here, while later failures are only reported."""
        while not self._load:
            self._check_health(tolerant=False)
            self._closed.wait(0.05)
        self._monitor_thread.start()

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._monitor_thread.is_alive():
            self._monitor_thread.join()
        while self._handles:
            self._handles.popitem()[1].close()

    def evaluate(self, request: EvalRequest) -> Outcome:
        for _ in range(_TRIES):
            with self._changed:
                self._changed.wait_for(lambda: self._load or self._closed.is_set())
                if self._closed.is_set():
                    break
                handle = min(self._load, key=self._load.__getitem__)
                self._load[handle] += 1
            try:
                return handle.evaluate(request)
            except EvaluatorLost:
                with self._changed:
                    del self._load[handle]
            except Exception:
                if not self._closed.is_set():  # while the pool closes, a handle may fail in any way
                    raise
            finally:
                with self._changed:
                    if handle in self._load:
                        self._load[handle] -= 1
            # Evaluators often die together. Wait until the others are noticed, or this request is blamed for them too.
            self._closed.wait(_ROUNDS_TO_NOTICE * _HEALTH_CHECK_SECONDS)
        if self._closed.is_set():
            raise TurnOver
        return Outcome(status=Status.RUNTIME_ERROR, reason=f"{_TRIES} judges died while they had it")

    def _monitor(self) -> None:
        while not self._closed.wait(_HEALTH_CHECK_SECONDS):
            try:
                self._check_health(tolerant=True)
            except Exception as error:
                self._report("judges", f"cannot be reached: {error}")

    def _check_health(self, *, tolerant: bool) -> None:
        devices = self.devices()
        for device_id in devices:
            if device_id not in self._handles:
                self._handles[device_id] = self.start(device_id)
        for device_id, handle in list(self._handles.items()):
            try:
                if device_id not in devices:
                    raise EvaluatorLost("a judge's node has left the cluster")
                if handle.ready():
                    with self._changed:
                        self._load.setdefault(handle, 0)
                        self._changed.notify_all()
            except Exception as error:
                if not tolerant:
                    raise
                with self._changed:
                    del self._load[handle]
                self._handles.pop(device_id).close()
                self._report("judges", str(error))
