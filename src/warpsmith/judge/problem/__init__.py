"""Problems, which say what to compute, on which inputs and how accurately. A problem's code is trusted."""

import os
from collections.abc import Mapping
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge.problem.base import Input, Problem, Size, Tolerance, Workload
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS, ExecBenchProblem
from warpsmith.judge.problem.kernelbench import KernelBenchProblem

__all__ = [
    "ExecBenchProblem",
    "Input",
    "KernelBenchProblem",
    "Problem",
    "Size",
    "Tolerance",
    "Workload",
    "load_problem",
]


def load_problem(path: str | os.PathLike[str], sizes: Mapping[str, Size] | None = None) -> Problem:
    """An SOL-ExecBench folder or a KernelBench file. `sizes` replaces axes, or module-level values, by name."""
    path = Path(path)
    if path.is_dir():
        return ExecBenchProblem.read(path / DEFINITION, path / WORKLOADS, sizes or {})
    if not path.exists():
        raise FileError(f"{path} does not exist")
    match path.suffix.lower():
        case ".py":
            return KernelBenchProblem.read(path, sizes or {})
        case ".json":
            return ExecBenchProblem.read(path, path.with_name(WORKLOADS), sizes or {})
        case ".jsonl":
            return ExecBenchProblem.read(path.with_name(DEFINITION), path, sizes or {})
    raise FileError(f"{path} should be a folder with {DEFINITION} and {WORKLOADS}, or a KernelBench .py file")
