"""`ws.capture`: profiles a model, and writes its hot parts as the problems of a plan."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from warpsmith.errors import ArgumentError, FileError, WarpsmithError, shown
from warpsmith.optimizer.capture import INPUTS_FILE
from warpsmith.optimizer.capture.examples import Examples
from warpsmith.optimizer.capture.problems import (
    Distribution,
    Shapes,
    Unfit,
    family_of,
    has_free_output_sizes,
    operands_of,
    problem_files,
    shapes_of,
)
from warpsmith.optimizer.capture.profiling import PartFinder, Profile, Site, intercepted, working_copy
from warpsmith.optimizer.capture.tracing import Trace
from warpsmith.optimizer.report import counted, duration
from warpsmith.optimizer.scaffold import plan_text, write_all

_RUNS = 5
_MAX_WORKLOADS = 8  # of one problem; the judge times each for every attempt
_REASONS = 3
_WORD_BREAK = r"(?<=\w)(?=[A-Z][a-z])|(?<=[a-z]{2})(?=[A-Z])|\W"  # in LlamaRMSNorm, but not in ReLU


@dataclass(frozen=True)
class CapturedProblem:
    name: str
    share: float  # of the model's time
    modules: tuple[str, ...]  # their paths in the model
    workloads: int


@dataclass(frozen=True)
class Capture:
    """What `capture` wrote. Print it for a table."""

    plan: Path
    seconds: float  # of one run of the examples
    problems: tuple[CapturedProblem, ...]  # the hottest first
    left_out: dict[str, str]  # hot parts that cannot be judged, and why

    def __str__(self) -> str:
        share = sum(problem.share for problem in self.problems)
        lines = [f"{self.plan} covers {share:.0%} of {duration(self.seconds)}:"]
        lines += [
            f"{one.share:7.1%}  {one.name}: {counted(len(one.modules), 'module')}, {counted(one.workloads, 'shape')}"
            for one in self.problems
        ]
        return "\n".join([*lines, *(f"{name} is left out: {reason}" for name, reason in self.left_out.items())])


@dataclass
class _Group:
    """The parts of one problem."""

    workloads: list[Trace]
    sites: list[Site]
    share: float


def capture(
    model: nn.Module,
    example_inputs: object,
    out: str | os.PathLike[str] = "job",
    *,
    modules: Sequence[str | type[nn.Module]] | None = None,
    min_share: float = 0.01,
) -> Capture:
    """Profile `model`, and write `out/PLAN.md` with a problem for each hot part. No file is replaced.

    `example_inputs` is a tensor, a tuple of arguments, a dictionary of keyword arguments, a list of such tuples or
    dictionaries, or a function that takes the model and runs it. `modules` names the classes to capture; by default
    they are the largest submodules that one kernel could compute. A problem with less than `min_share` of the time is
    not written.
    """
    if isinstance(min_share, bool) or not isinstance(min_share, int | float) or not 0 <= min_share <= 1:
        raise ArgumentError(f"min_share is {shown(min_share)}; it should be from 0 to 1", "min_share")
    model, examples, plan = working_copy(model), Examples.of(example_inputs), Path(out, "PLAN.md")
    classes = None if modules is None else _class_names(modules, model)
    if os.path.lexists(plan):
        raise FileError(f"{plan} exists; move it, or name another folder")
    finder = PartFinder(model, examples)
    if not (parts := finder.outermost(classes)):
        raise WarpsmithError(f"no part of the model can be captured{_reasons(finder.refusals, model)}")
    profile = Profile(model, examples, parts)
    for _ in range(_RUNS):
        profile.run()
    groups = sorted(_groups(parts, profile), key=lambda group: -group.share)
    if not (hot := [group for group in groups if group.share >= min_share]):
        raise WarpsmithError(f"the hottest part takes {groups[0].share:.1%} of the time, which is under min_share")

    values = _distributions(model, examples, {group.sites[0]: parts[group.sites[0]] for group in hot})
    files: dict[Path, str | bytes] = {}
    problems, left_out = [], {}
    for name, group in zip(_names(hot, model), hot, strict=True):
        paths = tuple(dict.fromkeys(site.module for site in group.sites))
        kinds = sorted({type(model.get_submodule(path)).__name__ for path in paths})
        description = f"{' and '.join(kinds)}: {counted(len(paths), 'module')}, such as {paths[0] or 'the model'}"
        try:
            written = problem_files(name, description, kinds, group.workloads, values[group.sites[0]])
        except Unfit as reason:
            left_out[name] = str(reason)
            continue
        files |= {plan.parent / "problems" / name / file: text for file, text in written.items()}
        problems.append(CapturedProblem(name, group.share, paths, len(group.workloads)))
    if not problems:
        raise WarpsmithError("; ".join(f"{name} cannot be captured: {reason}" for name, reason in left_out.items()))

    settings = "shares:  # of the model's time, which the planner's effort follows\n"
    settings += "".join(f"  {json.dumps(problem.name)}: {max(problem.share, 1e-6):.3g}\n" for problem in problems)
    if saved := examples.saved():
        files[plan.with_name(INPUTS_FILE)] = saved
        settings += f"inputs: {INPUTS_FILE}  # on which ws.apply tries the winners\n"
    write_all({plan: plan_text("problems/*", hot[0].workloads[0].outputs[0].device.type, settings)} | files)
    return Capture(plan, profile.total, tuple(problems), left_out)


def _class_names(modules: Sequence[str | type[nn.Module]], model: nn.Module) -> set[str]:
    wanted = [modules] if isinstance(modules, str | type) else modules
    names = {getattr(kind, "__name__", str(kind)) for kind in wanted}
    present = {type(module).__name__ for module in model.modules()}
    if not names or not names <= present:
        message = f"modules is {shown(modules)}; it should name classes of the model: {', '.join(sorted(present))}"
        raise ArgumentError(message, "modules")
    return names


def _reasons(refusals: Mapping[str, str], model: nn.Module) -> str:
    by_class = {type(model.get_submodule(path)).__name__: reason for path, reason in refusals.items()}
    reasons = [f". {kind}: {reason}" for kind, reason in by_class.items()][-_REASONS:]
    return "".join(reasons) or ": the examples did not call the module that they were given"


def _groups(parts: Mapping[Site, Trace], profile: Profile) -> Iterator[_Group]:
    families: defaultdict[object, defaultdict[Shapes, list[Site]]] = defaultdict(lambda: defaultdict(list))
    for site, traced in parts.items():
        families[family_of(traced)][shapes_of(traced)].append(site)
    seconds = profile.seconds

    def time_of(sites: Sequence[Site]) -> float:
        return sum(seconds[site] for site in sites)

    for by_shapes in families.values():
        hottest = sorted(by_shapes, key=lambda shapes: -time_of(by_shapes[shapes]))[:_MAX_WORKLOADS]
        workloads = [by_shapes[shapes] for shapes in sorted(hottest)]
        apart = has_free_output_sizes([parts[sites[0]] for sites in workloads])
        for together in [[sites] for sites in workloads] if apart else [workloads]:
            sites = [site for sites in together for site in sites]
            yield _Group([parts[sites[0]] for sites in together], sites, time_of(sites) / profile.total)


def _distributions(model: nn.Module, examples: Examples, parts: Mapping[Site, Trace]) -> dict[Site, list[Distribution]]:
    """The values that each of these parts reads in its first call."""
    found = {}

    def observe(site: Site, tensors: list[Tensor], call: Callable[[], Any]) -> Any:
        if site in parts and site not in found:
            operands = operands_of(parts[site], model.get_submodule(site.module), tensors)
            found[site] = [Distribution.of(x, learned=isinstance(x, nn.Parameter)) for x in operands]
        return call()

    with intercepted(model, {site.module for site in parts}, observe):
        examples.run(model)
    if found.keys() != parts.keys():
        raise ArgumentError("example_inputs made other calls when it ran again; it should do the same each time")
    return found


def _names(groups: Sequence[_Group], model: nn.Module) -> Iterator[str]:
    """Each problem is named for its class, and where that is not enough, for its first weight's shape too."""
    classes = (type(model.get_submodule(group.sites[0].module)).__name__ for group in groups)
    words = (re.sub(_WORD_BREAK, "_", name, flags=re.ASCII) for name in classes)
    stems = [name.lower().strip("_") or "module" for name in words]
    seen: Counter[str] = Counter()
    for stem, group in zip(stems, groups, strict=True):
        inputs = group.workloads[0].inputs
        shape = next((operand for operand in inputs if isinstance(operand.origin, str)), inputs[0]).spec.shape
        name = stem if stems.count(stem) == 1 else f"{stem}_{'x'.join(map(str, shape))}"
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}_{seen[name]}"
