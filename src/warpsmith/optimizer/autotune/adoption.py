"""Writes a job's winners into the user's tuning table.

The best of many timings is partly luck, and the search's baseline was the tiles that ship. So each winner meets what
the ops launch today once more, on fresh inputs and beside the table's other entries.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.jit import tables
from warpsmith.optimizer.autotune.problem import ConfigProblem
from warpsmith.optimizer.coordinator import Coordinator
from warpsmith.optimizer.evaluator import EvalRequest, EvaluatorPool
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import Outcome, Proposal

_MIN_NOISE = 0.01  # a kernel judged against itself has come within 0.6%


def update_table(coordinator: Coordinator, pool: EvaluatorPool) -> None:
    path = tables.users_path()
    for number, target in coordinator.targets.items():
        problem, winner = target.problem, coordinator.ledger.winner(number)
        if not (isinstance(problem, ConfigProblem) and winner):
            continue
        entry, index = coordinator.ledger.attempt(winner.number).proposal.defines, (problem.kernel, problem.key)
        table, shipped = tables.read(path).get(problem.chip, {}), target.choices[0]
        present = (shipped.given(table.get(index, {})) or shipped).entry
        if entry == present or (present == shipped.entry and (winner.speedup or 0) <= 1 + _MIN_NOISE):
            continue
        challenger, holder = problem.solution("winner", entry, {}, table), problem.solution("present", {}, {}, table)
        try:
            outcome = pool.evaluate(EvalRequest(problem, Proposal(challenger), holder, libraries=True))
            objection = _objection(outcome)
        except WarpsmithError as error:
            objection = str(error)
        if not objection:
            tables.add(path, problem.chip, {index: entry})
        news = f"keeps its tiles: {objection}" if objection else f"has new tiles, {outcome.speedup:.3f}× as fast"
        coordinator.ledger.note_event(target.name, news)


def _objection(outcome: Outcome) -> str | None:
    """Why a winner stays out, if it does. It must beat the noise overall, and lose no more on any workload."""
    if not outcome.passed:
        return str(outcome)
    noises = []
    for trace in outcome.traces:
        evaluation = trace["evaluation"]
        speedup, extra = evaluation["performance"]["speedup_factor"], evaluation["warpsmith"]
        noises.append(max(_MIN_NOISE, extra["spread"], extra["reference_spread"]))
        if speedup < 1 - noises[-1]:
            return f"the winner is {speedup:.3f}× as fast at {trace['workload']['uuid']}"
    noise = sum(noises) / len(noises)
    if (outcome.speedup or 0) <= 1 + noise:
        return f"the winner is {outcome.speedup:.3f}× as fast, with noise of {noise:.1%}"
    return None


def table_summary(targets: Iterable[Target]) -> dict[str, Any]:
    """What the table has for these problems."""
    path, entries = tables.users_path(), []
    with suppress(FileError):  # `update_table` will say so
        table = tables.read(path)
        for problem in (target.problem for target in targets if isinstance(target.problem, ConfigProblem)):
            if tiles := table.get(problem.chip, {}).get((problem.kernel, problem.key)):
                entries.append({"problem": problem.name, "kernel": problem.kernel, "case": problem.key, "tiles": tiles})
    return {"table": str(path), "entries": entries}
