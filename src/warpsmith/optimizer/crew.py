"""A thread for each worker. No worker's failure is the job's."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from warpsmith.errors import WarpsmithError
from warpsmith.optimizer import workers
from warpsmith.optimizer.desk import Desk, Turn
from warpsmith.optimizer.directions import TUNE, briefing
from warpsmith.optimizer.ledger import LedgerError
from warpsmith.optimizer.plan import Plan
from warpsmith.optimizer.settings import WorkerSettings
from warpsmith.optimizer.task import BackOff, Exhausted, Outcome, Proposal, TurnOver, Worker

Hire = Callable[[WorkerSettings, Path, Path], Sequence[Worker]]  # with their own folder, and the plan's

_IDLE_SECONDS = 0.1
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 600.0  # after a turn that gave nothing; it doubles
_FALSE_STARTS = 5  # a worker that has never made an attempt is dismissed after so many
_ADVICE_CHARACTERS = 2_000
_ADVISER_REST = 60.0  # seconds without the planner's model, after it has failed


@dataclass
class _Member:
    label: str
    settings: WorkerSettings
    worker: Worker
    stop: threading.Event = field(default_factory=threading.Event)
    left: threading.Event = field(default_factory=threading.Event)
    idle_since: int | None = None  # the count of attempts at which it last found nothing to do
    failures: int = 0  # in a row
    proven: bool = False


class Crew:
    def __init__(self, desk: Desk, folder: Path, hire: Hire) -> None:
        self._desk, self._folder, self._hire = desk, folder, hire
        self._members: list[_Member] = []
        self._adviser_returns = 0.0
        self._reported: set[tuple[str, str]] = set()
        self.fatal: LedgerError | None = None

    def adopt(self, plan: Plan) -> None:
        """Workers whose settings are unchanged carry on with what they are doing. If this raises, all do."""
        wanted = plan.workers
        kept = {m.label for m in self._members if wanted.get(m.label) == m.settings and not m.stop.is_set()}
        hired = [
            _Member(label, settings, worker)
            for label, settings in wanted.items()
            if label not in kept
            for worker in self._hire(settings, self._folder / label, plan.path.parent)
        ]
        self._desk.adopt(plan)
        for member in self._members:
            member.idle_since = None
            if member.label not in kept:
                member.stop.set()
        self._members = [member for member in self._members if not member.left.is_set()] + hired
        for member in {member.label: member for member in hired}.values():
            if not plan.targets_for(member.settings, member.worker):
                self._desk.ledger.note_event(member.label, plan.misfit(member.settings))
        for member in hired:
            threading.Thread(target=self._serve, args=(member,), name=member.label, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether every worker has found nothing to do since the last attempt."""
        return all(member.left.is_set() or member.idle_since == self._desk.spent for member in self._members)

    def dismiss(self) -> None:
        for member in self._members:
            member.stop.set()

    def wait(self, seconds: float) -> None:
        """One that is stuck in a request is left behind; it can submit nothing more."""
        deadline = time.monotonic() + seconds
        for member in self._members:
            member.left.wait(max(0.0, deadline - time.monotonic()))

    def _serve(self, member: _Member) -> None:
        try:
            while not member.stop.is_set():
                member.stop.wait(self._step(member))
        except LedgerError as error:
            self.fatal = error
        finally:
            member.stop.set()
            member.left.set()

    def _step(self, member: _Member) -> float:
        """At most one turn. Returns how long to rest."""
        desk, spent = self._desk, self._desk.spent
        turn, exhausted, complaint = None, False, ""
        try:
            if not (turn := desk.open_turn(member.label, member.settings, member.worker)):
                member.idle_since = None if desk.in_flight else spent
                return _IDLE_SECONDS
            member.idle_since = None
            self._advise(turn)
            member.worker.work(turn.task, functools.partial(self._submit, member, turn), member.stop)
            complaint = "" if turn.submitted or member.stop.is_set() else "it proposed nothing"
        except TurnOver:
            pass
        except Exhausted as end:
            exhausted = True
            if str(end) and (member.label, str(end)) not in self._reported:
                self._reported.add((member.label, str(end)))
                desk.ledger.note_event(member.label, str(end))
        except BackOff as rest:
            desk.ledger.note_event(member.label, f"rests for {rest.seconds:.0f} s: {rest}")
            return min(rest.seconds, threading.TIMEOUT_MAX)
        except LedgerError:
            raise
        except Exception as error:
            complaint = str(error) if isinstance(error, WarpsmithError) else f"{type(error).__name__}: {error}"
        finally:
            if turn:
                desk.close_turn(turn, exhausted=exhausted, wasted=bool(complaint))
        return self._pause(member, f"on {turn.task.name}, {complaint}" if turn else complaint) if complaint else 0.0

    def _submit(self, member: _Member, turn: Turn, proposal: Proposal) -> Outcome:
        if member.stop.is_set():
            raise TurnOver
        outcome = self._desk.submit(turn, proposal)
        member.failures, member.proven = 0, True
        return outcome

    def _pause(self, member: _Member, complaint: str) -> float:
        member.failures += 1
        if not member.proven and member.failures >= _FALSE_STARTS:
            member.stop.set()
            complaint += f". It is dismissed after {member.failures} turns with no attempt"
        self._desk.ledger.note_event(member.label, complaint)
        return min(_FIRST_PAUSE * 2.0 ** min(member.failures - 1, 20), _LONGEST_PAUSE)

    def _advise(self, turn: Turn) -> None:
        """Let the plan's model write the direction. Without an answer, the rule's stands."""
        model = self._desk.plan.settings.planner
        if model is None or turn.direction is TUNE or time.monotonic() < self._adviser_returns:
            return
        try:
            advice = workers.ask(model, briefing(turn.task, turn.target.problem.source)).strip()
        except (WarpsmithError, BackOff) as error:
            self._adviser_returns = time.monotonic() + _ADVISER_REST
            self._desk.ledger.note_event("planner", f"directs by rule, since its model failed: {error}")
            return
        if advice:
            turn.direction = replace(turn.direction, name="advised", text=advice[:_ADVICE_CHARACTERS])
            turn.task = replace(turn.task, direction=turn.direction.text)
