"""The planner chooses the problem and the direction of each turn.

Its state depends only on the scores that it has observed, so replaying the ledger restores it.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from warpsmith.judge import Status
from warpsmith.optimizer.ledger import Score
from warpsmith.optimizer.task import Task

_SOURCE_CHARACTERS = 8_000
_RECENT_ATTEMPTS = 10

# Gains and gaps are logarithms of ratios of time, since the aim is a geometric mean.
_NOISE = 0.02  # a smaller gain is taken for noise
_MAX_GAP = 3.0  # twenty times too slow; a wider gap more likely means that the limit is unreachable
_UNKNOWN_GAP = 1.5
_FIRST_GAIN = 0.1  # the share of the gap that a worker's first attempt is expected to close
_DECAY_POWER = 1.5  # that expectation falls as this power of the worker's attempts
_GAIN_MOMENTUM = 0.7  # what is left of a gain after each later attempt
_AT_THE_LIMIT = 0.95
_PATIENCE = 8  # attempts with no gain, after which a problem has stalled
_LESSONS = 5


@dataclass(frozen=True)
class Direction:
    """A kind of change that the planner can tell a worker to try."""

    name: str
    text: str
    units: tuple[str, ...] = ()  # it helps most where one of these binds
    languages: tuple[str, ...] = ("cuda", "cute", "triton", "cpp")


FIRST = Direction("first kernel", "Nothing has passed yet. Write a plain kernel that is right, then make it fast.")
TUNE = Direction("tune", "Keep the kernel, and search over its knobs.")
COMBINE = Direction("combine", "Two good attempts differ. Find what makes each one fast, and write a kernel with both.")
DIRECTIONS = (
    Direction(
        "vectorise",
        "Move data in the widest aligned pieces, with neighbouring lanes on neighbouring addresses, "
        "and do the arithmetic on packed values.",
        ("memory", "vector", "special"),
    ),
    Direction(
        "tile",
        "Change the tiling: how much one block or thread owns, and in what order, "
        "so that a value is fetched once and every processor has work.",
        ("matrix", "vector"),
    ),
    Direction(
        "fuse",
        "Merge passes and launches, so that each input is read once and no intermediate value reaches memory.",
        ("memory",),
    ),
    Direction(
        "pipeline",
        "Overlap loading with arithmetic: fetch the next tiles while this one is used, and keep more loads in flight.",
        ("memory", "matrix"),
    ),
    Direction(
        "ptx",
        "Use inline PTX for what the compiler will not emit: mma or wgmma, ldmatrix, asynchronous copies, "
        "cache hints, approximate special functions.",
        ("matrix", "special"),
        ("cuda",),
    ),
    COMBINE,
)


def planner_prompt(task: Task, reference: str) -> str:
    """The prompt that asks the planner's model to improve on the rule-based direction in `task`."""
    best = task.best.proposal.solution if task.best else None
    recent = task.history[-_RECENT_ATTEMPTS:]
    sections = {
        "The rules": task.body,
        f"The problem, {task.name}, on {task.device}": reference,
        "The best kernel so far": best and task.best and f"{task.best.outcome}\n{best.files[best.entry_file]}",
        "The latest attempts": "\n".join(f"{one.direction}; {one.proposal.note}; {one.outcome}" for one in recent),
        "What paid on other problems": "\n".join(task.lessons),
        "What a simple rule would say": task.direction,
    }
    request = (
        f"You direct engineers who make kernels faster. One is about to work on this problem in {task.language}. "
        "In at most five sentences, tell them the one change most likely to pay, and why. Write no code."
    )
    return "\n\n".join([request, *(f"# {k}\n\n{v[:_SOURCE_CHARACTERS]}" for k, v in sections.items() if v)])


@dataclass
class ProblemState:
    """The progress on one problem."""

    spent: Counter[str] = field(default_factory=Counter)  # each worker's attempts
    best: Score | None = None
    recent_gain: float = 0.0  # a moving average over the attempts
    stalled: Counter[str] = field(default_factory=Counter)  # each worker's tries since anyone's last gain
    tried: Counter[str] = field(default_factory=Counter)  # each direction's tries since the last gain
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
        return min(max(-math.log(self.fraction), _NOISE), _MAX_GAP) if self.fraction else _UNKNOWN_GAP

    @property
    def has_stalled(self) -> bool:
        return self.stalled.total() >= _PATIENCE

    @property
    def finished(self) -> bool:
        """Whether it is near the limit and has stalled.

        Both are needed, since a measured ceiling can be a little low.
        """
        return (self.fraction or 0) >= _AT_THE_LIMIT and self.has_stalled


