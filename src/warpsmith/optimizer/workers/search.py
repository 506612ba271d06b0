"""The worker that needs no model: it turns the knobs of the kernels that a problem already has."""

import functools
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata

from warpsmith.errors import FileError
from warpsmith.judge import load_problem
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.task import Exhausted, Proposal, Submit, Task
from warpsmith.optimizer.workers.compiled import compiled_reference
from warpsmith.optimizer.workers.knobs import NO_KNOBS
from warpsmith.optimizer.workers.languages import language_of
from warpsmith.optimizer.workers.space import Point, Space

_COMPILE_SECONDS = 300  # torch.compile takes half a minute to start, and minutes to autotune
_EXPLORING = 0.25  # the share of attempts that go to any kernel, where the rest go to the fastest
_NEAR = 0.6  # the share that go to a well-tuned kernel's neighbours, where the rest go to Optuna's choice


class Claims:
    """Keeps copies that share a problem off each other's settings, which are in neither's history yet."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._turns: Counter[str] = Counter()
        self._taken: dict[str, set[object]] = {}

    @contextmanager
    def turn(self, problem: str) -> Iterator[Callable[[Space, Point], bool]]:
        def claim(space: Space, point: Point) -> bool:
            with self._lock:
                key = space.solution.sources, point
                free = key not in taken
                taken.add(key)
                return free

        with self._lock:
            self._turns[problem] += 1
            taken = self._taken.setdefault(problem, set())
        try:
            yield claim
        finally:
            with self._lock:
                self._turns[problem] -= 1
                if not self._turns[problem]:
                    del self._taken[problem]


class SearchWorker:
    def __init__(self, claims: Claims) -> None:
        self._claims = claims

    def check(self) -> str:
        return f"Optuna {metadata.version('optuna')} is installed"

    def accepts(self, task: Task) -> bool:
        return bool(_starts(task)) or _may_compile(task)

    def work(self, task: Task, submit: Submit, stop: threading.Event) -> None:
        spaces, chance = _spaces(task), random.Random(task.seed)
        with self._claims.turn(task.name) as claim:

            def is_open(space: Space, point: Point) -> bool:
                return task.admits(space.defines(point)) and claim(space, point)

            for _ in range(task.attempts):
                if stop.is_set():
                    return
                near = task.well_tuned and chance.random() < _NEAR
                for space in _by_promise(spaces, chance):
                    point = space.choose(task.hints, functools.partial(is_open, space), chance, near=near)
                    if point is not None:
                        break
                else:
                    raise Exhausted("" if any(space.knobs for space in spaces) else f"on {task.name}, {NO_KNOBS}")
                defines = space.defines(point)
                note = " ".join([space.solution.entry_file, *(f"{name}={value}" for name, value in defines.items())])
                space.record(point, submit(Proposal(space.solution, defines, note)))


def _starts(task: Task) -> list[Solution]:
    """Those in the worker's language, or with none named, all whose language is installed."""
    return [start for start in task.starts if _suits(start, task)]


def _suits(solution: Solution, task: Task) -> bool:
    language = language_of(solution)
    if task.language:
        return language is not None and language.key == task.language
    return language is None or language.installed


def _may_compile(task: Task) -> bool:
    affordable = task.seconds_left is None or task.seconds_left >= _COMPILE_SECONDS
    return affordable and not task.forbid_libraries and task.language is None


def _spaces(task: Task) -> list[Space]:
    kernels = _starts(task)
    if not kernels and _may_compile(task):
        kernels = [compiled_reference(load_problem(task.problem), task.device)]
    spaces = [Space(kernel, task.history) for kernel in kernels]
    if task.best and _suits(task.best.proposal.solution, task):
        with suppress(FileError):  # another worker wrote it, and may have got the knobs wrong
            winner = Space(task.best.proposal.solution, (task.best, *task.history))
            if all(winner.solution.sources != space.solution.sources for space in spaces):
                spaces.append(winner)
    return spaces


def _by_promise(spaces: list[Space], chance: random.Random) -> list[Space]:
    """Every kernel is judged as it stands before any is tuned."""
    exploring = chance.random() < _EXPLORING
    return sorted(
        spaces,
        key=lambda space: (space.default in space.speedups, chance.random() if exploring else -space.best_speedup),
    )
