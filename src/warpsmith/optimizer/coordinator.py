"""The coordinator hands out turns, enters their proposals in the contest, and keeps the budget. It is thread-safe."""

import functools
import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass, field, replace

from warpsmith.judge.solution import reference_solution
from warpsmith.optimizer.archive import Lessons, most_similar
from warpsmith.optimizer.contest import Contest
from warpsmith.optimizer.directions import COMBINE, JOIN, TUNE, Direction
from warpsmith.optimizer.dispatch import dispatcher
from warpsmith.optimizer.evaluator import EvaluatorPool
from warpsmith.optimizer.identity import kernel_key, valid_knobs
from warpsmith.optimizer.ledger import Ledger, Score
from warpsmith.optimizer.plan import Plan
from warpsmith.optimizer.planner import Kernel, Planner
from warpsmith.optimizer.settings import SearchSettings, WorkerSettings
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import (
    DISPATCH,
    FREE_WORKERS,
    KNOB_SEARCH,
    Lesson,
    Outcome,
    Proposal,
    Task,
    TurnOver,
    Worker,
    WorkloadResult,
    is_search,
)

# A short turn lets the planner rebalance; a long one lets a worker learn from its verdicts.
_TURN_ATTEMPTS = {"search": 1, "model": 4, "command": 12}
_HISTORY, _ARCHIVE, _NOTES = 1000, 5, 4  # how many of each a task gets
_OUTCLASSED = 4  # a worker waits while another expects this many times as much of the attempts that both want
_WORTH_TUNING = 0.5  # of the leader's speed


@dataclass
class Turn:
    """One worker's assignment to one problem, for a few attempts."""

    worker: str
    problem: int
    target: Target
    direction: Direction
    task: Task
    kernel: Kernel | None = None  # that it starts from
    parent: int | None = None  # of its next attempt
    submitted: int = 0
    since: float = field(default_factory=time.monotonic)  # when the work on its next attempt began


