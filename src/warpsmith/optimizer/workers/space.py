"""One kernel's settings: those that have been judged, and Optuna's choice of the next."""

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from warpsmith.judge.solution import Solution
from warpsmith.optimizer.task import Attempt, Outcome
from warpsmith.optimizer.workers.knobs import Value, knobs_of, overridable

if TYPE_CHECKING:
    from optuna import Study
    from optuna.distributions import BaseDistribution

Point = tuple[int, ...]  # a place in each knob's values

_RANDOM_TRIALS = 4  # before Optuna fits a model. Its default of ten would be most of a short job.
_SUGGESTIONS = 8  # that may all be repeats, before the nearest new setting is taken
_MAX_LISTED = 4096
_HINTS = 2
_FAILURES = 4  # with no pass, after which the fault is the kernel's and not a setting's


class Space:
    def __init__(self, solution: Solution, history: Iterable[Attempt]) -> None:
        self.solution, self.knobs = overridable(solution), knobs_of(solution)
        self.default = tuple(knob.values.index(knob.default) for knob in self.knobs)
        self.size = math.prod(len(knob.values) for knob in self.knobs)
        self.speedups: dict[Point, float] = {}  # zero for a failure
        for attempt in history:
            if attempt.proposal.solution.sources in (self.solution.sources, solution.sources):
                self.record(self._moved(self.default, attempt.proposal.defines), attempt.outcome)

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
        hints: Iterable[Mapping[str, Value]],
        claim: Callable[[Point], bool],
        chance: random.Random,
        *,
        near: bool = False,
    ) -> Point | None:
        """A setting that has not been judged and that `claim` grants, if there is one."""
        if len(self.speedups) >= min(self.size, self.size if self.best_speedup else _FAILURES):
            return None
        candidates = itertools.chain(
            [self.default],
            (self._moved(self.default, hint) for hint in itertools.islice(hints, _HINTS)),
            () if near else self._suggestions(chance),
            self._nearest_first(chance),
        )
        return next((point for point in candidates if point not in self.speedups and claim(point)), None)

    def _moved(self, point: Point, values: Mapping[str, Value]) -> Point:
        return tuple(
            knob.values.index(values[knob.name]) if values.get(knob.name) in knob.values else place
            for knob, place in zip(self.knobs, point, strict=True)
        )

    def _suggestions(self, chance: random.Random) -> Iterator[Point]:
        """From a study made afresh from the results, so that the ledger is the only state."""
        from optuna.distributions import CategoricalDistribution, IntDistribution

        axes: dict[str, BaseDistribution] = {}
        for knob in self.knobs:
            count = len(knob.values)
            axes[knob.name] = IntDistribution(0, count - 1) if knob.ordered else CategoricalDistribution(range(count))
        study = self._study(axes, chance.getrandbits(32))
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

    def _nearest_first(self, chance: random.Random) -> Iterator[Point]:
        places, best = [range(len(knob.values)) for knob in self.knobs], self.best
        if self.size <= _MAX_LISTED:
            points = chance.sample(list(itertools.product(*places)), self.size)
        else:
            points = [tuple(map(chance.choice, places)) for _ in range(_MAX_LISTED)]
        yield from sorted(points, key=lambda point: math.dist(point, best))
