"""The planner is a bandit over problems, workers and parents. It seeks the most gain for the cost.

Only duels that were won count as gains. Gains and gaps are logarithms of ratios of time, since the aim is a geometric
mean. The planner's state depends only on the scores that it has observed, so replaying the ledger restores it.
tests/optimizer/experiments/replay.py measures what each of its terms is worth.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean

from warpsmith.judge import Status
from warpsmith.optimizer.directions import COMBINE, DIRECTIONS, FIRST, Direction
from warpsmith.optimizer.ledger import Score

_MAX_GAP = 3.0  # twenty times too slow; a wider gap more likely means that the limit is unreachable
_UNKNOWN_GAP = 1.5
_ROOM_AT_THE_LIMIT = 0.5  # the limit is an estimate, and a poor one for inputs that stay in a cache
_FIRST_GAIN = 0.4  # the share of the room that a worker's first attempt is expected to take
_GAIN_MOMENTUM = 0.7  # what is left of a gain after each later attempt
_SKILL_WEIGHT = 0.5  # the gain after which a worker's record counts as much as the guess that it is average
_OPTIMISM = 0.5  # how far behind the leader a kernel that nobody has built on is still worth a turn, at most
_BUSY_MISSES = 4  # a turn in progress on a parent counts as this many attempts that failed to improve it
_AT_THE_LIMIT = 0.95
_PATIENCE = 8  # attempts with no gain, after which a problem has stalled


@dataclass
class Arm:
    """One worker's record on one problem."""

    attempts: int = 0
    wasted: int = 0  # turns that ended with no attempt
    busy: int = 0  # turns in progress
    seconds: float = 0.0


@dataclass
class Kernel:
    """One distinct source in a problem's archive."""

    best: Score  # of the attempts at it, with any values of its knobs
    misses: int = 0  # other kernels that were written from it and gained nothing, since the last that did
    busy: int = 0


@dataclass
class ProblemState:
    """The progress on one problem."""

    arms: defaultdict[str, Arm] = field(default_factory=lambda: defaultdict(Arm))
    kernels: dict[str, Kernel] = field(default_factory=dict)  # those that have passed, by their keys
    kernel_of: dict[int, str] = field(default_factory=dict)  # the key of each attempt that passed
    best: Score | None = None  # the leader
    misses: int = 0  # attempts and wasted turns since the last gain
    recent_gain: float = 0.0  # a moving average over the attempts
    tried: Counter[str] = field(default_factory=Counter)  # each direction's tries since the last gain

    @property
    def attempts(self) -> int:
        return sum(arm.attempts for arm in self.arms.values())

    @property
    def fraction(self) -> float | None:
        return self.best.fraction if self.best else None

    @property
    def gap(self) -> float:
        return min(max(-math.log(self.fraction), 0), _MAX_GAP) if self.fraction else _UNKNOWN_GAP

    @property
    def has_stalled(self) -> bool:
        return self.misses >= _PATIENCE

    @property
    def finished(self) -> bool:
        """Whether it is near the limit and has stalled.

        Both are needed, since a measured ceiling can be a little low.
        """
        return (self.fraction or 0) >= _AT_THE_LIMIT and self.has_stalled

    def archive(self) -> list[Kernel]:
        """The kernels, fastest first. The leader's comes before any that only looked faster."""
        leader = self.best and self.best.kernel
        return sorted(self.kernels.values(), key=lambda one: (one.best.kernel != leader, -(one.best.speedup or 0)))


