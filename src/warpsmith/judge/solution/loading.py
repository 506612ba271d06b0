"""A solution as an ordinary function, in the caller's own process."""

import operator
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge.problem import ExecBenchProblem, GpuModeProblem, Input, Problem, load_problem
from warpsmith.judge.problem.axes import ExpressionError, evaluate, names_in, violated
from warpsmith.judge.problem.execbench import DEFINITION
from warpsmith.judge.problem.schema import DTYPES, Definition, ExpressionAxis
from warpsmith.judge.solution.building import build
from warpsmith.judge.solution.gradients import Differentiable
from warpsmith.judge.solution.instances import PreparedInstances
from warpsmith.judge.solution.reading import read_solution
from warpsmith.judge.solution.schema import Solution

KERNELBENCH_FILE = "problem.py"  # the name of such a problem's copy beside a solution

_Meta = tuple[torch.Size, torch.dtype]
_Key = tuple[object, ...]  # the inputs' shapes, types and devices
_META = torch.device("meta")


def load_solution(path: str | os.PathLike[str], problem: str | os.PathLike[str] | None = None) -> Callable[..., Any]:
    """A function from the problem's inputs to its output, or to a tuple of several.

    `path` is a solution.json, its folder, or one source file. The problem is by default the one in the same folder,
    where `warpsmith optimize` leaves it. The first call on a device compiles. Nothing is sandboxed. Gradients are
    those of the problem's reference, which the backward pass runs.
    """
    solution = read_solution(path)
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    beside = (folder / name for name in (DEFINITION, KERNELBENCH_FILE) if (folder / name).exists())
    if (problem := problem or next(beside, None)) is None:
        raise FileError(f"{folder} has no {DEFINITION} or {KERNELBENCH_FILE}; name the solution's with `problem=`")
    if isinstance(loaded := load_problem(problem), GpuModeProblem):
        raise ArgumentError(f"{problem} is a GPU MODE task, whose solution is a plain module: import its custom_kernel")
    return _Loaded(solution, loaded)


class _Effects(NamedTuple):
    """The shapes and types that the reference returns, and the inputs that it writes, for one set of input shapes."""

    outputs: list[_Meta]
    written: list[int]  # the inputs that it changes in place


class _Loaded:
    def __init__(self, solution: Solution, problem: Problem) -> None:
        self._solution, self._problem = solution, problem
        self._calls: dict[torch.device, PreparedInstances] = {}
        self._differentiable: dict[torch.device, Differentiable] = {}
        self._devices: dict[_Key, torch.device] = {}
        self._known_effects: dict[_Key, _Effects] = {}

    def __call__(self, *inputs: Input) -> Any:
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in inputs)
        if key not in self._devices:
            self._devices[key] = self._prepare(inputs)
        if torch.is_grad_enabled() and any(isinstance(x, torch.Tensor) and x.requires_grad for x in inputs):
            differentiable = self._differentiable[self._devices[key]]
            produced = differentiable(partial(self._run, key), inputs, self._effects(key, inputs).written)
        else:
            produced = self._run(key, inputs)
        return produced[0] if len(produced) == 1 else tuple(produced)

    def _run(self, key: _Key, inputs: Sequence[Any]) -> list[Any]:
        device = self._devices[key]
        metas = self._effects(key, inputs).outputs if self._solution.spec.destination_passing_style else []
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in metas]
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            dense = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in inputs]
            produced = self._calls[device].bound_for(inputs)(dense, outputs)
            if any(map(operator.is_not, dense, inputs)):
                for index in self._effects(key, inputs).written:
                    inputs[index].copy_(dense[index])
        return produced

    def _prepare(self, inputs: Sequence[Input]) -> torch.device:
        """Check the inputs and build for their device.

        A kernel would read past the end of a tensor that is too small.
        """
        problem, names = self._problem, self._problem.input_names
        if len(inputs) != len(names):
            raise ArgumentError(f"{problem.name} got {len(inputs)} arguments; it takes {', '.join(names)}")
        devices = {x.device for x in inputs if isinstance(x, torch.Tensor)} or {torch.device("cpu")}
        if len(devices) > 1:
            raise ArgumentError(f"the inputs are on {' and '.join(sorted(map(str, devices)))}; they should be on one")
        [device] = devices
        if isinstance(problem, ExecBenchProblem):
            _check_declared(problem, inputs)
        else:
            for name, value, like in zip(names, inputs, problem.draw(problem.workloads[0], device, 0), strict=True):
                if _described(value) != _described(like):
                    raise ArgumentError(f"{name} is {_described(value)}; it should be {_described(like)}")
        if device not in self._calls:
            self._calls[device] = PreparedInstances(build(self._solution, problem, device), problem, device)
            self._differentiable[device] = Differentiable(problem, device)
        return device

    def _effects(self, key: _Key, inputs: Sequence[Input]) -> _Effects:
        if key not in self._known_effects:
            try:
                self._known_effects[key] = _observe(self._problem, inputs, _META)
            except Exception:  # a reference that reads its inputs' values needs real ones
                self._known_effects[key] = _observe(self._problem, inputs, self._devices[key])
        return self._known_effects[key]


