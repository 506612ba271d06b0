"""Problems, which say what to compute, on which inputs and how accurately. A problem's code is trusted."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge.problem import flashinfer
from warpsmith.judge.problem.base import Input, Problem, Size, Tolerance, Workload
from warpsmith.judge.problem.documents import Document, read_documents
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS, ExecBenchProblem
from warpsmith.judge.problem.gpu_mode import TASK, GpuModeProblem
from warpsmith.judge.problem.kernelbench import KernelBenchProblem

__all__ = [
    "ExecBenchProblem",
    "GpuModeProblem",
    "Input",
    "KernelBenchProblem",
    "Problem",
    "Size",
    "Tolerance",
    "Workload",
    "load_problem",
]


def load_problem(path: str | os.PathLike[str], sizes: Mapping[str, Size] | None = None) -> Problem:
    """An SOL-ExecBench folder, a KernelBench file, a FlashInfer-Bench definition or a GPU MODE task.

    `sizes` replaces axes, or module-level values, by name.
    """
    path, sizes = Path(path), sizes or {}
    if path.is_dir():
        path /= TASK if (path / TASK).exists() and not (path / DEFINITION).exists() else DEFINITION
    elif not path.exists():
        raise FileError(f"{path} does not exist")
    match path.suffix.lower():
        case ".py":
            return KernelBenchProblem.read(path, sizes)
        case ".json":
            return ExecBenchProblem.read(path, _workloads_of(path), sizes)
        case ".jsonl":
            return ExecBenchProblem.read(path.with_name(DEFINITION), read_documents(path), sizes)
        case ".yml" | ".yaml":
            return GpuModeProblem.read(path, sizes)
    raise FileError(
        f"{path} should be a folder with {DEFINITION} and {WORKLOADS}, a KernelBench .py file, or a GPU MODE {TASK}"
    )


def _workloads_of(definition: Path) -> Iterator[Document]:
    beside = definition.with_name(WORKLOADS)
    root = None if beside.exists() else flashinfer.data_set_of(definition)
    yield from flashinfer.workloads(root, definition) if root else read_documents(beside)
