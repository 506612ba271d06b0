"""The worker that needs no model: it searches the knobs of a problem's kernels with Optuna.

A problem with no kernel gets its reference under `torch.compile`, with Inductor's options as the knobs.
"""

import functools
import itertools
import math
import random
import statistics
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import TYPE_CHECKING, Any

from warpsmith.errors import FileError
from warpsmith.judge import load_problem
from warpsmith.judge.problem import KernelBenchProblem, Problem
from warpsmith.judge.solution import Solution, reference_solution
from warpsmith.optimizer.identity import kernel_key, valid_knobs
from warpsmith.optimizer.knobs import NO_KNOBS, Knob, Value, knobs_of, overridable
from warpsmith.optimizer.task import Attempt, Exhausted, Hint, Outcome, Proposal, Submit, Task
from warpsmith.optimizer.workers.languages import language_of

_OPTIONS = ("max_autotune", "aggressive_fusion")
_GPU_OPTIONS = ("coordinate_descent_tuning",)

_COMPILER = """

import torch

{knobs}

torch._dynamo.config.recompile_limit = 1024  # each workload is compiled for its own shapes
_compile = torch.compile(dynamic=False, options={{{options}}})
"""
_FUNCTION = "run = _compile(run)\n"
_MODULE = "Model.forward = _compile(Model.forward)\n"

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution

Point = tuple[int, ...]  # an index into each knob's values

_RANDOM_TRIALS = 4  # before Optuna fits a model. Its default of ten would be most of a short job.
_SUGGESTIONS = 8  # if this many are all repeats, the nearest new point is taken
_MAX_LISTED = 4096
_HINTS = 3  # the attempts after the default that may follow other problems' winners
_FAILURES = 4  # a kernel is abandoned if this many points fail and none passes

_COMPILE_SECONDS = 300  # torch.compile takes half a minute to start, and minutes to autotune
_EXPLORING = 0.25  # the share of attempts that go to any kernel, where the rest go to the fastest
_NEAR = 0.6  # the share that go to a well-tuned kernel's neighbours, where the rest go to Optuna's choice


def compiled_reference(problem: Problem, device: str) -> Solution:
    options = _OPTIONS if device == "cpu" else _OPTIONS + _GPU_OPTIONS
    compiler = _COMPILER.format(
        knobs="\n".join(f"{option.upper()} = 0  # knob: 0, 1" for option in options),
        options=", ".join(f'"{option}": bool({option.upper()})' for option in options),
    )
    source = (
        problem.source.rstrip() + "\n" + compiler + (_MODULE if isinstance(problem, KernelBenchProblem) else _FUNCTION)
    )
    return reference_solution(problem).with_entry_source(source).model_copy(update={"name": "torch.compile"})


def _followed(knob: Knob, turn: tuple[Value, Value]) -> int | None:
    """The place among a knob's values that repeats another kernel's turn of it.

    Kernels count in different units, so what carries over is a factor, such as twice the default, and not the value.
    """
    numbers: list[Any] = [*turn, knob.default, *knob.values]
    if not all(isinstance(number, int | float) and number > 0 for number in numbers):
        return knob.values.index(turn[1]) if turn[1] in knob.values else None
    before, after, default, *values = map(math.log, numbers)
    return min(range(len(values)), key=lambda place: abs(values[place] - (default + after - before)))