@torch.inference_mode(False)  # where a tensor counts the writes to it
def _observe(problem: Problem, inputs: Sequence[Input], device: torch.device) -> _Effects:
    copies = [x.detach().to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in inputs]
    versions = [(index, x, x._version) for index, x in enumerate(copies) if isinstance(x, torch.Tensor)]
    outputs = problem.reference(problem.workloads[0], device)(*copies)
    written = [index for index, x, version in versions if x._version != version]
    return _Effects([(output.shape, output.dtype) for output in outputs], written)


def _check_declared(problem: ExecBenchProblem, inputs: Sequence[Input]) -> None:
    """Check inputs against the definition. A variable axis may have any size, if it is the same in every input."""
    definition, plan = problem.definition, next(iter(problem.resolved.values()))
    sizes = {axis: plan.axes[axis] for axis, spec in definition.axes.items() if spec.type == "const"}
    for (name, spec), value in zip(definition.inputs.items(), inputs, strict=True):
        if spec.shape is None:
            if not isinstance(value, int | float):
                raise ArgumentError(f"{name} is {_described(value)}; it should be a number")
            continue
        dtype, axes = DTYPES[spec.dtype], [str(axis) for axis in spec.shape]
        if isinstance(value, torch.Tensor) and value.dtype == dtype and value.ndim == len(axes):
            if dtype == torch.float4_e2m1fn_x2:  # its last size may count values or bytes
                axes.pop()
            pairs = zip(axes, value.shape, strict=False)
            if all(size == (int(axis) if axis.isdigit() else sizes.setdefault(axis, size)) for axis, size in pairs):
                continue
        wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
        raise ArgumentError(f"{name} is {_described(value)}; it should be {dtype} [{wanted}]")
    _check_derived(definition, sizes)


def _check_derived(definition: Definition, sizes: dict[str, int]) -> None:
    """Check the sizes that expressions give, and the constraints. A kernel may take both for granted."""
    expressions = {name: axis.expression for name, axis in definition.axes.items() if isinstance(axis, ExpressionAxis)}
    expressions |= {written: written for written in sizes if written not in definition.axes}
    values = dict(sizes)
    for _ in expressions:  # each pass resolves at least one more, since they have no cycle
        for name, expression in expressions.items():
            if not names_in(expression) <= values.keys():
                continue
            size = None
            with suppress(ExpressionError):
                size = evaluate(expression, values)
                values.setdefault(name, size)
            if sizes.get(name, size) != size:
                known = ", ".join(f"{axis}={values[axis]}" for axis in sorted(names_in(expression)))
                raise ArgumentError(f"the inputs have {name}={sizes[name]}; it should be {expression}, with {known}")
    for constraint in definition.constraints or ():
        if violated(constraint, values):
            raise ArgumentError(f"the inputs have the sizes {sizes}, which break the constraint {constraint!r}")


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return "a number" if isinstance(value, int | float) else f"a {type(value).__name__}"
