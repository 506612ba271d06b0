"""GPU MODE's problems: a task.yml, and a reference.py with `generate_input` and `ref_kernel`."""

import ast
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
import yaml
from pydantic import Field, ValidationError
from torch.utils._pytree import tree_flatten, tree_structure, tree_unflatten

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge.problem import code
from warpsmith.judge.problem.base import Input, Problem, Size, Tolerance, Workload, flatten_outputs
from warpsmith.judge.problem.documents import Schema, read_text
from warpsmith.judge.problem.limits import AllocationGuard, MemoryBudget
from warpsmith.judge.problem.randomness import seeded
from warpsmith.validation import field_name, requirement

TASK = "task.yml"

_REFERENCE = "reference.py"
_NOT_MODULES = ("submission.py", "eval.py", _REFERENCE)
_EVERY_INPUT = range(1 << 31)  # its harness lets a kernel write any, and often passes the output's buffer as one
_DEFAULT_BOUNDS = {"atol": 1e-8, "rtol": 1e-5}  # of `match_reference`, in its utils.py


class _File(Schema):
    name: str
    source: str


class _Task(Schema):
    files: tuple[_File, ...]
    tests: tuple[dict[str, Any], ...] = ()
    benchmarks: tuple[dict[str, Any], ...] = Field(min_length=1)


@dataclass(frozen=True)
class GpuModeProblem(Problem):
    """Its kernels take one nested value. The inputs are that value's structure, and then its leaves."""

    arguments: dict[str, dict[str, Any]]  # of `generate_input`, by the workload's uuid

    @classmethod
    def read(cls, path: Path, sizes: Mapping[str, Size]) -> Self:
        task, path = _read_task(path), path.absolute()
        files = {file.name: path.parent / file.source for file in task.files if file.name.endswith(".py")}
        if _REFERENCE not in files:
            raise FileError(f"{path}: files should have one named {_REFERENCE}")
        source = code.read_source(files[_REFERENCE])
        if missing := sorted({"generate_input", "ref_kernel"} - code.defined_names(source)):
            raise FileError(f"{files[_REFERENCE]} should define {' and '.join(missing)}, as a GPU MODE problem does")
        modules = {Path(name).stem: code.read_source(file) for name, file in files.items() if name not in _NOT_MODULES}
        known = [name for name in task.benchmarks[0] if name != "seed"]
        if unknown := sorted(sizes.keys() - known):
            raise ArgumentError(f"size {unknown[0]!r} cannot be set; {path} has {', '.join(known)}")
        tolerance, workloads, arguments = _tolerance(source), [], {}
        for kind, cases in (("test", task.tests), ("benchmark", task.benchmarks)):
            for number, case in enumerate(cases, 1):
                uuid = f"{kind} {number}"
                arguments[uuid] = case | dict(sizes)
                axes = {name: value for name, value in arguments[uuid].items() if type(value) is int and name != "seed"}
                record = {"uuid": uuid, "axes": axes, "inputs": {}, "tolerance": tolerance.model_dump()}
                workloads.append(Workload(uuid, axes, tolerance, record))
        return cls(
            path.parent.name, path, source, tuple(workloads), arguments, modules=modules, scratch_inputs=_EVERY_INPUT
        )

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("structure",)

    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        arguments = self.arguments[workload.uuid]
        arguments = arguments | {"seed": seed % 2**31} if "seed" in arguments else arguments
        generate, budget = self._module.generate_input, MemoryBudget(str(self.path), device)
        with code.blaming(self._origin), seeded(seed, device), AllocationGuard(budget):
            leaves, structure = tree_flatten(generate(**arguments))
        placed = (leaf.detach().to(device) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves)
        return [tree_unflatten([0] * len(leaves), structure), *placed]

    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        run = self.function_of(self._module.ref_kernel)

        def reference(*inputs: Input) -> list[torch.Tensor]:
            with code.blaming(self._origin), torch.no_grad():
                outputs = flatten_outputs(run(*inputs))
            if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
                raise FileError(f"{self._origin}: ref_kernel should return a tensor, or several")
            return outputs

        return reference

    @staticmethod
    def function_of(kernel: Callable[[Any], Any]) -> Callable[..., Any]:
        """The reference's kernel or a solution's, as a function of what `draw` returns."""
        return lambda structure, *leaves: kernel(tree_unflatten(leaves, tree_structure(structure)))

    @property
    def _origin(self) -> str:
        return str(self.path.with_name(_REFERENCE))

    @property
    def _module(self) -> ModuleType:
        return code.load_module(self.source, self._origin, self.modules)


def _read_task(path: Path) -> _Task:
    try:
        return _Task.model_validate(yaml.safe_load(read_text(path)))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            complaint = "is missing" if first["type"] == "missing" else f"is wrong; {requirement(first)}"
            raise FileError(f"{path}: {field_name(first['loc']) or 'the file'} {complaint}") from None
        raise FileError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None


def _tolerance(source: str) -> Tolerance:
    """The bounds that the reference gives as `atol=` and `rtol=` to its own check, which every value must meet."""
    bounds = dict(_DEFAULT_BOUNDS)
    for node in ast.walk(code.parse(source, _REFERENCE)):
        match node:
            case (
                ast.keyword(arg="atol" | "rtol" as name, value=ast.Constant(value=int() | float() as value))
                | ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=int() | float() as value))
            ) if name.lower().strip("_") in bounds:
                bounds[name.lower().strip("_")] = value
    return Tolerance(max_atol=bounds["atol"], max_rtol=bounds["rtol"], required_matched_ratio=1.0)