class Planner:
    def __init__(self) -> None:
        self.states: defaultdict[int, ProblemState] = defaultdict(ProblemState)
        self.shares: Mapping[int, float] = {}  # of a model's time
        self._tries: Counter[str] = Counter()  # of each direction, on all problems
        self._wins: Counter[str] = Counter()
        self._workers: defaultdict[str, Arm] = defaultdict(Arm)  # over all problems
        self._promised: defaultdict[str, float] = defaultdict(float)  # the gains that were expected of each worker
        self._gained: defaultdict[str, float] = defaultdict(float)

    def observe(self, score: Score) -> None:
        """Record an attempt, with its duel if it won one."""
        state = self.states[score.problem]
        arm = state.arms[score.worker]
        if state.best:
            self._promised[score.worker] += self._expected(state, arm)
        for record in (arm, self._workers[score.worker]):
            record.attempts += 1
            record.seconds += score.cost
        state.recent_gain *= _GAIN_MOMENTUM
        self._tries[score.direction] += 1
        state.misses += 1
        state.tried[score.direction] += 1
        if (
            parent := state.kernels.get(state.kernel_of.get(score.parent or 0, ""))
        ) and score.kernel != parent.best.kernel:
            parent.misses += 1
        if score.status == Status.PASSED and score.speedup:
            state.kernel_of[score.number] = score.kernel
            kernel = state.kernels.setdefault(score.kernel, Kernel(score))
            if not kernel.best.lead and not score.same_as and score.speedup > (kernel.best.speedup or 0):
                kernel.best = score
        if score.lead and score.lead > ((state.best and state.best.lead) or 0):  # duels need not end in order
            self.follow(score.problem, score)

    def follow(self, problem: int, leader: Score | None) -> None:
        """Record who leads now. It is a gain if the leader won a duel since the last one did."""
        state = self.states[problem]
        before, state.best = state.best, leader
        if before and (not leader or (leader.lead or 0) < (before.lead or 0)):  # it failed when it was judged again
            state.kernels.pop(before.kernel, None)
        if leader:
            state.kernels.setdefault(leader.kernel, Kernel(leader)).best = leader
        if not leader or (before and (leader.lead or 0) <= (before.lead or 0)):
            return
        gain = math.log(leader.gain or 1)
        state.recent_gain += (1 - _GAIN_MOMENTUM) * gain
        state.tried.clear()
        state.misses = 0
        if parent := state.kernels.get(state.kernel_of.get(leader.parent or 0, "")):
            parent.misses = 0
        self._gained[leader.worker] += gain
        self._wins[leader.direction] += 1

    def observe_nothing(self, problem: int, worker: str, direction: str) -> None:
        state = self.states[problem]
        state.arms[worker].wasted += 1
        state.misses += 1
        state.tried[direction] += 1

    def rank(self, problems: Iterable[int], worker: str, *, by_time: bool = False) -> list[int]:
        """Sort problems by priority. Copies of a worker spread out, and every problem gets a first attempt."""

        def priority(problem: int) -> tuple[int, bool, float]:
            state = self.states[problem]
            arm = state.arms[worker]
            return arm.busy, state.attempts + arm.wasted > 0, -self.worth(problem, worker, by_time=by_time)

        return sorted((problem for problem in problems if not self.states[problem].finished), key=priority)

    def worth(self, problem: int, worker: str, *, by_time: bool = False) -> float:
        """The gain to expect of this worker on this problem: for one attempt, or `by_time` for one second."""
        state = self.states[problem]
        arm, overall = state.arms[worker], self._workers[worker]
        skill = (_SKILL_WEIGHT + self._gained[worker]) / (_SKILL_WEIGHT + self._promised[worker])
        crowd = 1 + sum(other.busy for other in state.arms.values())
        usual = (overall.seconds + 1) / (overall.attempts + 1)
        cost = (arm.seconds + usual) / (arm.attempts + 1) if by_time else 1
        return self._weight(problem) * skill * self._expected(state, arm) / crowd / cost

    def parent(self, problem: int) -> Kernel | None:
        """The kernel to build on: the leader's, until enough work on it has failed that a slower one promises more."""
        state = self.states[problem]
        if not state.best or not state.best.speedup:
            return None
        leading = state.best.speedup

        def promise(kernel: Kernel) -> float:
            behind = min(0.0, math.log((kernel.best.speedup or leading) / leading))
            return behind + _OPTIMISM / math.sqrt(1 + kernel.misses + _BUSY_MISSES * kernel.busy)

        return max(state.archive(), key=promise)

    def direct(self, problem: int, language: str, *, can_combine: bool) -> Direction:
        """Choose a direction that suits the bottleneck, has paid on any problem, and is little tried on this one."""
        state = self.states[problem]
        if not state.best:
            return FIRST
        unit = (state.best.binding_unit or "").partition(" ")[0]

        def worth(direction: Direction) -> float:
            success = (1 + self._wins[direction.name]) / (4 + self._tries[direction.name])
            return success * (2 if unit in direction.units else 1) / (1 + state.tried[direction.name])

        usable = [one for one in DIRECTIONS if language in one.languages and (can_combine or one is not COMBINE)]
        return max(usable, key=worth)

    def _weight(self, problem: int) -> float:
        """How much a gain here matters: the share of the model's time that the problem still takes."""
        if not self.shares:
            return 1.0
        best = self.states[problem].best
        return (self.shares.get(problem) or fmean(self.shares.values())) / max(1.0, (best and best.speedup) or 1.0)

    def _expected(self, state: ProblemState, arm: Arm) -> float:
        """The gain to expect of one more attempt. Others' failures say little of this worker's chances.

        Misses are a poor guide: in a search, the next setting is as likely to gain after several as after none.
        """
        effort = 1 + arm.attempts + arm.wasted
        return (_FIRST_GAIN * self._room(state) + self._momentum(state)) / effort**2

    def _room(self, state: ProblemState) -> float:
        return state.gap + _ROOM_AT_THE_LIMIT

    def _momentum(self, state: ProblemState) -> float:
        return min(state.recent_gain, state.gap)
