"""`ws.apply`: puts a job's winners into a model, where they are right and make it faster."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from warpsmith.errors import ArgumentError, FileError, WarpsmithError, shown
from warpsmith.judge.problem import ExecBenchProblem, load_problem
from warpsmith.judge.problem.documents import read_document
from warpsmith.judge.problem.execbench import DEFINITION
from warpsmith.judge.ratio import Ratio
from warpsmith.measure.timer import alternating
from warpsmith.optimizer.capture import INPUTS_FILE
from warpsmith.optimizer.capture.examples import Examples
from warpsmith.optimizer.capture.guards import Case, GuardedForward
from warpsmith.optimizer.capture.ops import register
from warpsmith.optimizer.capture.problems import tolerance_of, workload_for
from warpsmith.optimizer.capture.profiling import Clock, PartFinder, Profile, Site, intercepted, working_copy
from warpsmith.optimizer.capture.tracing import ModuleT, Trace, shared_copy
from warpsmith.optimizer.report import counted

_logger = logging.getLogger(__name__)

_PROFILE_RUNS = 5
_MIN_GAIN = 1.02
_ROUNDS = 9
_GROWTH = 4  # how many times a part's tolerance the model's outputs may be off by default


@dataclass
class AppliedWinner:
    """What became of one winner on one of its workloads."""

    problem: str
    workload: str
    modules: tuple[str, ...] = ()
    speedup: float | None = None  # of these modules, inside the model
    left_out: str = ""  # why, if it is


@dataclass
class Applied:
    """What `apply` found. Print it for a table."""

    winners: list[AppliedWinner] = field(default_factory=list)
    speedup: float = 1.0  # of the whole model on the examples
    interval: tuple[float, float] = (1.0, 1.0)
    error: float = 0.0  # of the model's outputs, relative to their root mean square

    def __str__(self) -> str:
        low, high = self.interval
        lines = [
            f"The model is {self.speedup:.2f}× as fast ({low:.2f} to {high:.2f}); outputs differ by {self.error:.1g}"
        ]
        for one in self.winners:
            modules = counted(len(one.modules), "module")
            fate = f"left out: {one.left_out}" if one.left_out else f"{one.speedup:.2f}× in {modules}"
            lines.append(f"  {one.workload}: {fate}")
        return "\n".join(lines)


@dataclass
class _Candidate:
    report: AppliedWinner
    cases: dict[Site, Case]


def apply(
    model: ModuleT, results: str | os.PathLike[str], example_inputs: object = None, *, tolerance: float | None = None
) -> ModuleT:
    """A copy of `model` that shares its weights and runs the winners in `results`. `model` is left as it is.

    Each winner is tried on `example_inputs`, by default those that `capture` was given, and is left out unless it is
    right and faster there. `tolerance` is how far the model's outputs may move, relative to their root mean square.
    The copy's attribute `applied` says what happened. The winners run in this process, with no sandbox.
    """
    if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
        raise ArgumentError(f"tolerance is {shown(tolerance)}; it should be a number, 0 or more", "tolerance")
    original, folder = working_copy(model), Path(results)
    winners = _winners(folder)
    if example_inputs is None and not (folder / INPUTS_FILE).exists():
        raise ArgumentError(f"example_inputs is missing; {folder} has none saved, so pass what you gave to capture")
    examples = Examples.load(folder / INPUTS_FILE) if example_inputs is None else Examples.of(example_inputs)

    trial = _Trial(original, examples)
    candidates = trial.faster(trial.right(trial.matched(winners)))
    candidates = trial.faster_overall(trial.right_overall(candidates, tolerance))
    if not candidates:
        _logger.warning("ws.apply has put no winner into the model. %s", trial.report)
    fast = _with_winners(model, candidates)
    vars(fast)["applied"] = trial.report
    return fast


def _winners(results: Path) -> dict[Path, tuple[ExecBenchProblem, list[str]]]:
    """Each captured problem that has a winner, with the classes that it came from."""
    if not (results / "summary.json").is_file():
        raise FileError(f"{results} has no summary.json; it should be the --out folder of `warpsmith optimize`")
    winners = {}
    for solution in sorted(results.glob("best/*/solution.json")):
        if (solution.parent / DEFINITION).exists() and isinstance(
            problem := load_problem(solution.parent), ExecBenchProblem
        ):
            winners[solution.parent] = problem, read_document(solution.with_name(DEFINITION)).value.get("captured_from")
    if winners and not any(classes for _, classes in winners.values()):
        raise FileError(
            f"the problems in {results} should be those that ws.capture wrote; ws.load_solution loads others"
        )
    return {folder: (problem, classes) for folder, (problem, classes) in winners.items() if classes}


def _with_winners(model: ModuleT, candidates: Iterable[_Candidate]) -> ModuleT:
    cases = defaultdict(list)
    for candidate in candidates:
        for site, case in candidate.cases.items():
            cases[site.module].append(case)
    fast = shared_copy(model)
    for path, own in cases.items():
        module = fast.get_submodule(path)
        module.forward = GuardedForward(module, own)
    return fast


class _Trial:
    """The checks that winners go through, in order. Each returns those that are left, and reports on the others."""

    def __init__(self, model: nn.Module, examples: Examples) -> None:
        self._model, self._examples, self.report = model, examples, Applied()

    def matched(self, winners: Mapping[Path, tuple[ExecBenchProblem, list[str]]]) -> list[_Candidate]:
        """Find the parts that compute each winner's problem, at the sizes at which it was judged."""
        parts = PartFinder(self._model, self._examples).outermost(
            {name for _, classes in winners.values() for name in classes},
            lambda traced: any(workload_for(problem, traced) for problem, _ in winners.values()),
        )
        candidates = []
        for folder, (problem, _) in winners.items():
            for workload in problem.workloads:
                own = {site: traced for site, traced in parts.items() if workload_for(problem, traced) == workload.uuid}
                report = AppliedWinner(problem.name, workload.uuid, tuple(dict.fromkeys(site.module for site in own)))
                self.report.winners.append(report)
                if not own:
                    report.left_out = "no module computes it on these examples"
                    continue
                op = register(folder, problem)
                candidates.append(_Candidate(report, {s: Case(s.signature, t, op) for s, t in own.items()}))
        return candidates

    def right(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Compare every call with the module's own, on the model's real weights and activations."""
        owners = {site: candidate.report for candidate in candidates for site in candidate.cases}
        cases = {site: case for candidate in candidates for site, case in candidate.cases.items()}
        guarded = {site: GuardedForward(self._model.get_submodule(site.module), [cases[site]]) for site in cases}

        def compare(site: Site, tensors: list[Tensor], call: Any) -> Any:
            expected = call()
            if site in owners and not owners[site].left_out:
                try:
                    error = _error(guarded[site](*call.args, **call.keywords), expected)
                except Exception as failure:
                    detail = str(failure) if isinstance(failure, WarpsmithError) else repr(failure)
                    owners[site].left_out = f"it fails here: {detail}"
                else:
                    if not error <= _part_tolerance(cases[site].trace):
                        owners[site].left_out = f"it is off by {error:.1g} in {site.module or 'the model'}"
            return expected

        with intercepted(self._model, {site.module for site in cases}, compare):
            self._examples.run(self._model)
        return _remaining(candidates)

    def faster(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Time each inside the model, with its guards and the operator's overhead."""
        if not candidates:
            return []
        parts = {site: case.trace for candidate in candidates for site, case in candidate.cases.items()}
        models = self._model, _with_winners(self._model, candidates)
        profiles = [Profile(model, self._examples, parts) for model in models]
        for order in alternating(profiles, _PROFILE_RUNS):
            for profile in order:
                profile.run()
        before, after = (profile.seconds for profile in profiles)
        for candidate in candidates:
            seconds = sum(after[site] for site in candidate.cases)
            speedup = candidate.report.speedup = sum(before[site] for site in candidate.cases) / (seconds or math.inf)
            if speedup < _MIN_GAIN:
                candidate.report.left_out = f"it is {speedup:.2f}× as fast inside the model"
        return _remaining(candidates)

    def right_overall(self, candidates: Sequence[_Candidate], tolerance: float | None) -> list[_Candidate]:
        """Compare the model's outputs. If all the winners together move them too far, take them one at a time."""
        if not candidates:
            return []
        if tolerance is None:
            tolerance = _GROWTH * max(_part_tolerance(case.trace) for one in candidates for case in one.cases.values())
        expected = self._examples.run(self._model)

        def error_with(chosen: Sequence[_Candidate]) -> float:
            return _error(self._examples.run(_with_winners(self._model, chosen)), expected)

        if (error := error_with(candidates)) <= tolerance:
            self.report.error = error
            return list(candidates)
        kept: list[_Candidate] = []
        for candidate in candidates:
            if (error := error_with([*kept, candidate])) <= tolerance:
                kept.append(candidate)
                self.report.error = error
            else:
                candidate.report.left_out = f"the model's outputs move by {error:.1g}; tolerance is {tolerance:.1g}"
        return kept

    def faster_overall(self, candidates: Sequence[_Candidate]) -> list[_Candidate]:
        """Time the whole model with no instruments in it. Kernels that are quicker may still slow their neighbours."""
        if not candidates:
            return []
        models = self._model, _with_winners(self._model, candidates)
        clock = Clock(case.trace for candidate in candidates for case in candidate.cases.values())
        seconds: dict[nn.Module, list[float]] = {model: [] for model in models}
        last = None
        for order in alternating(models, _ROUNDS):
            for model in order:
                if model is not last:  # in use, the caches hold this model's weights and not the other's
                    self._examples.run(last := model)
                start = clock.mark()
                self._examples.run(model)
                seconds[model].append(clock.between(start, clock.mark()))
        ratio = Ratio.of(seconds[models[1]], seconds[models[0]], overhead=0, bias=0)
        if ratio.value <= 1:
            for candidate in candidates:
                candidate.report.left_out = f"with the winners, the model is {ratio.value:.2f}× as fast"
            self.report.error = 0.0
            return []
        self.report.speedup, self.report.interval = ratio.value, (ratio.low, ratio.high)
        return list(candidates)


def _remaining(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    return [candidate for candidate in candidates if not candidate.report.left_out]


def _part_tolerance(traced: Trace) -> float:
    return tolerance_of([*(operand.spec.dtype for operand in traced.inputs), *(spec.dtype for spec in traced.outputs)])


def _error(got: object, expected: object) -> float:
    """The largest error among the tensors: relative root mean square, or for integers the share that differ."""
    ours, theirs = ([leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in (got, expected))
    texts = [[leaf for leaf in tree_leaves(tree) if isinstance(leaf, str | int)] for tree in (got, expected)]
    if texts[0] != texts[1] or [(x.shape, x.dtype) for x in ours] != [(x.shape, x.dtype) for x in theirs]:
        return math.inf
    errors = [0.0]
    for x, y in zip(ours, theirs, strict=True):
        if not y.is_floating_point():
            errors.append(float((x != y).sum()) / max(1, y.numel()))
            continue
        wide = torch.float64 if y.dtype == torch.float64 else torch.float32
        x, y = x.to(wide), y.to(wide)
        difference = torch.where((x == y) | (x.isnan() & y.isnan()), 0, x - y).norm()
        error = float(difference / y.nan_to_num(0, 0, 0).norm()) if difference != 0 else 0.0
        errors.append(math.inf if math.isnan(error) else error)
    return max(errors)
