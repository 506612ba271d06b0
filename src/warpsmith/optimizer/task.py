"""The interface between a job and its workers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from warpsmith.judge import Finding, Status
from warpsmith.judge.problem.documents import Schema
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.knobs import Value

# What an evaluator does with a proposal. "confirm" is "judge", and then the sanitizer; "sheet" describes the device.
Mode = Literal["judge", "confirm", "build", "check", "profile", "sheet"]

# How a kernel's knobs were turned: each one's default, and the value that won.
Hint = dict[str, tuple[Value, Value]]

# The job's own workers. Their attempts are not taken from the budget.
KNOB_SEARCH, DISPATCH = "knobs", "dispatch"
FREE_WORKERS = (KNOB_SEARCH, DISPATCH)
HAND_IN = "hand-in"  # the worker of the solutions of exported tasks


def is_search(worker: str) -> bool:
    """Whether the worker with this label only varies and joins kernels that the job already has."""
    return worker.startswith("search") or worker in FREE_WORKERS


@dataclass(frozen=True)
class Proposal:
    solution: Solution  # before its defines are applied
    defines: dict[str, int | float | str] = field(default_factory=dict)
    note: str = ""  # one line on what it tries
    tokens: int = 0  # spent since the worker's last proposal


class WorkloadResult(NamedTuple):
    """The judge's result on one workload."""

    name: str  # its sizes, such as "tokens=16"
    status: str
    seconds: float | None = None
    baseline_seconds: float | None = None
    speedup: float | None = None
    low: float | None = None  # the speed-up's 95% interval
    high: float | None = None
    fraction: float | None = None
    binding_unit: str | None = None

    def __str__(self) -> str:
        if self.seconds is None or self.baseline_seconds is None:
            return f"{self.name}: {self.status}"
        times = f"{self.seconds * 1e6:.2f} µs against {self.baseline_seconds * 1e6:.2f} µs"
        return f"{self.name}: {times}, {ratio(self)}{_of_the_limit(self)}"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The judge's result for one proposal. It passes if every workload does, and its figures are geometric means."""

    status: Status
    reason: str = ""
    log: str = ""  # the compiler's errors, or its count of registers and spills; then the solution's own output
    notes: tuple[str, ...] = ()
    seconds: float | None = None
    speedup: float | None = None  # over the baseline
    low: float | None = None  # the speed-up's 95% interval
    high: float | None = None
    finding: str = ""  # the judge's `Finding`: whether that interval shows a gain
    fraction: float | None = None  # of the speed of light
    binding_unit: str | None = None
    spread: float | None = None
    hardware: str = ""
    workloads: tuple[WorkloadResult, ...] = ()
    binary: str = ""  # a hash of what was built
    # Only what `submit` returns has these.
    traces: tuple[dict[str, Any], ...] = ()  # one for each workload
    attempt: int = 0  # its number in the ledger
    leads: bool = False  # whether it has taken the lead
    standing: str = ""  # how it did against the leader, in words

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    @property
    def is_faster(self) -> bool:
        """Whether it surely beat what it was timed against."""
        return self.passed and self.finding == Finding.FASTER

    def __str__(self) -> str:
        if not self.passed or self.seconds is None:
            return f"{self.status}: {self.reason}".removesuffix(": ")
        return f"{self.status}: {self.seconds * 1e6:.2f} µs, {ratio(self, ' the baseline')}{_of_the_limit(self)}"


class Duel(NamedTuple):
    """A challenger timed against the leader. With no holder, it took the lead unopposed."""

    challenger: int
    holder: int | None
    won: bool
    speedup: float | None = None
    low: float | None = None
    high: float | None = None
    finding: str = ""


def ratio(timed: Outcome | WorkloadResult | Duel, of: str = "") -> str:
    interval = f" ({timed.low:.2f} to {timed.high:.2f})" if timed.low and timed.high else ""
    return f"{timed.speedup:.2f}×{of}{interval}"


def _of_the_limit(timed: Outcome | WorkloadResult) -> str:
    return f", {timed.fraction:.1%} of the limit set by {timed.binding_unit}" if timed.fraction else ""


