"""KernelBench problems: a `Model`, with `get_init_inputs` for its constructor and `get_inputs` for its `forward`."""

import ast
import fnmatch
import inspect
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import torch
from torch import nn

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge.problem import code
from warpsmith.judge.problem.base import Input, Problem, Size, Tolerance, Workload, flatten_outputs
from warpsmith.judge.problem.documents import read_text
from warpsmith.judge.problem.limits import AllocationGuard, MemoryBudget
from warpsmith.judge.problem.randomness import seeded
from warpsmith.judge.problem.weights import ModelFunction, weights_of

_CPU = torch.device("cpu")
# KernelBench's own bounds, both absolute and relative, which every element must meet.
_SINGLE_TOLERANCE, _HALF_TOLERANCE = 1e-4, 1e-2


@dataclass(frozen=True)
class KernelBenchProblem(Problem):
    """A KernelBench problem, whose inputs are the arguments of `forward` and then the model's weights.

    The model stays in training mode.
    """

    argument_names: tuple[str, ...]
    weight_shapes: dict[str, tuple[int, ...]]
    sizes: dict[str, Size]
    written: str  # the source before its sizes were changed

    @classmethod
    def read(cls, path: Path, sizes: Mapping[str, Size]) -> Self:
        written = read_text(path)
        _check(written, path, sizes)
        source = code.override(written, sizes)
        path = path.absolute()
        modules = code.modules_beside(source, path.parent)
        module = code.load_module(source, str(path), modules)
        if not (isinstance(module.Model, type) and issubclass(module.Model, nn.Module)):
            raise FileError(f"{path}: Model should be a subclass of torch.nn.Module")
        with code.blaming(str(path)):
            arguments = _shapes_only(lambda: list(module.get_inputs()), str(path))
            model = _shapes_only(lambda: module.Model(*module.get_init_inputs()), str(path))
            shapes = {weight.name: tuple(weight.tensor.shape) for weight in weights_of(model)}
        names = _argument_names(module.Model, len(arguments))
        workload = _workload(path.stem, module, source, dict(zip(names, arguments, strict=True)))
        constant, scratch = (_declared(module, kind, (*names, *shapes), path) for kind in ("constant", "scratch"))
        fields = (path.stem, path, source, (workload,), names, shapes, dict(sizes), written)
        return cls(*fields, modules=modules, constant_inputs=constant, scratch_inputs=scratch)

    @property
    def input_names(self) -> tuple[str, ...]:
        return (*self.argument_names, *self.weight_shapes)

    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        module, budget = self._module, MemoryBudget(str(self.path), device)
        with code.blaming(str(self.path)), seeded(seed, device):
            with device, AllocationGuard(budget):
                arguments = list(module.get_inputs())
                model = self._construct(module.Model)
            inputs = [*arguments, *(weight.drawn() for weight in weights_of(model))]
        return [value.detach().to(device) if isinstance(value, torch.Tensor) else value for value in inputs]

    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        with code.blaming(str(self.path)), AllocationGuard(MemoryBudget(str(self.path), device)):
            forward = self.function_of(self._module.Model, device)

        def reference(*inputs: Input) -> list[torch.Tensor]:
            with code.blaming(str(self.path)):
                outputs = flatten_outputs(forward(*inputs))
            if not outputs or not all(isinstance(output, torch.Tensor) for output in outputs):
                raise FileError(f"{self.path}: Model.forward should return a tensor, or several")
            return outputs

        return reference

    def function_of(self, model_class: Callable[..., nn.Module], device: torch.device) -> ModelFunction:
        """Construct the reference's model or a solution's, and return it as a function of what `draw` returns."""
        with seeded(0, device):
            return ModelFunction(self._construct(model_class).to(device), self.weight_shapes)

    def resized(self, solution_source: str) -> str:
        """Apply the size overrides to a solution that has copied the problem's module-level assignments unchanged."""
        ours, theirs = code.assignments(self.written), code.assignments(solution_source)
        copied = [name for name in self.sizes if _dump(theirs.get(name, [])) == _dump(ours[name])]
        return code.override(solution_source, {name: self.sizes[name] for name in copied})

    @property
    def _module(self) -> ModuleType:
        return code.load_module(self.source, str(self.path), self.modules)

    def _construct(self, model_class: Callable[..., nn.Module]) -> nn.Module:
        return model_class(*self._module.get_init_inputs())


