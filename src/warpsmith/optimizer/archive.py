"""What a job has learned: each kernel's lineage, and the lessons that go to other problems and to later jobs."""

import difflib
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Literal

from warpsmith.errors import FileError
from warpsmith.judge.problem.documents import Schema, read_document
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.identity import valid_knobs
from warpsmith.optimizer.knobs import with_defaults
from warpsmith.optimizer.ledger import Ledger, Score
from warpsmith.optimizer.target import Target
from warpsmith.optimizer.task import DISPATCH, Attempt, Lesson, Proposal, ratio

LESSONS_FILE = "lessons.json"

_SOURCE_CHARACTERS = 40_000
_GENERATIONS = 12
_LESSONS = 5  # for one task
_OPERATOR = re.compile(r"\.(\w+)(?:\.\w+)?\(|@")  # in a reference: a method or function that is called, or a product
_SAME_UNIT = 0.25  # what the same bottleneck adds to a similarity, which is otherwise from 0 to 1


class _LessonsFile(Schema):
    version: Literal[1]
    lessons: tuple[Lesson, ...]


def read_lessons(path: Path) -> tuple[Lesson, ...]:
    """Read an earlier job's lessons, from its results folder or its lessons.json."""
    return read_document(path / LESSONS_FILE if path.is_dir() else path).parse(_LessonsFile).lessons


def lessons_json(lessons: Iterable[Lesson]) -> str:
    return _LessonsFile(version=1, lessons=tuple(lessons)).model_dump_json(indent=2) + "\n"


def as_judged(proposal: Proposal) -> Solution:
    """A proposal with its knobs' values written into its source."""
    with suppress(FileError):  # a knob that is wrongly declared was never turned
        return with_defaults(proposal.solution, proposal.defines)
    return proposal.solution


def diff(old: Attempt, new: Attempt) -> str:
    """The unified diff from one attempt's sources to another's."""

    def lines(attempt: Attempt) -> list[str]:
        text = "\n".join(as_judged(attempt.proposal).files.values())[:_SOURCE_CHARACTERS]
        return re.sub(r"#ifndef (\w+)\n(.*\b\1\b.*// *knob:.*)\n#endif", r"\2", text).splitlines()

    names = f"attempt {old.number}", f"attempt {new.number}"
    return "\n".join(difflib.unified_diff(lines(old), lines(new), *names, n=2, lineterm=""))


def lineage(ledger: Ledger, attempt: Attempt) -> list[Attempt]:
    """An attempt after its nearest ancestors, oldest first."""
    line = [attempt]
    while (parent := line[0].parent) and len(line) <= _GENERATIONS:
        line.insert(0, ledger.attempt(parent))
    return line


def most_similar(lessons: Sequence[Lesson], reference: str, binding_unit: str | None) -> list[Lesson]:
    """The lessons whose references share the most operators with this one. Rare operators count most."""
    ours = _operators(reference)
    holders = Counter(name for lesson in lessons for name in _operators(lesson.reference)) + Counter(ours)

    def weight(names: Iterable[str]) -> float:
        return sum(math.log(1 + (len(lessons) + 1) / holders[name]) for name in sorted(names))

    def similarity(lesson: Lesson) -> tuple[float, float]:
        theirs = _operators(lesson.reference)
        shared = weight(ours & theirs) / (weight(ours | theirs) or 1)
        return shared + _SAME_UNIT * (binding_unit is not None and lesson.binding_unit == binding_unit), lesson.speedup

    return sorted(lessons, key=similarity, reverse=True)[:_LESSONS]


@lru_cache(4096)
def _operators(reference: str) -> frozenset[str]:
    body = re.search(r"^ *def (run|forward)\(.*?(?=^\S|\Z)", reference, re.DOTALL | re.MULTILINE)
    return frozenset(found[1] or "matmul" for found in _OPERATOR.finditer(body[0] if body else reference))


class Lessons:
    """The lesson of each problem's leader. It may be asked for on every turn, so it is kept until the lead changes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._known: dict[int, tuple[Score, Lesson | None]] = {}

    def of(self, leaders: Mapping[int, Score | None], targets: Mapping[int, Target]) -> dict[int, Lesson]:
        lessons = {}
        for problem, leader in leaders.items():
            if leader and self._known.get(problem, [None])[0] != leader:
                self._known[problem] = leader, self._lesson(problem, targets[problem])
            if leader and (lesson := self._known[problem][1]):
                lessons[problem] = lesson
        return lessons

    def _lesson(self, problem: int, target: Target) -> Lesson | None:
        """There is none unless the leader surely beats the baseline, or some duel was won."""
        leaders = [score for score in self._ledger.leaders(problem) if score.worker != DISPATCH]
        if not leaders:
            return None
        best, largest = self._ledger.attempt(leaders[0].number), max(leaders, key=lambda score: score.gain or 0)
        step = change = ""
        if (duel := self._ledger.last_duel(largest.number)) and duel.holder:
            step = f"Its largest gain, {ratio(duel)}, came from '{largest.direction}': {largest.note}".rstrip(": ")
            change = diff(self._ledger.attempt(duel.holder), self._ledger.attempt(duel.challenger))
        elif not best.outcome.is_faster:
            return None
        solution, knobs = as_judged(best.proposal), valid_knobs(best.proposal.solution)
        turned = best.proposal.defines if leaders[0].gain else {}
        return Lesson(
            problem=target.name,
            reference=target.problem.source,
            binding_unit=best.outcome.binding_unit,
            speedup=best.outcome.speedup or 1.0,
            file=solution.entry_file,
            source=solution.files[solution.entry_file][:_SOURCE_CHARACTERS],
            note=leaders[0].note,
            knobs={knob.name: (knob.default, turned[knob.name]) for knob in knobs if knob.name in turned},
            step=step,
            diff=change,
        )
