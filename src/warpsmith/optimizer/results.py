"""What a job leaves in its folder: best/, summary.json, lessons.json and report.html. Each file is replaced whole."""

import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from warpsmith.errors import WarpsmithError
from warpsmith.jit.cache import write_atomically
from warpsmith.judge import Finding, Status
from warpsmith.optimizer.archive import LESSONS_FILE, diff, lessons_json, lineage
from warpsmith.optimizer.autotune.adoption import table_summary
from warpsmith.optimizer.capture import INPUTS_FILE
from warpsmith.optimizer.coordinator import Coordinator
from warpsmith.optimizer.ledger import Ledger, Score
from warpsmith.optimizer.report import Step, render
from warpsmith.optimizer.snapshot import mean_speedup, state_of
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import FREE_WORKERS, Attempt, Lesson, Outcome, ratio

VERSION = 1
_CHEATS, _EVENTS = 50, 50  # the latest, in full; the ledger has all


def publish(coordinator: Coordinator, folder: Path) -> dict[str, Any]:
    """Write the results, and return the summary. Only a leader that has been judged again is a winner."""
    ledger, targets = coordinator.ledger, coordinator.targets
    tally = _Tally(set(targets))
    for score in ledger.scores():
        tally.add(score)
    leaders = {problem: ledger.winner(problem) for problem in targets}
    winners = {targets[problem].name: ledger.attempt(found.number) for problem, found in leaders.items() if found}
    lineages = {name: _steps(ledger, winner) for name, winner in winners.items()}
    shares = coordinator.plan.settings.shares
    cheats = [(targets[score.problem].name, ledger.attempt(score.number)) for score in tally.cheats]
    unsolved = ((targets[problem].name, ledger.history(problem, 1)) for problem, found in leaders.items() if not found)
    failures = {name: last[0] for name, last in unsolved if last and not last[0].outcome.passed}
    with coordinator.lock:
        states = {problem: state_of(coordinator, problem) for problem in targets}
    summary = {
        "version": VERSION,
        "device": coordinator.plan.device,
        "seconds": round(coordinator.seconds, 1),
        "attempts": tally.statuses.total(),
        "free_attempts": sum(tally.workers[worker]["attempts"] for worker in FREE_WORKERS if worker in tally.workers),
        "repeats": tally.repeats,
        "solved": len(winners),
        "geometric_mean": mean_speedup(
            winners[target.name].outcome.speedup if target.name in winners else None for target in targets.values()
        ),
        "problems": [
            {
                "name": target.name,
                "baseline": target.baseline.name if target.baseline else "reference",
                "state": states[problem],
                "attempts": tally.attempts[problem],
                "share": shares.get(target.name),
                "best": _described(target, lineages[target.name]) if target.name in winners else None,
                "failure": str(failures[target.name].outcome) if target.name in failures else None,
                "progress": tally.records[problem],
            }
            for problem, target in targets.items()
        ],
        "progress": tally.progress,
        "statuses": dict(tally.statuses.most_common()),
        "workers": {name: dict(effort) for name, effort in tally.workers.items()},
        "directions": {name: dict(effort) for name, effort in tally.directions.items()},
        "cheats": [
            {"problem": name, "attempt": cheat.number, "worker": cheat.worker, "reason": cheat.outcome.reason}
            for name, cheat in cheats
        ],
    }
    if coordinator.plan.settings.tune:
        summary["tuning"] = table_summary(targets.values())
    if shares:
        summary["model_speedup"] = _model_speedup(shares, winners)
    page = render(summary, lineages, failures, [cheat for _, cheat in cheats], ledger.events(_EVENTS))
    try:
        for target in targets.values():
            if not target.choices:
                _keep(folder / "best" / target.name, target, winners.get(target.name))
        if inputs := coordinator.plan.inputs:
            _write(folder / INPUTS_FILE, inputs.read_bytes())
        _write(folder / LESSONS_FILE, lessons_json([*coordinator.lessons().values(), *_carried(coordinator)]))
        _write(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
        _write(folder / "report.html", page)
    except OSError as error:
        raise WarpsmithError(f"the results cannot be written: {error}. The ledger has them all") from None
    return summary


class _Tally:
    """One pass over the ledger. A record is an attempt that took the lead on its problem."""

    def __init__(self, problems: set[int]) -> None:
        self._problems = problems
        self._log_sum, self.repeats = 0.0, 0
        self.statuses: Counter[str] = Counter()
        self.attempts: Counter[int] = Counter()
        self.workers: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.directions: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.records: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        self.progress: list[tuple[int, float]] = []
        self.cheats: deque[Score] = deque(maxlen=_CHEATS)

    def add(self, score: Score) -> None:
        self.statuses[score.status] += 1
        self.attempts[score.problem] += 1
        self.repeats += score.same_as is not None
        passed, current, records = score.status == Status.PASSED, score.problem in self._problems, self.records
        before = records[score.problem][-1][1] if records[score.problem] else None
        record = current and score.lead is not None
        for effort in (self.workers[score.worker], self.directions[score.direction]):
            effort["attempts"] += 1
            effort["passed"] += passed
            effort["records"] += record
            effort["tokens"] += score.tokens
        if record and score.speedup:
            records[score.problem].append((self.attempts[score.problem], score.speedup))
            self._log_sum += math.log(score.speedup / (before or 1))
            self.progress.append((self.statuses.total(), math.exp(self._log_sum / len(self._problems))))
        if current and score.status == Status.REWARD_HACK:
            self.cheats.append(score)


def _carried(coordinator: Coordinator) -> list[Lesson]:
    """The lessons of earlier jobs, which go on to the next unless this one has its own for the same reference."""
    own = {lesson.reference for lesson in coordinator.lessons().values()}
    return list(
        {lesson.reference: lesson for lesson in coordinator.plan.lessons if lesson.reference not in own}.values()
    )


def _model_speedup(shares: Mapping[str, float], winners: Mapping[str, Attempt]) -> float:
    """What Amdahl's law expects of the model, if each sure gain carries over to it."""
    gains = {name: winner.outcome.speedup or 1 for name, winner in winners.items() if winner.outcome.is_faster}
    saved = sum(share * (1 - 1 / gains.get(name, 1)) for name, share in shares.items())
    return 1 / (1 - saved / max(1.0, sum(shares.values())))


def _steps(ledger: Ledger, winner: Attempt) -> list[Step]:
    line = lineage(ledger, winner)
    return [
        Step(attempt, ledger.last_duel(attempt.number), diff(parent, attempt) if parent else "")
        for parent, attempt in zip([None, *line], line, strict=False)
    ]


def _warnings(outcome: Outcome) -> list[str]:
    """What a reader should know before using a winner, beyond the judge's own notes."""
    doubts = {
        Finding.SLOWER: "it is slower than the baseline",
        Finding.SAME: "it is no faster than the baseline",
        Finding.INCONCLUSIVE: "its timing was too noisy to show a gain",
    }
    if doubt := next((text for finding, text in doubts.items() if finding == outcome.finding), None):
        return [doubt]
    return [
        f"at {one.name} it is slower than the baseline: {ratio(one)}"
        for one in outcome.workloads
        if (one.high or 1) < 1
    ]


def _described(target: Target, steps: Sequence[Step]) -> dict[str, Any]:
    winner = steps[-1].attempt
    outcome, proposal = winner.outcome, winner.proposal
    return {
        "solution": None if target.choices else f"best/{target.name}/solution.json",
        "speedup": outcome.speedup,
        "interval": [outcome.low, outcome.high] if outcome.low else None,
        "finding": outcome.finding or None,
        "seconds": outcome.seconds,
        "fraction": outcome.fraction,
        "binding_unit": outcome.binding_unit,
        "spread": outcome.spread,
        "hardware": outcome.hardware,
        "notes": list(outcome.notes),
        "warnings": _warnings(outcome),
        "workloads": [result._asdict() for result in outcome.workloads],
        "attempt": winner.number,
        "lineage": [step.attempt.number for step in steps],
        "worker": winner.worker,
        "direction": winner.direction,
        "note": proposal.note,
        "languages": list(proposal.solution.spec.languages),
        "defines": proposal.defines,
    }


def _keep(folder: Path, target: Target, winner: Attempt | None) -> None:
    """Write a winner to best/, beside the copy of its problem that `load_solution` needs."""
    if winner is None:  # one that won before the problem was edited is still in the ledger
        (folder / "solution.json").unlink(missing_ok=True)
        return
    solution = winner.proposal.solution.with_defines(winner.proposal.defines)
    solution = solution.model_copy(update={"definition": target.problem.name, "author": winner.worker})
    for name, text in (target.files | {"solution.json": solution.to_json()}).items():
        _write(folder / name, text)


def _write(path: Path, text: str | bytes) -> None:
    content = text.encode(errors="replace") if isinstance(text, str) else text
    with suppress(OSError):
        if path.read_bytes() == content:
            return
    write_atomically(path, content)
