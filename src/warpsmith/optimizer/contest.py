"""Decides who leads each problem.

Timings that were taken apart differ by chance, and the best of many is mostly luck. So an attempt that looks faster
than the leader only earns a duel: a new timing of the two against each other. It leads if that shows a gain.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from warpsmith.errors import WarpsmithError
from warpsmith.judge import Finding, Status
from warpsmith.optimizer.evaluator import EvalRequest, EvaluatorPool
from warpsmith.optimizer.ledger import Ledger, Score
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import Duel, Mode, Outcome, Proposal, TurnOver, ratio

MIN_GAIN = 1.01  # a smaller one earns no duel, and wins none

_ROUNDS = 6  # the most duels and second judgings of one problem at a time
_FAULTS = 2  # a problem is set aside when its reference or baseline fails this often in a row


class Contest:
    def __init__(self, ledger: Ledger, pool: EvaluatorPool) -> None:
        self._ledger, self._pool = ledger, pool
        self._locks: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)  # one duel of a problem at a time
        self._faults: dict[int, int] = {}

    def is_set_aside(self, problem: int) -> bool:
        return self._faults.get(problem, 0) >= _FAULTS

    def forgive(self) -> None:
        self._faults.clear()

    def evaluate(
        self, problem: int, target: Target, proposal: Proposal, mode: Mode, known: frozenset[str] = frozenset()
    ) -> Outcome:
        """Evaluate a proposal. A failure of the reference or baseline ends the turn, and counts as no attempt."""
        try:
            request = EvalRequest(target.problem, proposal, target.baseline, target.libraries, mode, known)
            if (outcome := self._pool.evaluate(request)).status is Status.INVALID_REFERENCE:
                raise WarpsmithError(outcome.reason)
        except WarpsmithError as error:
            self._faults[problem] = self._faults.get(problem, 0) + 1
            self._ledger.note_event(target.name, f"set aside: {error}" if self.is_set_aside(problem) else str(error))
            raise TurnOver from None
        if mode == "judge":
            self._faults.pop(problem, None)
        return outcome

    def judge(self, problem: int, target: Target, proposal: Proposal) -> tuple[Outcome, int | None]:
        """Judge a proposal, unless an attempt had the same code or binary. Then returns its outcome and number."""
        if not (same := self._ledger.judged_code(problem, proposal)):
            known = self._ledger.judged_binaries(problem)
            outcome = self.evaluate(problem, target, proposal, "judge", frozenset(known))
            if not (same := known.get(outcome.binary)):
                return outcome, None
        standing = f"It is the same program as attempt {same}, so it was not judged again."
        return replace(self._ledger.attempt(same).outcome, standing=standing), same

    def challenge(self, target: Target, challenger: Score) -> str:
        """Let a new attempt that passed take the lead if it can. Returns what happened, in words."""
        with self._locks[challenger.problem]:
            leader = self._ledger.leader(challenger.problem)
            if self._ledger.last_duel(challenger.number) is None:  # `settle` may have found it first
                if leader and (challenger.speedup or 0) <= MIN_GAIN * (leader.speedup or 0):
                    return f"It is no faster than the leader, attempt {leader.number}."
                self._duel(target, challenger, leader)
            return _described(self._ledger.last_duel(challenger.number))

    def settle(self, problem: int, target: Target, changed: Callable[[], None]) -> None:
        """Hold the duels that are due, and judge the leader again. Calls `changed` after each."""
        for turn in range(2 * _ROUNDS):
            with self._locks[problem]:
                leader = self._ledger.leader(problem)
                challenger = self._ledger.challenger(problem, MIN_GAIN * (leader.speedup or 0) if leader else 0)
                if challenger and (turn < _ROUNDS or not leader):
                    self._duel(target, challenger, leader)
                elif leader and not leader.confirmed:
                    self._confirm(target, leader)
                else:
                    return
            changed()

    def _confirm(self, target: Target, leader: Score) -> None:
        proposal = self._ledger.attempt(leader.number).proposal
        self._ledger.confirm(leader.number, self.evaluate(leader.problem, target, proposal, "confirm"))

    def _duel(self, target: Target, challenger: Score, leader: Score | None) -> None:
        if leader is None:
            self._ledger.record_duel(Duel(challenger.number, None, won=True))
            return
        ours, theirs = (self._ledger.attempt(score.number).proposal for score in (challenger, leader))
        request = EvalRequest(target.problem, ours, theirs.solution.with_defines(theirs.defines), target.libraries)
        try:
            outcome = self._pool.evaluate(request)
        except WarpsmithError as error:  # the leader failed as the baseline, perhaps through no fault of its own
            self._ledger.note_event(target.name, f"in a duel with attempt {leader.number}, {error}")
            if not (alone := self.evaluate(leader.problem, target, theirs, "confirm")).passed:
                self._ledger.confirm(leader.number, alone)
                self._duel(target, challenger, self._ledger.leader(challenger.problem))
                return
            outcome = Outcome(status=Status.INVALID_REFERENCE)
        if not outcome.passed and outcome.status is not Status.INVALID_REFERENCE:
            self._ledger.confirm(challenger.number, outcome)
        won = outcome.is_faster and (outcome.speedup or 0) > MIN_GAIN
        finding = outcome.finding or Finding.INCONCLUSIVE
        self._ledger.record_duel(
            Duel(challenger.number, leader.number, won, outcome.speedup, outcome.low, outcome.high, finding)
        )


def _described(duel: Duel | None) -> str:
    if duel is None or duel.holder is None:
        return "It leads, as the first to pass."
    if duel.speedup is None:
        return f"Its duel with the leader, attempt {duel.holder}, could not be finished."
    timed = f"In a duel with the leader, attempt {duel.holder}, it was {ratio(duel, ' as fast')}"
    if duel.finding == Finding.INCONCLUSIVE:
        return f"{timed}, but the machine was too noisy to tell. The duel will be held again."
    return f"{timed}, so it leads." if duel.won else f"{timed}, which is no sure gain."
