"""Where the next attempt should go. It knows only the scores that it is shown, so a ledger's replay restores it."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warpsmith.judge import Status
from warpsmith.optimizer.directions import COMBINE, DIRECTIONS, FIRST, Direction
from warpsmith.optimizer.ledger import Score

# Gains and gaps are logarithms of ratios of time, since the aim is a geometric mean.
_NOISE = 0.02  # a smaller gain is no news
_WIDEST_GAP = 3.0  # twenty times too slow: any further says more about the limit than about the kernel
_UNKNOWN_GAP = 1.5
_HOPE = 0.1  # the share of the gap that a worker's first attempt is expected to close
_FADING = 1.5  # the power of its attempts by which that expectation falls
_MEMORY = 0.7  # what is left of a gain after each later attempt
_AT_THE_LIMIT = 0.95
_PATIENCE = 8  # attempts with no gain, after which a problem has stalled
_LESSONS = 5


@dataclass
class Standing:
    """How one problem is going."""

    spent: Counter[str] = field(default_factory=Counter)  # each worker's attempts
    best: Score | None = None
    recent_gain: float = 0.0  # for each attempt
    stalled: Counter[str] = field(default_factory=Counter)  # each worker's tries since anyone's last gain
    tried: Counter[str] = field(default_factory=Counter)  # each direction's, likewise
    busy: Counter[str] = field(default_factory=Counter)  # the turns that each worker has on it now
    lesson: tuple[float, Score] | None = None  # its largest gain

    @property
    def attempts(self) -> int:
        return self.spent.total()

    @property
    def fraction(self) -> float | None:
        return self.best.fraction if self.best else None

    @property
    def gap(self) -> float:
        return min(max(-math.log(self.fraction), _NOISE), _WIDEST_GAP) if self.fraction else _UNKNOWN_GAP

    @property
    def has_stalled(self) -> bool:
        return self.stalled.total() >= _PATIENCE

    @property
    def finished(self) -> bool:
        """A measured ceiling can be a little low, so a problem must also have stopped gaining."""
        return (self.fraction or 0) >= _AT_THE_LIMIT and self.has_stalled


class Planner:
    def __init__(self) -> None:
        self.standings: defaultdict[int, Standing] = defaultdict(Standing)
        self._tries: Counter[str] = Counter()  # of each direction, on all problems
        self._gains: Counter[str] = Counter()

    def observe(self, score: Score) -> bool:
        """Whether it is a gain, or the problem's first pass."""
        standing, speedup = self.standings[score.problem], score.speedup if score.status == Status.PASSED else None
        before = standing.best.speedup if standing.best else None
        gain = max(0.0, math.log(speedup / before)) if speedup and before else 0.0
        if speedup and (gain or not before):
            standing.best = score
        standing.spent[score.worker] += 1
        standing.recent_gain = _MEMORY * standing.recent_gain + (1 - _MEMORY) * (gain if gain > _NOISE else 0)
        self._tries[score.direction] += 1
        if not (gain > _NOISE or (speedup and not before)):
            self.observe_nothing(score.problem, score.worker, score.direction)
            return False
        standing.stalled.clear()
        standing.tried.clear()
        self._gains[score.direction] += 1
        if gain > (standing.lesson[0] if standing.lesson else 0):
            standing.lesson = gain, score
        return True

    def observe_nothing(self, problem: int, worker: str, direction: str) -> None:
        self.standings[problem].stalled[worker] += 1
        self.standings[problem].tried[direction] += 1

    def rank(self, problems: Iterable[int], worker: str) -> list[int]:
        """Most deserving first. Copies of a worker spread out, and every problem gets a first attempt."""

        def order(problem: int) -> tuple[int, bool, float]:
            standing = self.standings[problem]
            return standing.busy[worker], standing.attempts + standing.stalled[worker] > 0, -_promise(standing, worker)

        return sorted((problem for problem in problems if not self.standings[problem].finished), key=order)

    def direct(self, problem: int, language: str, *, can_combine: bool) -> Direction:
        """What suits the unit that binds, has paid on any problem, and has not been worn out on this one."""
        standing = self.standings[problem]
        if not standing.best:
            return FIRST
        unit = (standing.best.binding_unit or "").partition(" ")[0]

        def worth(direction: Direction) -> float:
            success = (1 + self._gains[direction.name]) / (4 + self._tries[direction.name])
            return success * (2 if unit in direction.units else 1) / (1 + standing.tried[direction.name])

        usable = [one for one in DIRECTIONS if language in one.languages and (can_combine or one is not COMBINE)]
        return max(usable, key=worth)

    def lessons(self, problem: int, names: dict[int, str]) -> tuple[str, ...]:
        """The largest gains on the other problems in `names`; first on those that the same unit binds."""
        known = [lesson for other in names if other != problem and (lesson := self.standings[other].lesson)]
        known.sort(key=lambda lesson: (self._alike(problem, lesson[1]), lesson[0]), reverse=True)
        return tuple(
            f"{names[score.problem]} (bound by {score.binding_unit or 'an unknown unit'}) became "
            f"{math.exp(gain):.2f}× as fast by '{score.direction}': {score.note or score.defines}"
            for gain, score in known[:_LESSONS]
        )

    def hints(self, problem: int, names: dict[int, str]) -> tuple[dict[str, Any], ...]:
        """The knobs that the largest gains came from, in the same order."""
        gained = [
            (self._alike(problem, standing.best), standing.lesson[0], standing.best.defines)
            for other in names
            if other != problem and (standing := self.standings[other]).lesson and standing.best
        ]
        distinct = dict.fromkeys(defines for _, _, defines in sorted(gained, reverse=True) if defines != "{}")
        return tuple(map(json.loads, list(distinct)[:_LESSONS]))

    def _alike(self, problem: int, score: Score) -> bool:
        best = self.standings[problem].best
        return best is not None and best.binding_unit == score.binding_unit


def _promise(standing: Standing, worker: str) -> float:
    """The gain to expect of one more attempt. Others' failures say little of this worker's chances.

    Every attempt uses up some of the easy gains, and a miss since the last gain counts twice. Misses alone would be
    a poor guide: a search often has several before it gains, and a new best makes the next one harder.
    """
    hope = _HOPE * standing.gap + min(standing.recent_gain, standing.gap)
    effort = 1 + standing.spent[worker] + standing.stalled[worker]
    return hope / math.pow(effort, _FADING) / (1 + standing.busy.total())