class Planner:
    def __init__(self) -> None:
        self.states: defaultdict[int, ProblemState] = defaultdict(ProblemState)
        self._tries: Counter[str] = Counter()  # of each direction, on all problems
        self._gains: Counter[str] = Counter()

    def observe(self, score: Score) -> bool:
        """Record an attempt. Returns whether it is a gain or the problem's first pass."""
        state, speedup = self.states[score.problem], score.speedup if score.status == Status.PASSED else None
        before = state.best.speedup if state.best else None
        gain = max(0.0, math.log(speedup / before)) if speedup and before else 0.0
        if speedup and (gain or not before):
            state.best = score
        state.spent[score.worker] += 1
        state.recent_gain = _GAIN_MOMENTUM * state.recent_gain + (1 - _GAIN_MOMENTUM) * (gain if gain > _NOISE else 0)
        self._tries[score.direction] += 1
        if not (gain > _NOISE or (speedup and not before)):
            self.observe_nothing(score.problem, score.worker, score.direction)
            return False
        state.stalled.clear()
        state.tried.clear()
        self._gains[score.direction] += 1
        if gain > (state.lesson[0] if state.lesson else 0):
            state.lesson = gain, score
        return True

    def observe_nothing(self, problem: int, worker: str, direction: str) -> None:
        self.states[problem].stalled[worker] += 1
        self.states[problem].tried[direction] += 1

    def rank(self, problems: Iterable[int], worker: str) -> list[int]:
        """Sort problems by priority. Copies of a worker spread out, and every problem gets a first attempt."""

        def priority(problem: int) -> tuple[int, bool, float]:
            state = self.states[problem]
            return state.busy[worker], state.attempts + state.stalled[worker] > 0, -_expected_gain(state, worker)

        return sorted((problem for problem in problems if not self.states[problem].finished), key=priority)

    def direct(self, problem: int, language: str, *, can_combine: bool) -> Direction:
        """Choose a direction that suits the bottleneck, has paid on any problem, and is little tried on this one."""
        state = self.states[problem]
        if not state.best:
            return FIRST
        unit = (state.best.binding_unit or "").partition(" ")[0]

        def worth(direction: Direction) -> float:
            success = (1 + self._gains[direction.name]) / (4 + self._tries[direction.name])
            return success * (2 if unit in direction.units else 1) / (1 + state.tried[direction.name])

        usable = [one for one in DIRECTIONS if language in one.languages and (can_combine or one is not COMBINE)]
        return max(usable, key=worth)

    def lessons(self, problem: int, names: dict[int, str]) -> tuple[str, ...]:
        """Describe the largest gains on the other problems in `names`, starting with those of the same bottleneck."""
        known = [lesson for other in names if other != problem and (lesson := self.states[other].lesson)]
        known.sort(key=lambda lesson: (self._alike(problem, lesson[1]), lesson[0]), reverse=True)
        return tuple(
            f"{names[score.problem]} (bound by {score.binding_unit or 'an unknown unit'}) became "
            f"{math.exp(gain):.2f}× as fast by '{score.direction}': {score.note or score.defines}"
            for gain, score in known[:_LESSONS]
        )

    def hints(self, problem: int, names: dict[int, str]) -> tuple[dict[str, Any], ...]:
        """The knobs that the largest gains came from, in the same order."""
        gained = [
            (self._alike(problem, state.best), state.lesson[0], state.best.defines)
            for other in names
            if other != problem and (state := self.states[other]).lesson and state.best
        ]
        distinct = dict.fromkeys(defines for _, _, defines in sorted(gained, reverse=True) if defines != "{}")
        return tuple(map(json.loads, list(distinct)[:_LESSONS]))

    def _alike(self, problem: int, score: Score) -> bool:
        best = self.states[problem].best
        return best is not None and best.binding_unit == score.binding_unit


def _expected_gain(state: ProblemState, worker: str) -> float:
    """The gain to expect of one more attempt. Others' failures say little of this worker's chances.

    Every attempt uses up some of the easy gains, and a miss since the last gain counts twice. Misses alone would be
    a poor guide: a search often has several before it gains, and a new best makes the next one harder.
    """
    expected = _FIRST_GAIN * state.gap + min(state.recent_gain, state.gap)
    effort = 1 + state.spent[worker] + state.stalled[worker]
    return expected / math.pow(effort, _DECAY_POWER) / (1 + state.busy.total())
