"""A snapshot of a running job, for the live display."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import geometric_mean

from warpsmith.optimizer.coordinator import Coordinator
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
    """The geometric mean over all problems. A problem with no solution counts as 1."""
    return geometric_mean(speedup or 1.0 for speedup in speedups)


def state_of(coordinator: Coordinator, problem: int) -> str:
    state = coordinator.planner.states[problem]
    labels = {
        "set aside": coordinator.contest.is_set_aside(problem),
        "at the limit": state.finished,
        "stalled": state.has_stalled,
    }
    return next((label for label, holds in labels.items() if holds), "open")


def take_snapshot(coordinator: Coordinator, phase: str, judges: int) -> Snapshot:
    rows = []
    with coordinator.lock:
        for problem, target in coordinator.targets.items():
            state = coordinator.planner.states[problem]
            best = state.best
            figures = (best.speedup, best.fraction, best.binding_unit) if best else (None, None, None)
            busy = tuple(worker for worker, arm in state.arms.items() if arm.busy)
            rows.append(Row(target.name, state.attempts, *figures, busy, state_of(coordinator, problem)))
    events = tuple(coordinator.ledger.events(_EVENTS))
    return Snapshot(
        phase, coordinator.seconds, coordinator.spent, coordinator.plan.settings.budget, judges, tuple(rows), events
    )
