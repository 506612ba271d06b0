"""Compiling a solution. None of its code runs here."""

import ast
import importlib.util
import json
import os
import stat
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

import torch

from warpsmith.jit import cache
from warpsmith.judge.problem import KernelBenchProblem, Problem, code
from warpsmith.judge.problem.limits import readable
from warpsmith.judge.solution.recipe import LIBRARY, Recipe, recipe_for, uses_cuda
from warpsmith.judge.solution.schema import PLAIN_BINDING, PYTHON_LANGUAGES, Defines, Solution, write_files
from warpsmith.judge.solution.toolchain import BuildError, Runner, gpu_architecture, run_command

MAX_LIBRARY_BYTES = 256 << 20
_MAX_LOG_CHARACTERS = 32_000
_PARALLEL_COMPILES = 4  # each takes about 2 GB with PyTorch's headers


@dataclass(frozen=True)
class Built:
    """A compiled solution. It refers to no file, so it can be sent to a sandbox or to another machine."""

    solution: Solution  # with its defines applied
    library: bytes = field(default=b"", repr=False)  # empty for Python
    log: str = ""  # the compilers' warnings, and each kernel's registers, spills and shared memory
    libraries: bool = True  # whether it may call libraries; see libraries.py
    trusted: bool = False  # whether its own process may time it on a GPU

    @property
    def digest(self) -> str:
        """The same for two solutions that differ only in comments, layout and name."""
        solution = self.solution
        calling = f"{solution.entry_function} {solution.spec.destination_passing_style}"
        if not solution.is_python:
            return cache.fingerprint([calling, self.library])
        parts = [
            ast.dump(code.parse(text, path)) if path.endswith(".py") else text for path, text in solution.files.items()
        ]
        return cache.fingerprint([calling, *parts])


def build(
    solution: Solution,
    problem: Problem | None,
    device: torch.device,
    *,
    run: Runner = run_command,
    defines: Defines | None = None,
    architecture: str | None = None,
) -> Built:
    """Compiles, or finds in the cache. With `architecture`, such as "sm_90a", no GPU need be present."""
    if solution.is_python:
        _check_python(solution, device)
        solution = solution.with_defines(defines or {})
        if isinstance(problem, KernelBenchProblem):
            solution = solution.with_entry_source(problem.resized(solution.files[solution.entry_file]))
        if problem and problem.modules:
            solution = solution.with_files(
                {f"{name}.py": text for name, text in problem.modules.items()} | solution.files
            )
        return Built(solution)

    cuda = uses_cuda(solution)
    if cuda and device.type != "cuda":
        raise BuildError(f"{solution.entry_file} is CUDA, which needs a GPU, and the device is {device}")
    if not cuda and device.type != "cpu" and solution.spec.binding == PLAIN_BINDING:
        raise BuildError(f"{solution.entry_file} is C++ for the CPU, and the device is {device}")
    solution = solution.with_defines(defines or {})
    recipe = recipe_for(
        solution, gpu_architecture(device, architecture) if cuda else None, bool(problem and problem.constant_inputs)
    )
    key = json.dumps([recipe.files, recipe.compiles, recipe.link, recipe.environment])
    log, _, library = cache.fetch("solution", [key], lambda: _compile(recipe, run)).partition(b"\0")
    return Built(solution, library, log.decode())


def _check_python(solution: Solution, device: torch.device) -> None:
    for path, content in solution.files.items():
        try:
            if path.endswith(".py"):
                code.parse(content, path)
        except SyntaxError as error:
            raise BuildError("".join(traceback.format_exception_only(error)).strip()) from None
    for language in solution.spec.languages:
        if language != "pytorch" and device.type != "cuda":
            raise BuildError(f"{solution.entry_file} is in {language}, which needs a GPU, and the device is {device}")
        if not _installed(module := PYTHON_LANGUAGES[language]):
            raise BuildError(f"{solution.entry_file} is in {language}, and the module {module} is not installed")


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _compile(recipe: Recipe, run: Runner) -> bytes:
    """Run a recipe. Returns the log, a null byte and the library."""
    with tempfile.TemporaryDirectory(prefix="warpsmith-build-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        write_files(recipe.files, folder)

        def step(command: list[str]) -> str:
            status, output = run(command, folder)
            if status:
                raise BuildError(_shortened(output) or f"{command[0]} ended with status {status} and no message")
            return output

        with ThreadPoolExecutor(_PARALLEL_COMPILES) as pool:
            outputs = list(pool.map(step, recipe.compiles))
        log = _shortened("".join(chain(outputs, step(recipe.link))))
        return log.encode(errors="replace") + b"\0" + _read_library(folder / LIBRARY)


def _read_library(path: Path) -> bytes:
    # The solution chose the compiler's flags, so this may be anything, such as a link out of the sandbox.
    status = path.lstat() if os.path.lexists(path) else None
    if status is None or not stat.S_ISREG(status.st_mode):
        raise BuildError("the linker wrote no library; see the solution's ld_flags")
    if status.st_size > MAX_LIBRARY_BYTES:
        raise BuildError(f"the library takes {readable(status.st_size)}; it may take {readable(MAX_LIBRARY_BYTES)}")
    return path.read_bytes()


def _shortened(output: str) -> str:
    """Cut the middle of a long log, since the first error explains the rest and the last lines sum up."""
    output, half = output.replace("\0", "").strip(), _MAX_LOG_CHARACTERS // 2
    return output if len(output) <= _MAX_LOG_CHARACTERS else f"{output[:half]}\n[...]\n{output[-half:]}"