class Coordinator:
    def __init__(self, plan: Plan, ledger: Ledger, pool: EvaluatorPool, planner: Planner) -> None:
        self.ledger, self.planner, self.contest = ledger, planner, Contest(ledger, pool)
        self.lock = threading.Lock()  # guards the planner and the counts
        self.spent = self.in_flight = 0  # attempts, of which `spent` leaves out the free ones
        self.changes = 0  # grows whenever a worker that had nothing to do may have something
        self._promised = self._turns = 0  # the attempts in flight that are not free, and the turns so far
        self._open: list[Turn] = []
        self._tokens: Counter[str] = Counter()
        self._exhausted: set[tuple[int, str]] = set()
        self._untuned: dict[tuple[int, str], int] = {}  # new kernels, with the free trials that each has had
        self._lessons, self._sheet = Lessons(ledger), ""
        self._baselines: dict[int, tuple[WorkloadResult, ...]] = {}
        for score in ledger.scores():
            self._count(score)
        self._origin = time.monotonic() - ledger.seconds
        self._stopped: float | None = None
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        targets = {self.ledger.problem(target.name, target.identity): target for target in plan.targets.values()}
        shares = {key: plan.settings.shares.get(target.name) for key, target in targets.items()}
        with self.lock:
            self.plan, self.targets = plan, targets
            self.planner.shares = {key: share for key, share in shares.items() if share}
            self._exhausted.clear()
            self.contest.forgive()
        for problem in targets:
            self._follow(problem)

    @property
    def seconds(self) -> float:
        return (self._stopped or time.monotonic()) - self._origin

    def stop_clock(self) -> None:
        self._stopped = time.monotonic()
        self.ledger.seconds = self.seconds

    @property
    def seconds_left(self) -> float | None:
        minutes = self.plan.settings.budget.minutes
        return None if minutes is None else max(0.0, 60 * minutes - self.seconds)

    def has_budget(self, promised: int = 0) -> bool:
        attempts = self.plan.settings.budget.attempts
        return self.seconds_left != 0 and (attempts is None or self.spent + promised < attempts)

    def has_work(self) -> bool:
        """Whether the job should go on. The search of new kernels' knobs needs time, but no attempts."""
        with self.lock:
            return self.has_budget() or (self.seconds_left != 0 and self._next_to_tune() is not None)

    def open_turn(self, label: str, settings: WorkerSettings, worker: Worker) -> Turn | None:
        """Assign a problem to a worker. Returns None if there is nothing for it now."""
        with self.lock:
            turn = self._tuning_turn() if label == KNOB_SEARCH else self._planned_turn(label, settings, worker)
            if turn:
                self._occupy(turn, 1)
                self._open.append(turn)
            return turn

    def turn_on(self, problem: int, label: str, settings: WorkerSettings) -> Turn:
        """A turn on a given problem, which is not the planner's to schedule."""
        with self.lock:
            return self._make_turn(label, settings, problem)

    def brief(self, turn: Turn) -> None:
        """Add what only the judge can tell a model or an agent: the device's sheet and the baseline's time."""
        target, problem = turn.target, turn.problem
        baseline = Proposal(target.baseline or reference_solution(target.problem))
        self._sheet = self._sheet or self.contest.evaluate(problem, target, baseline, "sheet").log
        known = turn.task.best.outcome.workloads if turn.task.best else ()
        if not known and problem not in self._baselines:
            exempt = replace(target, libraries=True)
            self._baselines[problem] = self.contest.evaluate(problem, exempt, baseline, "judge").workloads
        turn.task = replace(turn.task, sheet=self._sheet, baseline=known or self._baselines[problem])

    def submit(self, turn: Turn, proposal: Proposal) -> Outcome:
        """Enter one attempt of a turn, if the turn and the budget allow it."""
        charged = turn.worker not in FREE_WORKERS
        with self.lock:
            if turn.submitted >= turn.task.attempts or turn.problem not in self.targets:
                raise TurnOver
            if not (self.has_budget(self._promised) if charged else self.seconds_left != 0):
                raise TurnOver
            self.in_flight += 1
            self._promised += charged
        try:
            return self.enter(turn, proposal)
        finally:
            with self.lock:
                self.in_flight -= 1
                self._promised -= charged
                self.changes += 1

    def enter(self, turn: Turn, proposal: Proposal) -> Outcome:
        """Judge a proposal, record it, and let it challenge the leader."""
        outcome, same = self.contest.judge(turn.problem, turn.target, proposal)
        with self.lock:
            tuned = self.planner.states[turn.problem].kernels.get(kernel_key(proposal.solution))
        score = self.ledger.record(
            *(turn.problem, turn.worker, turn.direction.name, proposal, outcome),
            parent=tuned.best.number if tuned else turn.parent,
            same_as=same,
            cost=time.monotonic() - turn.since,
        )
        turn.submitted += 1
        try:
            if outcome.passed and not same:
                outcome = replace(outcome, standing=self.contest.challenge(turn.target, score))
        finally:
            score = self.ledger.score(score.number)
            with self.lock:
                self._count(score)
            self._follow(turn.problem)
        turn.since, turn.parent = time.monotonic(), score.number if score.lead else turn.parent
        if score.status != outcome.status:  # it failed in its duel
            outcome = self.ledger.attempt(score.number).outcome
        return replace(outcome, attempt=score.number, leads=bool(score.lead))

    def close_turn(self, turn: Turn, *, exhausted: bool, wasted: bool) -> None:
        with self.lock:
            self._occupy(turn, -1)
            self._open = [other for other in self._open if other is not turn]
            self.changes += 1
            if turn.worker == KNOB_SEARCH:
                if turn.kernel and (exhausted or wasted):
                    self._untuned.pop((turn.problem, turn.kernel.best.kernel), None)
            elif exhausted:
                self._exhausted.add((turn.problem, turn.worker))
            elif wasted:
                self.planner.observe_nothing(turn.problem, turn.worker, turn.direction.name)

    def settle(self, problem: int, target: Target) -> None:
        """Hold the duels that are due, try a dispatcher if different kernels win different sizes, and confirm."""
        follow = functools.partial(self._follow, problem)
        self.contest.settle(problem, target, follow)
        if (joined := dispatcher(self.ledger, problem, target)) and not self.ledger.has_code(problem, joined[0]):
            task = self.plan.bare_task(target, SearchSettings())
            self.enter(Turn(DISPATCH, problem, target, JOIN, task, parent=joined[1]), joined[0])
            self.contest.settle(problem, target, follow)

    def lessons(self) -> dict[int, Lesson]:
        with self.lock:
            return self._own_lessons()

    def _own_lessons(self) -> dict[int, Lesson]:
        return self._lessons.of({key: self.planner.states[key].best for key in self.targets}, self.targets)

    def _follow(self, problem: int) -> None:
        """Tell the planner who leads. A new leader gives every worker something new to try."""
        with self.lock:
            leader, before = self.ledger.leader(problem), self.planner.states[problem].best
            self.planner.follow(problem, leader)
            if leader != before:
                self._reopen(problem)

    def _reopen(self, problem: int) -> None:
        self._exhausted = {pair for pair in self._exhausted if pair[0] != problem}
        self.changes += 1

    def _count(self, score: Score) -> None:
        state, key = self.planner.states[score.problem], (score.problem, score.kernel)
        is_new = score.kernel not in state.kernels or state.kernels[score.kernel].best.number == score.number
        self.spent += score.worker not in FREE_WORKERS
        self._tokens[score.worker] += score.tokens
        self.planner.observe(score)
        if score.lead:
            self._reopen(score.problem)
        if is_new and score.kernel in state.kernels and not is_search(score.worker):
            self._untuned[key] = 0
        elif score.worker == KNOB_SEARCH and key in self._untuned:
            self._untuned[key] += 1

    def _occupy(self, turn: Turn, change: int) -> None:
        self.planner.states[turn.problem].arms[turn.worker].busy += change
        if turn.kernel and turn.worker != KNOB_SEARCH:
            turn.kernel.busy += change

    def _planned_turn(self, label: str, settings: WorkerSettings, worker: Worker) -> Turn | None:
        if not self.has_budget(self._promised):
            return None
        by_time = self._time_is_scarcer()
        left = (key for key in self.targets if (key, label) not in self._exhausted)
        for problem in self.planner.rank(left, label, by_time=by_time):
            target = self.targets[problem]
            usable = target.is_for(settings.kind) and not self.contest.is_set_aside(problem)
            if usable and worker.accepts(self.plan.bare_task(target, settings)):
                if not by_time and self._is_outclassed(problem, label):
                    return None
                return self._make_turn(label, settings, problem)
        return None

    def _time_is_scarcer(self) -> bool:
        """Whether the budget's minutes will run out before its attempts, at the pace so far."""
        budget = self.plan.settings.budget
        if budget.minutes is None or budget.attempts is None:
            return budget.attempts is None
        return self.seconds / (60 * budget.minutes) > self.spent / budget.attempts

    def _is_outclassed(self, problem: int, label: str) -> bool:
        """Whether attempts are better left to a worker that is at work now. A quick search would use them all."""
        rivals = (turn for turn in self._open if turn.worker not in (label, KNOB_SEARCH))
        best = max((self.planner.worth(turn.problem, turn.worker) for turn in rivals), default=0.0)
        return self.planner.states[problem].attempts > 0 and best > _OUTCLASSED * self.planner.worth(problem, label)

    def _next_to_tune(self) -> tuple[int, Kernel] | None:
        """The newest kernel by a model or an agent whose knobs are still owed trials."""
        for (problem, key), trials in reversed(list(self._untuned.items())):
            state = self.planner.states[problem]
            kernel, wanted = state.kernels.get(key), problem in self.targets and not self.contest.is_set_aside(problem)
            if wanted and kernel and state.best and trials < self.plan.settings.knob_trials:
                near = (kernel.best.speedup or 0) >= _WORTH_TUNING * (state.best.speedup or 0)
                if near and valid_knobs(self.ledger.attempt(kernel.best.number).proposal.solution):
                    return problem, kernel
            del self._untuned[problem, key]
        return None

    def _tuning_turn(self) -> Turn | None:
        if self.seconds_left == 0 or not (found := self._next_to_tune()):
            return None
        problem, kernel = found
        turn, attempt = self._make_turn(KNOB_SEARCH, SearchSettings(), problem), self.ledger.attempt(kernel.best.number)
        task = replace(turn.task, starts=(attempt.proposal.solution,), best=None, archive=(), attempts=1)
        return replace(turn, task=task, kernel=kernel)

    def _make_turn(self, label: str, settings: WorkerSettings, problem: int) -> Turn:
        state, target = self.planner.states[problem], self.targets[problem]
        task = self.plan.bare_task(target, settings)
        archive = tuple(self.ledger.attempt(kernel.best.number) for kernel in state.archive()[:_ARCHIVE])
        best = self.ledger.attempt(state.best.number) if state.best else None
        direction, kernel, parent, partner = TUNE, None, None, None
        if settings.kind != "search":
            kernel = self.planner.parent(problem)
            parent = self.ledger.attempt(kernel.best.number) if kernel else None
            partner = next((other for other in archive if parent and other.number != parent.number), None)
            language = task.language or ("cpp" if task.device == "cpu" else "cuda")
            direction = self.planner.direct(problem, language, can_combine=partner is not None)
        lessons = [*(lesson for key, lesson in self._own_lessons().items() if key != problem), *self.plan.lessons]
        attempts, budget = _TURN_ATTEMPTS[settings.kind], self.plan.settings.budget.attempts
        self._turns += 1
        task = replace(
            task,
            direction=direction.text,
            share=self.planner.shares.get(problem),
            lessons=tuple(most_similar(lessons, target.problem.source, best.outcome.binding_unit if best else None)),
            notes=tuple(self.ledger.notes(problem, _NOTES)),
            best=best,
            parent=parent if parent != best else None,
            partner=partner if direction is COMBINE else None,
            archive=archive,
            history=tuple(self.ledger.history(problem, _HISTORY)),
            # They fit the budget, so no model is paid for a kernel that is not judged.
            attempts=attempts if budget is None else min(attempts, budget - self.spent - self._promised),
            seconds_left=self.seconds_left,
            tokens_spent=self._tokens[label],
            seed=zlib.crc32(f"{self.plan.settings.seed} {self.spent} {self._turns}".encode()),
            inspect=functools.partial(self.contest.evaluate, problem, target),
            remember=functools.partial(self.ledger.add_note, problem, label),
        )
        return Turn(label, problem, target, direction, task, kernel, parent.number if parent else None)
