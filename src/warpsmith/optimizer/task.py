"""The interface between a job and its workers."""

import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from warpsmith.judge import Status
from warpsmith.judge.solution import Solution


@dataclass(frozen=True)
class Proposal:
    solution: Solution  # before its defines are applied
    defines: dict[str, int | float | str] = field(default_factory=dict)
    note: str = ""  # one line on what it tries
    tokens: int = 0  # spent since the worker's last proposal


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The judge's result for one proposal. It passes if every workload does, and its figures are geometric means."""

    status: Status
    reason: str = ""
    log: str = ""  # the compiler's errors, or its count of registers and spills; then the solution's own output
    notes: tuple[str, ...] = ()
    seconds: float | None = None
    speedup: float | None = None  # over the baseline
    fraction: float | None = None  # of the speed of light
    binding_unit: str | None = None
    spread: float | None = None
    hardware: str = ""
    traces: tuple[dict[str, Any], ...] = ()  # one for each workload; only what `submit` returns has them

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    def __str__(self) -> str:
        if not self.passed or self.seconds is None:
            return f"{self.status}: {self.reason}"
        summary = f"{self.status}: {self.seconds * 1e6:.2f} µs, {self.speedup:.2f}× the baseline"
        return summary + (f", {self.fraction:.1%} of the limit set by {self.binding_unit}" if self.fraction else "")


@dataclass(frozen=True)
class Attempt:
    number: int  # in the ledger
    worker: str  # such as "search" or "model-cuda"; copies of one worker share it
    direction: str  # its short name
    proposal: Proposal
    outcome: Outcome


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
    lessons: tuple[str, ...] = ()  # what paid on other problems, in words
    hints: tuple[dict[str, int | float | str], ...] = ()  # the defines that won on other problems, best first
    starts: tuple[Solution, ...] = ()  # the problem's `baseline.*` and `start*.*` files that suit the device
    well_tuned: bool = False  # whether their defaults are known to be good, so that better settings lie near
    admits: Callable[[Mapping[str, Any]], bool] = lambda defines: True  # whether these knob values are valid
    best: Attempt | None = None
    partner: Attempt | None = None  # a second good attempt, where the direction is to combine them
    history: tuple[Attempt, ...] = ()  # the latest thousand on this problem, by any worker, oldest first
    attempts: int = 1  # how many this turn may submit
    seconds_left: float | None = None  # of the job's budget
    tokens_spent: int = 0  # by this worker and its copies, over the whole job
    seed: int = 0  # differs between turns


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
