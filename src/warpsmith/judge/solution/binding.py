"""Loading a built solution into this process. That runs its code, so the judge does it only in a sandbox."""

import ctypes
import importlib.util
import inspect
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from warpsmith.jit.cache import fingerprint
from warpsmith.judge.problem import GpuModeProblem, Input, KernelBenchProblem, Problem, Workload
from warpsmith.judge.problem.base import flatten_outputs
from warpsmith.judge.solution.building import Built
from warpsmith.judge.solution.native import PREPARE, RUN, native_call
from warpsmith.judge.solution.recipe import EXTENSION_NAME, LIBRARY, extension_name, uses_cuda
from warpsmith.judge.solution.schema import PLAIN_BINDING, Solution, write_files
from warpsmith.judge.solution.toolchain import BuildError

# A loaded solution takes the inputs and the outputs to fill. It returns those outputs or new objects, unchecked.
Call = Callable[[Sequence[Input], Sequence[torch.Tensor]], list[Any]]


@dataclass(frozen=True)
class Bound:
    """A loaded solution. Calling it calls `run`."""

    run: Call
    prepare: Callable[[Sequence[Input]], object]  # takes all the inputs, and shows the solution the constant ones

    @property
    def prepares(self) -> bool:
        return self.prepare is not _prepare_nothing

    def __call__(self, inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> list[Any]:
        return self.run(inputs, outputs)


def bind(built: Built, problem: Problem, workload: Workload, device: torch.device, instance: int = 0) -> Bound:
    """Returns the solution as a function. Its code is loaded once for each `instance`, with globals of its own."""
    solution, constant = built.solution, problem.constant_inputs
    loaded = _load(built, instance)

    def preparing(
        function: object, arguments: Callable[[Sequence[Any]], Sequence[Any]] = list
    ) -> Callable[..., object]:
        if not constant or not callable(function):
            return _prepare_nothing
        return torch.no_grad()(lambda inputs: function(*(x for p, x in enumerate(arguments(inputs)) if p in constant)))

    if isinstance(loaded, ctypes.CDLL):
        entry = native_call(loaded, PREPARE, device) if hasattr(loaded, PREPARE) else None
        return Bound(native_call(loaded, RUN, device), preparing(entry and (lambda *inputs: entry(inputs, ()))))
    function = getattr(loaded, solution.entry_function, None)
    if not callable(function):
        raise BuildError(f"{solution.entry_file} has no function named {solution.entry_function}")
    names = problem.output_names
    if isinstance(function, type) and issubclass(function, torch.nn.Module):
        if isinstance(problem, KernelBenchProblem):
            forward = problem.function_of(function, device)
            method = getattr(forward.model, "prepare", None)
            return Bound(_returning(forward, names), preparing(method, forward.place_weights))
        model = function().to(device)
        return Bound(_returning(model, names), preparing(getattr(model, "prepare", None)))
    prepare = preparing(getattr(loaded, "prepare", None))
    if isinstance(problem, GpuModeProblem):
        return Bound(_returning(problem.function_of(function), names), prepare)
    if not solution.spec.destination_passing_style:
        _check_arguments(function, solution.entry_function, problem.input_names)
        return Bound(_returning(function, names), prepare)
    if names:
        _check_arguments(function, solution.entry_function, (*problem.input_names, *names))

    def fill(inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> list[Any]:
        function(*inputs, *outputs)
        return list(outputs)

    return Bound(fill, prepare)


def _prepare_nothing(inputs: Sequence[Input]) -> None:
    pass


def _returning(function: Callable[..., Any], names: Sequence[str]) -> Call:
    def call(inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> list[Any]:
        returned = function(*inputs)
        if type(returned) is torch.Tensor:
            return [returned]
        produced = flatten_outputs(returned, names)
        for index, (value, like) in enumerate(zip(produced, outputs, strict=False)):
            if type(value) in (int, float, bool):
                produced[index] = like.new_tensor(value)
        return produced

    return call


def _check_arguments(function: Callable[..., Any], name: str, arguments: Sequence[str]) -> None:
    try:
        signature = inspect.signature(function)
    except (ValueError, TypeError):  # compiled functions have none, and check for themselves
        return
    try:
        signature.bind(*arguments)
    except TypeError:
        written = ", ".join(signature.parameters)
        raise BuildError(f"{name}({written}) should take these arguments: {', '.join(arguments)}") from None


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    """A folder that lasts as long as the process, since Triton and CuTe DSL read a kernel's file at its first call."""
    return tempfile.TemporaryDirectory(prefix="warpsmith-solution-")


@cache
def _load(built: Built, instance: int) -> ModuleType | ctypes.CDLL:
    solution = built.solution
    identity = fingerprint([solution.to_json(), built.library, str(instance)])
    folder = Path(tempfile.mkdtemp(dir=_scratch().name))
    if solution.is_python:
        return _import_sources(solution, folder, f"warpsmith_solution_{identity}")

    (folder / LIBRARY).write_bytes(built.library)
    if uses_cuda(solution):
        with suppress(OSError):  # without a driver, the first CUDA call says so
            ctypes.CDLL("libcuda.so.1", mode=ctypes.RTLD_GLOBAL)
    try:
        if solution.spec.binding == PLAIN_BINDING:
            return ctypes.CDLL(str(folder / LIBRARY))
        # pybind11 remembers a module by its full name, and would hand back an earlier solution's.
        return _import(f"warpsmith_{identity}.{extension_name(solution) or EXTENSION_NAME}", folder / LIBRARY)
    except (OSError, ImportError) as error:
        raise BuildError(f"{solution.entry_file} does not load: {str(error).removeprefix(f'{folder}/')}") from None


def _import_sources(solution: Solution, folder: Path, name: str) -> ModuleType:
    """Import a Python solution, whose files may import each other relatively or by their bare names."""
    write_files(solution.files, folder)
    entry = folder / solution.entry_file
    for bare in {Path(part).stem for path in solution.files for part in Path(path).parts} & sys.modules.keys():
        if _scratch().name in repr(sys.modules[bare]):  # an earlier solution's file of the same name
            for stale in [module for module in sys.modules if module.partition(".")[0] == bare]:
                del sys.modules[stale]
    if len(solution.files) > 1:
        sys.path[:0] = dict.fromkeys([str(entry.parent), str(folder)])
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [str(folder)]
    return _import(".".join([name, *Path(solution.entry_file).parent.parts, entry.stem.replace(".", "_")]), entry)


def _import(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise BuildError(f"{path.name} is not a module that Python can import")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
