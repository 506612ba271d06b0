"""One device's judge, as it runs in a process of its own, here or on a node of a cluster."""

import os
import sys
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import geometric_mean

from warpsmith.errors import ArgumentError
from warpsmith.judge import Judge, Status, Verdict
from warpsmith.judge.isolation import SandboxPolicy
from warpsmith.judge.problem import Problem
from warpsmith.judge.solution import BuildError, Solution
from warpsmith.judge.solution.libraries import unaided
from warpsmith.judge.verdict import Performance, Rejection
from warpsmith.optimizer.task import Outcome, Proposal

_LOG_CHARACTERS, _REASON_CHARACTERS = 16_000, 2_000


@dataclass(frozen=True)
class Order:
    """All that a station needs, so that it shares no files with the job."""

    problem: Problem
    proposal: Proposal
    baseline: Solution | None
    libraries: bool


class Station:
    """Takes orders from many threads. They compile side by side, and have the device one at a time."""

    def __init__(self, device: str, sandbox: SandboxPolicy = "required") -> None:
        self._judge = Judge(device, strict=True, sandbox=sandbox)
        self._judge.check_sandbox()  # before a model is paid for a kernel that would be refused
        self._device = threading.Lock()
        self._compilers = threading.Semaphore(len(os.sched_getaffinity(0)))
        sys.stdout = sys.stderr  # a problem's own code may print

    def ready(self) -> None:
        """The answer says that the device is open."""

    def evaluate(self, order: Order) -> Outcome:
        """Nothing that the proposal does raises. A problem or a baseline that fails does."""
        judge, problem, proposal = self._judge, order.problem, order.proposal
        # Where the device is the processor, a compiler would disturb a timing.
        with self._device if judge.device.type == "cpu" else nullcontext(), self._compilers:
            try:
                baseline = order.baseline and judge.build(order.baseline, problem)
            except BuildError as error:
                raise BuildError(f"the baseline does not build: {error}") from None
            try:
                built = judge.build(proposal.solution, problem, proposal.defines)
                built = built if order.libraries else unaided(built, judge.device)
            except (BuildError, ArgumentError) as error:
                return Outcome(status=Status.COMPILE_ERROR, reason="it does not build", log=_clipped(str(error)))
            except Rejection as rejection:
                return Outcome(status=rejection.status, reason=rejection.reason[:_REASON_CHARACTERS])
        with self._device:
            return outcome_of(judge.judge(problem, built, baseline))


def outcome_of(verdicts: Sequence[Verdict]) -> Outcome:
    failures = [verdict for verdict in verdicts if not verdict.passed]
    # The gravest failure speaks for all.
    told = max(failures or verdicts, key=lambda verdict: verdict.status is Status.REWARD_HACK)
    outcome = Outcome(
        status=told.status,
        reason=told.reason[:_REASON_CHARACTERS],
        log=_clipped(told.log),
        notes=tuple(dict.fromkeys(note for verdict in verdicts for note in verdict.notes)),
        hardware=told.hardware,
        traces=tuple(verdict.to_trace() for verdict in verdicts),
    )
    if failures:
        return outcome
    measured = [verdict.performance for verdict in verdicts if verdict.performance]
    fractions = [fraction for one in measured if (fraction := one.fraction_of_light)]
    return replace(
        outcome,
        seconds=geometric_mean(one.timing.median for one in measured),
        speedup=geometric_mean(map(_earned_speedup, measured)),
        fraction=geometric_mean(fractions) if fractions else None,
        binding_unit=max(measured, key=lambda one: one.timing.median).binding_unit,
        spread=max(one.timing.spread for one in measured),
    )


def _earned_speedup(measured: Performance) -> float:
    """On a shared processor, most of a baseline's rounds can be slowed tenfold, but seldom its quickest."""
    return min(measured.speedup, measured.baseline.quickest / measured.timing.quickest)


def _clipped(log: str) -> str:
    half = _LOG_CHARACTERS // 2
    return log if len(log) <= _LOG_CHARACTERS else f"{log[:half]}\n[...]\n{log[-half:]}"