class Space:
    """The search space of one kernel, with the speed-up of each point that has been judged."""

    def __init__(self, solution: Solution, history: Iterable[Attempt]) -> None:
        self.solution, self.knobs = overridable(solution), knobs_of(solution)
        self.default = tuple(knob.values.index(knob.default) for knob in self.knobs)
        self.size = math.prod(len(knob.values) for knob in self.knobs)
        self.speedups: dict[Point, float] = {}  # zero for a failure
        key = kernel_key(solution)
        for attempt in history:
            if kernel_key(tried := attempt.proposal.solution) == key:
                values = {knob.name: knob.default for knob in valid_knobs(tried)} | attempt.proposal.defines
                self.record(self._moved(self.default, values), attempt.outcome)

    @property
    def best(self) -> Point:
        return max(self.speedups, key=self.speedups.__getitem__, default=self.default)

    @property
    def best_speedup(self) -> float:
        return self.speedups.get(self.best, 0)

    def record(self, point: Point, outcome: Outcome) -> None:
        self.speedups[point] = (outcome.speedup or 0) if outcome.passed else 0

    def defines(self, point: Point) -> dict[str, Value]:
        return {knob.name: knob.values[place] for knob, place in zip(self.knobs, point, strict=True)}

    def choose(
        self,
        hints: Sequence[Hint],
        claim: Callable[[Point], bool],
        rng: random.Random,
        *,
        near: bool = False,
    ) -> Point | None:
        """A setting that has not been judged and that `claim` grants, if there is one."""
        if len(self.speedups) >= min(self.size, self.size if self.best_speedup else _FAILURES):
            return None
        candidates = itertools.chain(
            [self.default],
            self._hinted(hints) if len(self.speedups) <= _HINTS else (),
            () if near else self._suggestions(rng),
            self._nearest_first(rng),
        )
        return next((point for point in candidates if point not in self.speedups and claim(point)), None)

    def _hinted(self, hints: Sequence[Hint]) -> Iterator[Point]:
        """Turn the knobs as other problems' winners did: first each to their median, then as each winner in turn."""
        places = [
            [_followed(knob, hint[knob.name]) if knob.name in hint else None for knob in self.knobs] for hint in hints
        ]
        votes = ([place for place in column if place is not None] for column in zip(*places, strict=True))
        for point in [[statistics.median_high(vote) if vote else None for vote in votes], *places] if hints else []:
            yield tuple(default if place is None else place for place, default in zip(point, self.default, strict=True))

    def _moved(self, point: Point, values: Mapping[str, Value]) -> Point:
        return tuple(
            knob.values.index(values[knob.name]) if values.get(knob.name) in knob.values else place
            for knob, place in zip(self.knobs, point, strict=True)
        )

    def _suggestions(self, rng: random.Random) -> Iterator[Point]:
        """Yields Optuna's suggestions. The study is rebuilt from the results, so that the ledger is the only state."""
        from optuna.distributions import CategoricalDistribution, IntDistribution

        axes: dict[str, BaseDistribution] = {}
        for knob in self.knobs:
            count = len(knob.values)
            axes[knob.name] = IntDistribution(0, count - 1) if knob.ordered else CategoricalDistribution(range(count))
        study = self._study(axes, rng.getrandbits(32))
        for _ in range(_SUGGESTIONS):
            suggested = study.ask(axes).params
            yield tuple(suggested[name] for name in axes)

    def _study(self, axes: dict[str, "BaseDistribution"], seed: int) -> "Study":
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        study = optuna.create_study(direction="maximize", sampler=sampler)
        study.add_trials(
            optuna.create_trial(params=dict(zip(axes, point, strict=True)), distributions=axes, value=speedup)
            for point, speedup in self.speedups.items()
        )
        return study

    def _nearest_first(self, rng: random.Random) -> Iterator[Point]:
        places, best = [range(len(knob.values)) for knob in self.knobs], self.best
        if self.size <= _MAX_LISTED:
            points = rng.sample(list(itertools.product(*places)), self.size)
        else:
            points = [tuple(map(rng.choice, places)) for _ in range(_MAX_LISTED)]
        yield from sorted(points, key=lambda point: math.dist(point, best))


class Claims:
    """The points that copies of a worker are judging now, so that two copies never try the same one."""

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
        spaces, rng = _spaces(task), random.Random(task.seed)
        with self._claims.turn(task.name) as claim:

            def is_open(space: Space, point: Point) -> bool:
                return task.admits(space.defines(point)) and claim(space, point)

            for _ in range(task.attempts):
                if stop.is_set():
                    return
                near = task.well_tuned and rng.random() < _NEAR
                for space in _most_promising_first(spaces, rng):
                    point = space.choose(task.hints, functools.partial(is_open, space), rng, near=near)
                    if point is not None:
                        break
                else:
                    raise Exhausted("" if any(space.knobs for space in spaces) else f"on {task.name}, {NO_KNOBS}")
                defines = space.defines(point)
                note = " ".join([space.solution.entry_file, *(f"{name}={value}" for name, value in defines.items())])
                space.record(point, submit(Proposal(space.solution, defines, note)))


def _starts(task: Task) -> list[Solution]:
    """The starting kernels in the worker's language or, if it names none, in any language that is installed."""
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
    for attempt in filter(None, (task.best, *task.archive)):
        solution = attempt.proposal.solution
        if _suits(solution, task) and all(kernel_key(solution) != kernel_key(space.solution) for space in spaces):
            with suppress(FileError):  # another worker wrote it, and may have got the knobs wrong
                spaces.append(Space(solution, (attempt, *task.history)))
    return spaces


def _most_promising_first(spaces: list[Space], rng: random.Random) -> list[Space]:
    """Order the kernels. Each is judged with its defaults before any is tuned."""
    exploring = rng.random() < _EXPLORING
    return sorted(
        spaces,
        key=lambda space: (space.default in space.speedups, rng.random() if exploring else -space.best_speedup),
    )
