"""The coordinator hands out turns, sends proposals to the evaluators, and keeps the budget. It is thread-safe."""

import threading
import time
import zlib
from collections import Counter
from dataclasses import dataclass, replace

from warpsmith.errors import WarpsmithError
from warpsmith.judge import Status
from warpsmith.optimizer.evaluator import EvalRequest, EvaluatorPool
from warpsmith.optimizer.ledger import Ledger, Score
from warpsmith.optimizer.plan import Plan
from warpsmith.optimizer.planner import COMBINE, TUNE, Direction, Planner
from warpsmith.optimizer.settings import WorkerSettings
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import Attempt, Outcome, Proposal, Task, TurnOver, Worker

# A short turn lets the planner rebalance; a long one lets a worker learn from its verdicts.
_TURN_ATTEMPTS = {"search": 1, "model": 4, "command": 12}
_HISTORY = 1000
_PARTNER_CANDIDATES = 20  # the leaders that are searched for a second kernel to combine
_CONTENDERS = 3  # the most leaders of one problem that are judged again at a time
_FAULTS = 2  # a problem is set aside when its reference or baseline fails this often in a row


@dataclass
class Turn:
    """One worker's assignment to one problem, for a few attempts."""

    worker: str
    problem: int
    target: Target
    direction: Direction
    task: Task
    submitted: int = 0


class Coordinator:
    def __init__(self, plan: Plan, ledger: Ledger, pool: EvaluatorPool, planner: Planner) -> None:
        self.ledger, self.planner, self._pool = ledger, planner, pool
        self.lock = threading.Lock()  # guards the planner and the counts
        self.spent = self.in_flight = 0
        self._turns = 0
        self._tokens: Counter[str] = Counter()
        self._exhausted: set[tuple[int, str]] = set()
        self._faults: Counter[int] = Counter()
        for score in ledger.scores():
            self._count(score)
        self._origin = time.monotonic() - ledger.seconds
        self._stopped: float | None = None
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        targets = {self.ledger.problem(target.name, target.identity): target for target in plan.targets.values()}
        with self.lock:
            self.plan, self.targets = plan, targets
            self._exhausted.clear()
            self._faults.clear()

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

    def _turn_attempts(self, kind: str) -> int:
        """The attempts that a turn may make.

        They fit the budget, so no model is paid for a kernel that is not judged.
        """
        turn, attempts = _TURN_ATTEMPTS[kind], self.plan.settings.budget.attempts
        return turn if attempts is None else min(turn, attempts - self.spent - self.in_flight)

    def has_budget(self, promised: int = 0) -> bool:
        attempts = self.plan.settings.budget.attempts
        return self.seconds_left != 0 and (attempts is None or self.spent + promised < attempts)

    def is_set_aside(self, problem: int) -> bool:
        return self._faults[problem] >= _FAULTS

    def open_turn(self, label: str, settings: WorkerSettings, worker: Worker) -> Turn | None:
        """Assign a problem to a worker. Returns None if there is nothing for it now."""
        with self.lock:
            if not self.has_budget(self.in_flight):
                return None
            left = (key for key in self.targets if (key, label) not in self._exhausted and not self.is_set_aside(key))
            for problem in self.planner.rank(left, label):
                target = self.targets[problem]
                task = replace(self.plan.bare_task(target, settings), tokens_spent=self._tokens[label])
                if target.is_for(settings.kind) and worker.accepts(task):
                    turn = self._make_turn(label, settings, problem, task)
                    self.planner.states[problem].busy[label] += 1
                    return turn
        return None

    def submit(self, turn: Turn, proposal: Proposal) -> Outcome:
        with self.lock:
            if turn.submitted >= turn.task.attempts or turn.problem not in self.targets:
                raise TurnOver
            if not self.has_budget(self.in_flight):
                raise TurnOver
            self.in_flight += 1
        score = None
        try:
            outcome = self._evaluate(turn.problem, turn.target, proposal)
            score = self.ledger.record(turn.problem, turn.worker, turn.direction.name, proposal, outcome)
            turn.submitted += 1
            return outcome
        finally:
            with self.lock:
                self.in_flight -= 1
                if score and self._count(score):  # a new best gives every worker something new to try
                    self._exhausted -= {(turn.problem, label) for label in self.plan.workers}

    def close_turn(self, turn: Turn, *, exhausted: bool, wasted: bool) -> None:
        with self.lock:
            self.planner.states[turn.problem].busy[turn.worker] -= 1
            if exhausted:
                self._exhausted.add((turn.problem, turn.worker))
            elif wasted:
                self.planner.observe_nothing(turn.problem, turn.worker, turn.direction.name)

    def confirm(self, problem: int, target: Target) -> None:
        """Judge the leader again. If that costs it the lead, judge the next."""
        for _ in range(_CONTENDERS):
            leaders = self.ledger.leaders(problem, 1)
            if not leaders or leaders[0].confirmed:
                return
            outcome = self._evaluate(problem, target, self.ledger.attempt(leaders[0].number).proposal)
            self.ledger.confirm(leaders[0].number, outcome)
            with self.lock:
                self.planner.states[problem].best = next(iter(self.ledger.leaders(problem, 1)), None)

    def _evaluate(self, problem: int, target: Target, proposal: Proposal) -> Outcome:
        """Evaluate a proposal. A failure of the reference or baseline ends the turn, and counts as no attempt."""
        try:
            outcome = self._pool.evaluate(EvalRequest(target.problem, proposal, target.baseline, target.libraries))
            if outcome.status is Status.INVALID_REFERENCE:
                raise WarpsmithError(outcome.reason)
        except WarpsmithError as error:
            with self.lock:
                self._faults[problem] += 1
            self.ledger.note_event(target.name, f"set aside: {error}" if self.is_set_aside(problem) else str(error))
            raise TurnOver from None
        with self.lock:
            del self._faults[problem]
        return outcome

    def _count(self, score: Score) -> bool:
        self.spent += 1
        self._tokens[score.worker] += score.tokens
        return self.planner.observe(score)

    def _make_turn(self, label: str, settings: WorkerSettings, problem: int, task: Task) -> Turn:
        leaders = [score.number for score in self.ledger.leaders(problem, _PARTNER_CANDIDATES)]
        best = self.ledger.attempt(leaders[0]) if leaders else None
        direction, partner = TUNE, None
        if settings.kind != "search":
            partner = best and self._partner(best, leaders[1:])
            language = task.language or ("cpp" if task.device == "cpu" else "cuda")
            direction = self.planner.direct(problem, language, can_combine=partner is not None)
        names = {key: target.name for key, target in self.targets.items()}
        self._turns += 1
        task = replace(
            task,
            direction=direction.text,
            lessons=self.planner.lessons(problem, names),
            hints=self.planner.hints(problem, names),
            best=best,
            partner=partner if direction is COMBINE else None,
            history=tuple(self.ledger.history(problem, _HISTORY)),
            attempts=self._turn_attempts(settings.kind),
            seconds_left=self.seconds_left,
            seed=zlib.crc32(f"{self.plan.settings.seed} {self.spent} {self._turns}".encode()),
        )
        return Turn(label, problem, self.targets[problem], direction, task)

    def _partner(self, best: Attempt, candidates: list[int]) -> Attempt | None:
        """The next fastest attempt whose source differs from the best one's."""
        others = map(self.ledger.attempt, candidates)
        return next((other for other in others if other.proposal.solution.files != best.proposal.solution.files), None)