@dataclass(frozen=True)
class Attempt:
    number: int  # in the ledger
    worker: str  # such as "search" or "model-cuda"; copies of one worker share it
    direction: str  # its short name
    proposal: Proposal
    outcome: Outcome
    parent: int | None = None  # the attempt that its worker started from


class Lesson(Schema):
    """What won on one problem, for workers on others. It is made only of confirmed gains."""

    problem: str
    reference: str
    binding_unit: str | None
    speedup: float  # over its baseline
    file: str  # the name of the winner's entry file
    source: str  # of that file, with its knobs set
    note: str
    knobs: Hint  # empty unless a setting of them won a duel
    step: str = ""  # the largest gain on the way to the winner, in words
    diff: str = ""  # of that step

    def __str__(self) -> str:
        won = f"{self.problem} (bound by {self.binding_unit or 'an unknown unit'}) is {self.speedup:.2f}× its baseline"
        return ". ".join(filter(None, (f"{won}: {self.note}".rstrip(":. "), self.step)))


def _unavailable(proposal: Proposal, mode: Mode) -> Outcome:
    raise TurnOver


@dataclass(frozen=True, kw_only=True)
class Task:
    """One turn of one worker on one problem."""

    name: str  # of the problem, unique in the plan
    problem: Path  # for `load_problem`
    device: str  # "cpu", "cuda" or "cuda:N"
    language: str | None = None  # from the worker's settings
    direction: str = ""  # what to try, in words
    body: str = ""  # of the plan, as written
    docs: tuple[Path, ...] = ()
    forbid_libraries: bool = False
    share: float | None = None  # of a model's time
    sheet: str = ""  # the device's facts and ceilings
    baseline: tuple[WorkloadResult, ...] = ()  # each has the baseline's time on a workload
    lessons: tuple[Lesson, ...] = ()  # from the most similar problems first
    notes: tuple[str, ...] = ()  # that earlier turns left, oldest first
    starts: tuple[Solution, ...] = ()  # the problem's `baseline.*` and `start*.*` files that suit the device
    well_tuned: bool = False  # whether their defaults are known to be good, so that better settings lie near
    admits: Callable[[Mapping[str, Any]], bool] = lambda defines: True  # whether these knob values are valid
    best: Attempt | None = None  # the leader
    parent: Attempt | None = None  # the attempt to start from, where that is not the leader
    partner: Attempt | None = None  # a second good attempt, where the direction is to combine them
    archive: tuple[Attempt, ...] = ()  # the best attempt of each of the fastest distinct kernels
    history: tuple[Attempt, ...] = ()  # the latest thousand on this problem, by any worker, oldest first
    attempts: int = 1  # how many this turn may submit
    seconds_left: float | None = None  # of the job's budget
    tokens_spent: int = 0  # by this worker and its copies, over the whole job
    seed: int = 0  # differs between turns
    inspect: Callable[[Proposal, Mode], Outcome] = _unavailable  # builds, checks or profiles, for no attempt
    remember: Callable[[str], None] = lambda text: None  # leaves a note for later turns

    @property
    def hints(self) -> list[Hint]:
        return [lesson.knobs for lesson in self.lessons if lesson.knobs]


class BackOff(Exception):
    """A usage or rate limit: the worker rests, and no attempt is spent."""

    def __init__(self, seconds: float, reason: str = "") -> None:
        super().__init__(reason or "a usage limit")
        self.seconds = seconds


class Exhausted(Exception):
    """The worker has nothing more for this problem. It is asked again when the plan changes or the job resumes.

    A reason, if it gives one, is reported once.
    """


class TurnOver(Exception):
    """Raised by `submit`, in place of judging, once the turn's attempts or the budget are spent. Let it through."""


Submit = Callable[[Proposal], Outcome]


class Worker(Protocol):
    def check(self) -> str:
        """Try once, and say what was found. A `WarpsmithError` says what is wrong."""

    def accepts(self, task: Task) -> bool:
        """Whether the worker can take a task.

        It must be quick, and the task has no direction, lessons or attempts yet.
        """

    def work(self, task: Task, submit: Submit, stop: threading.Event) -> None:
        """Runs in a thread of the job. Each `submit` is one attempt, and is in the ledger before it returns.

        Any exception but those above is logged, and the worker is tried again after a growing pause.
        """
