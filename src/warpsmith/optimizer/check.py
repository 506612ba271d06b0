"""`warpsmith optimize --check` tries each worker and the judge once, and keeps nothing."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge.solution import reference_solution
from warpsmith.optimizer.evaluator import EvalRequest, EvaluatorPool
from warpsmith.optimizer.job import pool_for
from warpsmith.optimizer.knobs import NO_KNOBS, knobs_of
from warpsmith.optimizer.plan import Plan
from warpsmith.optimizer.report import counted
from warpsmith.optimizer.settings import WorkerSettings
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import BackOff, Proposal
from warpsmith.optimizer.workers import ask, make_workers


class Finding(NamedTuple):
    subject: str
    good: bool
    text: str


def check(plan: Plan) -> Iterator[Finding]:
    yield Finding("plan", True, f"{counted(len(plan.targets), 'problem')}, on {plan.device}")
    for label, settings in plan.workers.items():
        yield _trying(label, functools.partial(_try_worker, plan, settings))
    if model := plan.settings.planner:
        yield _trying("planner", lambda: f"it answered {ask(model, 'Reply with one word: ready')[:80]!r}")
    # The judge is tried on the first problem, on each problem with a baseline, and once on each kernel to tune.
    ours = {target.choices[0].kernel: target for target in plan.targets.values() if target.choices}
    theirs = [target for target in plan.targets.values() if not target.choices]
    targets = [*(target for index, target in enumerate(theirs) if target.baseline or not index), *ours.values()]
    with closing(pool_for(plan, lambda source, message: None)) as pool:
        try:
            pool.open()
        except WarpsmithError as error:
            yield Finding("judge", False, str(error))
            return
        for target in targets:
            yield _trying("judge", functools.partial(_try_judge, pool, target))


def _trying(subject: str, action: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, action())
    except (WarpsmithError, BackOff) as error:
        return Finding(subject, False, str(error))


def _try_worker(plan: Plan, settings: WorkerSettings) -> str:
    with tempfile.TemporaryDirectory(prefix="warpsmith-check-", ignore_cleanup_errors=True) as folder:
        [worker] = make_workers(settings.model_copy(update={"count": 1}), Path(folder), plan.path.parent)
        found = worker.check()
        taken = plan.targets_for(settings, worker)
    if not taken:
        raise WarpsmithError(f"{found}; but it {plan.why_no_targets(settings)}")
    found += f"; it can work on {len(taken)} of {counted(len(plan.targets), 'problem')}"
    if settings.kind == "search" and (plain := [target.name for target in taken if _lacks_knobs(target)]):
        found += f". It will only time {', '.join(plain)}: {NO_KNOBS}"
    return found


def _lacks_knobs(target: Target) -> bool:
    try:
        knobs = [knobs_of(start) for start in target.starts]
    except FileError as error:
        raise FileError(f"{target.name}: {error}") from None
    return bool(knobs) and not any(knobs)


def _try_judge(pool: EvaluatorPool, target: Target) -> str:
    kernel = target.starts[0] if target.starts else reference_solution(target.problem)
    outcome = pool.evaluate(EvalRequest(target.problem, Proposal(kernel), None, libraries=True))
    text = "; ".join([f"{kernel.entry_file} on {target.name}, against the reference: {outcome}", *outcome.notes])
    if not outcome.passed:
        raise WarpsmithError(f"{text}\n{outcome.log}".rstrip())
    return text
