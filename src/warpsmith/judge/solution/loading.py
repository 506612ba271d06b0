"""A solution as an ordinary function, in the caller's own process."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import torch

from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge.problem import ExecBenchProblem, Input, Problem, load_problem
from warpsmith.judge.problem.execbench import DEFINITION
from warpsmith.judge.problem.schema import DTYPES
from warpsmith.judge.solution.binding import Call, bind
from warpsmith.judge.solution.building import build
from warpsmith.judge.solution.reading import read_solution
from warpsmith.judge.solution.schema import Solution

KERNELBENCH_FILE = "problem.py"  # the name of such a problem's copy beside a solution

_Form = tuple[torch.Size, torch.dtype]
_META = torch.device("meta")


def load_solution(path: str | os.PathLike[str], problem: str | os.PathLike[str] | None = None) -> Callable[..., Any]:
    """A function from the problem's inputs to its output, or to a tuple of several.

    `path` is a solution.json, its folder, or one source file. The problem is by default the one in the same folder,
    where `warpsmith optimize` leaves it. The first call on a device compiles. Nothing is sandboxed.
    """
    solution = read_solution(path)
    folder = Path(path) if Path(path).is_dir() else Path(path).parent
    beside = (folder / name for name in (DEFINITION, KERNELBENCH_FILE) if (folder / name).exists())
    if (problem := problem or next(beside, None)) is None:
        raise FileError(f"{folder} has no {DEFINITION} or {KERNELBENCH_FILE}; name the solution's with `problem=`")
    return _Loaded(solution, load_problem(problem))


class _Loaded:
    def __init__(self, solution: Solution, problem: Problem) -> None:
        self._solution, self._problem = solution, problem
        self._calls: dict[torch.device, Call] = {}
        self._ready: dict[tuple[object, ...], tuple[torch.device, list[_Form]]] = {}  # by the inputs' forms

    def __call__(self, *inputs: Input) -> Any:
        key = tuple((x.shape, x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in inputs)
        if key not in self._ready:
            self._ready[key] = self._prepare(inputs)
        device, forms = self._ready[key]
        dense = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in inputs]
        outputs = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in forms]
        with torch.no_grad(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            produced = self._calls[device](dense, outputs)
        return produced[0] if len(produced) == 1 else tuple(produced)

    def _prepare(self, inputs: Sequence[Input]) -> tuple[torch.device, list[_Form]]:
        """A kernel checks nothing, and would read past the end of a tensor that is too small."""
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
            self._calls[device] = bind(build(self._solution, problem, device), problem, problem.workloads[0], device)
        return device, self._output_forms(inputs, device) if self._solution.spec.destination_passing_style else []

    def _output_forms(self, inputs: Sequence[Input], device: torch.device) -> list[_Form]:
        def forms_on(device: torch.device) -> list[_Form]:
            copies = [x.detach().to(device, copy=True) if isinstance(x, torch.Tensor) else x for x in inputs]
            outputs = self._problem.reference(self._problem.workloads[0], device)(*copies)
            return [(output.shape, output.dtype) for output in outputs]

        with suppress(Exception):  # a reference that reads its inputs' values needs real ones
            return forms_on(_META)
        return forms_on(device)


def _check_declared(problem: ExecBenchProblem, inputs: Sequence[Input]) -> None:
    """Constant axes keep their values. Any other may take a new one, the same in every input."""
    definition, plan = problem.definition, next(iter(problem.plans.values()))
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


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)}"
    return "a number" if isinstance(value, int | float) else f"a {type(value).__name__}"