def _check(source: str, path: Path, sizes: Mapping[str, Size]) -> None:
    try:
        assigned = code.assignments(source)
    except SyntaxError as error:
        raise FileError(f"{path}, line {error.lineno}: not valid Python: {error.msg}") from None
    if missing := sorted({"Model", "get_inputs", "get_init_inputs"} - code.defined_names(source)):
        raise FileError(f"{path} should define {' and '.join(missing)}, as a KernelBench problem does")
    for name, size in sizes.items():
        if name not in assigned:
            raise ArgumentError(f"size {name!r} cannot be set; {path.name} has {', '.join(assigned) or 'none'}")
        numbers = size if isinstance(size, tuple | list) else (size,)
        if not all(type(number) is int or (type(number) is float and math.isfinite(number)) for number in numbers):
            raise ArgumentError(f"size {name} is {size!r}; it should be a number or a tuple of them")


def _declared(module: ModuleType, kind: str, names: Sequence[str], path: Path) -> tuple[int, ...]:
    """The places of the inputs that match the patterns in the file's `constant_inputs` or `scratch_inputs`."""
    patterns = vars(module).get(f"{kind}_inputs", ())
    if not isinstance(patterns, tuple | list) or not all(isinstance(pattern, str) for pattern in patterns):
        raise FileError(f"{path}: {kind}_inputs is {patterns!r}; it should be a list of names, such as ['*.weight']")
    if unmatched := [pattern for pattern in patterns if not fnmatch.filter(names, pattern)]:
        raise FileError(f"{path}: {kind}_inputs has {unmatched[0]!r}; the inputs are {', '.join(names)}")
    return tuple(place for place, name in enumerate(names) if any(fnmatch.fnmatch(name, p) for p in patterns))


def _shapes_only(make: Callable[[], Any], owner: str) -> Any:
    """Call `make` on the meta device, to learn shapes and types. If it needs values, call it on the CPU."""
    with seeded(0, _CPU):
        with suppress(Exception), torch.device("meta"):
            return make()
        with AllocationGuard(MemoryBudget(owner, _CPU)):
            return make()


def _argument_names(model_class: type[nn.Module], count: int) -> tuple[str, ...]:
    parameters = list(inspect.signature(model_class.forward).parameters.values())[1:]
    names = [parameter.name for parameter in parameters if parameter.kind < parameter.VAR_POSITIONAL]
    return tuple(names[index] if index < len(names) else f"input{index}" for index in range(count))


def _workload(name: str, module: ModuleType, source: str, arguments: Mapping[str, object]) -> Workload:
    values = {key: vars(module).get(key) for key in code.assignments(source)}
    axes = {key: value for key, value in values.items() if type(value) is int and value >= 0}
    half = any(getattr(value, "dtype", None) in (torch.float16, torch.bfloat16) for value in arguments.values())
    bound = _HALF_TOLERANCE if half else _SINGLE_TOLERANCE
    tolerance = Tolerance(max_atol=bound, max_rtol=bound, required_matched_ratio=1.0)
    identity = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{name!a}\n{source}"))
    inputs = {key: {"type": "custom"} for key in arguments}
    record = {"uuid": identity, "axes": axes, "inputs": inputs, "tolerance": tolerance.model_dump()}
    return Workload(identity, axes, tolerance, record)


def _dump(statements: list[ast.stmt]) -> list[str]:
    return [ast.dump(statement) for statement in statements]
