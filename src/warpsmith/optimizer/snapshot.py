"""A running job at a glance."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean

from warpsmith.optimizer.desk import Desk
from warpsmith.optimizer.settings import Budget

_EVENTS = 20


@dataclass(frozen=True)
class Row:
    name: str
    attempts: int
    speedup: float | None
    fraction: float | None
    binding_unit: str | None
    workers: tuple[str, ...]  # that are on it now
    state: str


@dataclass(frozen=True)
class Snapshot:
    phase: str
    seconds: float
    attempts: int
    budget: Budget
    judges: int
    rows: tuple[Row, ...]
    events: tuple[tuple[str, str, str], ...]  # the latest: when, from whom, and what

    @property
    def speedup(self) -> float:
        return mean_speedup(row.speedup for row in self.rows)


def mean_speedup(speedups: Iterable[float | None]) -> float:
    """Geometric, over all problems. One with no solution keeps its baseline, and counts as 1."""
    return geometric_mean(speedup or 1.0 for speedup in speedups)


def state_of(desk: Desk, problem: int) -> str:
    standing = desk.planner.standings[problem]
    states = {
        "set aside": desk.is_set_aside(problem),
        "at the limit": standing.finished,
        "stalled": standing.has_stalled,
    }
    return next((state for state, holds in states.items() if holds), "open")


def take_snapshot(desk: Desk, phase: str, judges: int) -> Snapshot:
    rows = []
    with desk.lock:
        for problem, target in desk.targets.items():
            standing = desk.planner.standings[problem]
            best = standing.best
            figures = (best.speedup, best.fraction, best.binding_unit) if best else (None, None, None)
            rows.append(Row(target.name, standing.attempts, *figures, tuple(+standing.busy), state_of(desk, problem)))
    events = tuple(desk.ledger.events(_EVENTS))
    return Snapshot(phase, desk.seconds, desk.spent, desk.plan.settings.budget, judges, tuple(rows), events)
