"""A problem as a job sees it: with its starting kernels, its baseline, and the rules that it is judged under."""

import glob
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warpsmith.errors import FileError
from warpsmith.jit.cache import fingerprint
from warpsmith.jit.tuning import Choice
from warpsmith.judge import load_problem, read_solution
from warpsmith.judge.problem import Problem
from warpsmith.judge.problem.documents import read_text
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS
from warpsmith.judge.solution import Solution
from warpsmith.judge.solution.loading import KERNELBENCH_FILE
from warpsmith.judge.solution.recipe import uses_cuda

_KERNEL_SUFFIXES = (".cpp", ".cu", ".py", ".json")
_KERNEL_NAME = re.compile(r"(^|\.)(start([_.-][^/]*)?|start\d+|baseline)\.\w+$")


@dataclass(frozen=True)
class Target:
    name: str  # safe as the name of a folder
    path: Path
    problem: Problem
    files: dict[str, str]  # the problem's files, as they were read
    starts: tuple[Solution, ...]  # the baseline first
    baseline: Solution | None  # or else the reference
    libraries: bool  # whether a solution may call libraries
    identity: str  # a hash of everything that must match for two attempts to be comparable
    choices: tuple[Choice[Any], ...] = ()  # for one of Warpsmith's own kernels: its tiles in each workload

    def is_for(self, kind: str) -> bool:
        """Whether this kind of worker may take it. The tuning table holds only settings, so only a search tunes."""
        return kind == "search" or not self.choices

    def admits(self, defines: Mapping[str, Any]) -> bool:
        """Whether these settings of the knobs are worth an attempt."""
        return all(choice.given(defines) for choice in self.choices)


def is_problem(path: Path) -> bool:
    """Whether a path that a wildcard matched is a problem, and not a note, a cache or a starting kernel."""
    if path.is_dir():
        return (path / DEFINITION).exists() or (path / WORKLOADS).exists()
    return path.suffix == ".py" and not path.name.startswith("_") and not _KERNEL_NAME.search(path.name)


def read_target(path: Path, device: str, libraries: bool) -> Target:
    """Read a problem with its kernels.

    Those are `start*.*` and `baseline.*` in a problem's folder, or `NAME.start*.*` and so on beside `NAME.py`.
    """
    path = path.parent if path.name in (DEFINITION, WORKLOADS) else path
    if path.is_file() and path.suffix.lower() != ".py":
        raise FileError(f"{path} should be a folder with {DEFINITION} and {WORKLOADS}, or a KernelBench .py file")
    problem = load_problem(path)
    if path.is_dir():
        name, folder, prefix = path.name, path, ""
        files = {file: read_text(path / file) for file in (DEFINITION, WORKLOADS)}
    else:
        name, folder, prefix = path.stem, path.parent, glob.escape(f"{path.stem}.")
        files = {KERNELBENCH_FILE: read_text(path)}
    files |= {f"{module}.py": source for module, source in problem.modules.items()}

    def kernels(pattern: str) -> list[Solution]:
        paths = sorted(folder.glob(prefix + pattern))
        return [read_solution(kernel) for kernel in paths if kernel.suffix in _KERNEL_SUFFIXES]

    given = kernels("baseline.*")
    baselines = [kernel for kernel in given if suits(kernel, device)]
    if given and len(baselines) != 1:
        raise FileError(f"{path} has {len(baselines)} baselines that run on {device}; it should have one")
    starts = (*baselines, *(kernel for kernel in kernels("start*.*") if suits(kernel, device)))
    rules = [device.partition(":")[0], str(libraries), *(text for b in baselines for text in b.files.values())]
    return Target(
        name=re.sub(r"[^\w.+-]", "_", name).lstrip(".") or "_",
        path=path,
        problem=problem,
        files=files,
        starts=starts,
        baseline=baselines[0] if baselines else None,
        libraries=libraries,
        identity=fingerprint([*files.values(), *rules]),
    )


def suits(solution: Solution, device: str) -> bool:
    if solution.is_python:
        return device != "cpu" or solution.spec.languages == ("pytorch",)
    return uses_cuda(solution) == (device != "cpu")
