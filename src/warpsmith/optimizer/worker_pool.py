"""The pool of worker threads. A worker that fails is paused and retried, and never stops the job."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from warpsmith.errors import WarpsmithError
from warpsmith.optimizer import workers
from warpsmith.optimizer.coordinator import Coordinator, Turn
from warpsmith.optimizer.directions import TUNE, planner_prompt
from warpsmith.optimizer.ledger import LedgerError
from warpsmith.optimizer.plan import Plan
from warpsmith.optimizer.settings import SearchSettings, WorkerSettings
from warpsmith.optimizer.task import KNOB_SEARCH, BackOff, Exhausted, Outcome, Proposal, TurnOver, Worker

WorkerFactory = Callable[[WorkerSettings, Path, Path], Sequence[Worker]]  # takes the workers' folder and the plan's

_IDLE_SECONDS = 0.1
_FIRST_PAUSE, _MAX_PAUSE = 0.5, 600.0  # seconds after a failed turn; the pause doubles each time
_MAX_STARTUP_FAILURES = 5  # a worker that has never made an attempt is stopped after this many
_ADVICE_CHARACTERS = 2_000
_PLANNER_MODEL_PAUSE = 60.0  # seconds without the planner's model, after it has failed


@dataclass
class _WorkerThread:
    label: str
    settings: WorkerSettings
    worker: Worker
    stop: threading.Event = field(default_factory=threading.Event)
    left: threading.Event = field(default_factory=threading.Event)
    idle_since: int | None = None  # the coordinator's count of changes when it last found nothing to do
    failures: int = 0  # in a row
    has_submitted: bool = False


class WorkerPool:
    def __init__(self, coordinator: Coordinator, folder: Path, worker_factory: WorkerFactory) -> None:
        self._coordinator, self._folder, self._worker_factory = coordinator, folder, worker_factory
        self._threads: list[_WorkerThread] = []
        self._planner_model_resumes = 0.0
        self._reported: set[tuple[str, str]] = set()
        self.fatal: LedgerError | None = None

    def adopt(self, plan: Plan) -> None:
        """Apply a new plan. Workers whose settings are unchanged carry on. If this raises, nothing has changed."""
        wanted = plan.workers | {KNOB_SEARCH: SearchSettings()}
        kept = {t.label for t in self._threads if wanted.get(t.label) == t.settings and not t.stop.is_set()}
        added = [
            _WorkerThread(label, settings, worker)
            for label, settings in wanted.items()
            if label not in kept
            for worker in (workers.make_workers if label == KNOB_SEARCH else self._worker_factory)(
                settings, self._folder / label, plan.path.parent
            )
        ]
        self._coordinator.adopt(plan)
        for thread in self._threads:
            thread.idle_since = None
            if thread.label not in kept:
                thread.stop.set()
        self._threads = [thread for thread in self._threads if not thread.left.is_set()] + added
        for thread in {thread.label: thread for thread in added}.values():
            if thread.label != KNOB_SEARCH and not plan.targets_for(thread.settings, thread.worker):
                self._coordinator.ledger.note_event(thread.label, plan.why_no_targets(thread.settings))
        for thread in added:
            threading.Thread(target=self._serve, args=(thread,), name=thread.label, daemon=True).start()

    @property
    def is_idle(self) -> bool:
        """Whether every worker has found nothing to do since the last change."""
        changes = self._coordinator.changes
        return all(thread.left.is_set() or thread.idle_since == changes for thread in self._threads)

    def stop_all(self) -> None:
        for thread in self._threads:
            thread.stop.set()

    def wait(self, seconds: float) -> None:
        """Wait for the threads to end. One that is stuck in a request is abandoned, and can submit nothing more."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.left.wait(max(0.0, deadline - time.monotonic()))

    def _serve(self, thread: _WorkerThread) -> None:
        try:
            while not thread.stop.is_set():
                thread.stop.wait(self._step(thread))
        except LedgerError as error:
            self.fatal = error
        finally:
            thread.stop.set()
            thread.left.set()

    def _step(self, thread: _WorkerThread) -> float:
        """Run at most one turn, and return the seconds to wait before the next."""
        coordinator, changes = self._coordinator, self._coordinator.changes
        turn, exhausted, complaint = None, False, ""
        try:
            if not (turn := coordinator.open_turn(thread.label, thread.settings, thread.worker)):
                thread.idle_since = None if coordinator.in_flight else changes
                return _IDLE_SECONDS
            thread.idle_since = None
            if turn.direction is not TUNE:
                coordinator.brief(turn)
                self._advise(turn)
            thread.worker.work(turn.task, functools.partial(self._submit, thread, turn), thread.stop)
            complaint = "" if turn.submitted or thread.stop.is_set() else "it proposed nothing"
        except TurnOver:
            pass
        except Exhausted as end:
            exhausted = True
            if str(end) and (thread.label, str(end)) not in self._reported:
                self._reported.add((thread.label, str(end)))
                coordinator.ledger.note_event(thread.label, str(end))
        except BackOff as rest:
            coordinator.ledger.note_event(thread.label, f"rests for {rest.seconds:.0f} s: {rest}")
            return min(rest.seconds, threading.TIMEOUT_MAX)
        except LedgerError:
            raise
        except Exception as error:
            complaint = str(error) if isinstance(error, WarpsmithError) else f"{type(error).__name__}: {error}"
        finally:
            if turn:
                coordinator.close_turn(turn, exhausted=exhausted, wasted=bool(complaint))
        return self._pause(thread, f"on {turn.task.name}, {complaint}" if turn else complaint) if complaint else 0.0

    def _submit(self, thread: _WorkerThread, turn: Turn, proposal: Proposal) -> Outcome:
        if thread.stop.is_set():
            raise TurnOver
        outcome = self._coordinator.submit(turn, proposal)
        thread.failures, thread.has_submitted = 0, True
        return outcome

    def _pause(self, thread: _WorkerThread, complaint: str) -> float:
        thread.failures += 1
        if not thread.has_submitted and thread.failures >= _MAX_STARTUP_FAILURES:
            thread.stop.set()
            complaint += f". It is dismissed after {thread.failures} turns with no attempt"
        self._coordinator.ledger.note_event(thread.label, complaint)
        return min(_FIRST_PAUSE * 2.0 ** min(thread.failures - 1, 20), _MAX_PAUSE)

    def _advise(self, turn: Turn) -> None:
        """Ask the planner's model for the turn's direction. If it fails, the rule-based direction is kept."""
        model = self._coordinator.plan.settings.planner
        if model is None or time.monotonic() < self._planner_model_resumes:
            return
        try:
            advice = workers.ask(model, planner_prompt(turn.task, turn.target.problem.source)).strip()
        except (WarpsmithError, BackOff) as error:
            self._planner_model_resumes = time.monotonic() + _PLANNER_MODEL_PAUSE
            self._coordinator.ledger.note_event("planner", f"directs by rule, since its model failed: {error}")
            return
        if advice:
            turn.direction = replace(turn.direction, name="advised", text=advice[:_ADVICE_CHARACTERS])
            turn.task = replace(turn.task, direction=turn.direction.text)
