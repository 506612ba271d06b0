"""An optimizer job from start to end. It follows edits of the plan, keeps the clock, and publishes results."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import Any

from warpsmith.errors import DeviceError, WarpsmithError
from warpsmith.judge.isolation import hide_memory
from warpsmith.optimizer.autotune.adoption import update_table
from warpsmith.optimizer.cluster import RayPool
from warpsmith.optimizer.coordinator import Coordinator
from warpsmith.optimizer.evaluator import EvaluatorPool
from warpsmith.optimizer.ledger import Ledger
from warpsmith.optimizer.local import LocalPool
from warpsmith.optimizer.plan import Plan, read_plan
from warpsmith.optimizer.planner import Planner
from warpsmith.optimizer.results import publish
from warpsmith.optimizer.snapshot import Snapshot, take_snapshot
from warpsmith.optimizer.task import TurnOver, is_search
from warpsmith.optimizer.worker_pool import WorkerFactory, WorkerPool
from warpsmith.optimizer.workers import make_workers

_TICK_SECONDS = 0.25
_CLOCK_SECONDS = 2.0  # how often the elapsed time is saved
_PUBLISH_SECONDS = 30.0
_CONFIRM_SECONDS = 300.0
_OUTAGE_SECONDS = 600.0  # the job stops after this long with no evaluator
_GRACE_SECONDS = 10.0  # for workers to end their processes


def pool_for(plan: Plan, report: Callable[[str, str], None]) -> EvaluatorPool:
    cluster = plan.settings.cluster
    if cluster:
        return RayPool(cluster, plan.device, report, plan.sandbox)
    return LocalPool(plan.device, report, plan.sandbox)


@dataclass
class Job:
    plan_path: Path
    folder: Path
    watch: Callable[[Snapshot], None] = lambda snapshot: None  # called a few times a second
    worker_factory: WorkerFactory = make_workers
    make_pool: Callable[[Plan, Callable[[str, str], None]], EvaluatorPool] = pool_for
    errand: Callable[[Coordinator], None] | None = None  # runs in place of the plan's workers
    untrusted: bool = False  # whether the errand brings kernels that need a sandbox

    def run(self) -> dict[str, Any]:
        """Start or resume, and return the summary. One Ctrl-C ends it in order; a second at once."""
        hide_memory()  # its environment holds the workers' keys
        self.folder = self.folder.absolute()
        self._file = _PlanFile(self.plan_path.absolute())
        plan = read_plan(self.plan_path)
        with Ledger(self.folder) as ledger:
            while True:
                untrusted = self.untrusted or not all(map(is_search, ledger.workers()))
                plan = replace(plan, inherits_untrusted=untrusted)
                with closing(self.make_pool(plan, ledger.note_event)) as pool:
                    pool.open()
                    self._had_judge = time.monotonic()
                    self._coordinator, self._evaluators = Coordinator(plan, ledger, pool, Planner()), pool
                    try:
                        moved = self._work()
                    finally:
                        ledger.seconds = self._coordinator.seconds
                        summary = publish(self._coordinator, self.folder)
                if moved is None:
                    return summary
                plan = moved

    def _work(self) -> Plan | None:
        """Run until the job ends. If an edit of the plan needs other evaluators, return that plan early."""
        coordinator = self._coordinator
        factory: WorkerFactory = (lambda *settings: []) if self.errand else self.worker_factory
        worker_pool, halt = WorkerPool(coordinator, self.folder / "work", factory), Event()
        background = ThreadPoolExecutor(1, "results")
        interrupted, moved = False, None
        try:
            self.watch(take_snapshot(coordinator, "working", self._evaluators.size))
            if self.errand:
                self._await(background.submit(self.errand, coordinator), "working")
            worker_pool.adopt(coordinator.plan)
            try:
                moved = self._supervise(worker_pool, background, halt)
            except KeyboardInterrupt:
                interrupted = True
            worker_pool.stop_all()
            while coordinator.in_flight:
                self._tick("finishing its attempts")
            coordinator.stop_clock()
            self._await(background.submit(self._confirm_leaders, halt), "judging the winners again")
            if coordinator.plan.settings.tune:
                self._await(background.submit(update_table, coordinator, self._evaluators), "updating the tuning table")
        finally:
            halt.set()
            worker_pool.stop_all()
            background.shutdown(wait=False, cancel_futures=True)
            self._evaluators.close()  # which frees any worker that still waits for a verdict
            worker_pool.wait(_GRACE_SECONDS)
        if interrupted:
            raise KeyboardInterrupt
        return moved

    def _supervise(self, worker_pool: WorkerPool, background: ThreadPoolExecutor, halt: Event) -> Plan | None:
        coordinator = self._coordinator
        clock, publishing, confirming = _Every(_CLOCK_SECONDS), _Every(_PUBLISH_SECONDS), _Every(_CONFIRM_SECONDS)
        future = None
        while coordinator.has_work() and not worker_pool.is_idle:
            self._tick("working")
            if worker_pool.fatal:
                raise worker_pool.fatal
            if self._file.was_saved() and (moved := self._follow_edit(worker_pool)):
                return moved
            if clock.is_due():
                coordinator.ledger.seconds = coordinator.seconds
            if publishing.is_due():
                publish(coordinator, self.folder)
            if future and future.done():
                future = future.result()
            elif not future and confirming.is_due():
                future = background.submit(self._confirm_leaders, halt)
        if worker_pool.fatal:
            raise worker_pool.fatal
        spent = "the budget is spent; to carry on, raise it in the plan"
        if not self.errand:
            coordinator.ledger.note_event("job", "no worker has more to try" if coordinator.has_budget() else spent)
        return None

    def _follow_edit(self, worker_pool: WorkerPool) -> Plan | None:
        old = self._coordinator.plan
        try:
            plan = replace(read_plan(old.path), inherits_untrusted=old.sandbox == "required")
            if (plan.device, plan.settings.cluster, plan.sandbox) != (old.device, old.settings.cluster, old.sandbox):
                return plan
            worker_pool.adopt(plan)
            news = "the edit is in effect"
        except WarpsmithError as error:
            news = f"the edit is ignored: {error}"
        self._coordinator.ledger.note_event("plan", news)
        return None

    def _confirm_leaders(self, halt: Event) -> None:
        def confirm(problem: int) -> None:
            with suppress(TurnOver):  # the coordinator has reported it
                if not halt.is_set():
                    self._coordinator.settle(problem, targets[problem])

        targets = self._coordinator.targets
        with ThreadPoolExecutor(max(1, self._evaluators.size), "confirm") as threads:
            list(threads.map(confirm, targets))

    def _await(self, future: Future[None], phase: str) -> None:
        self.watch(take_snapshot(self._coordinator, phase, self._evaluators.size))
        while not future.done():
            self._tick(phase)
        future.result()
        self.watch(take_snapshot(self._coordinator, phase, self._evaluators.size))

    def _tick(self, phase: str) -> None:
        if self._evaluators.size:
            self._had_judge = time.monotonic()
        elif time.monotonic() - self._had_judge > _OUTAGE_SECONDS:
            raise DeviceError("no judge has been alive for ten minutes; the same command resumes")
        self.watch(take_snapshot(self._coordinator, phase, self._evaluators.size))
        time.sleep(_TICK_SECONDS)


class _Every:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._last = seconds, time.monotonic()

    def is_due(self) -> bool:
        if due := time.monotonic() - self._last >= self._seconds:
            self._last = time.monotonic()
        return due


class _PlanFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read = self._seen = self._stamp()

    def was_saved(self) -> bool:
        """Whether the file has changed and then stayed the same for a tick, since an editor may write it in steps."""
        before, self._seen = self._seen, self._stamp()
        if saved := self._seen == before and self._seen != self._read:
            self._read = self._seen
        return saved

    def _stamp(self) -> tuple[int, ...]:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_ino, status.st_mtime_ns, status.st_size
        return ()
