"""Python source: reading it without running it, changing its module-level values, and running a problem's own."""

import ast
import linecache
import symtable
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import torch

from warpsmith.errors import CapacityError, FileError, WarpsmithError
from warpsmith.jit.cache import fingerprint


def parse(source: str, origin: str) -> ast.Module:
    """Raises `SyntaxError`, and nothing else, for whatever Python would not compile."""
    with warnings.catch_warnings(action="ignore"):
        try:
            compile(source, origin, "exec", dont_inherit=True)
            return ast.parse(source, origin)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error) or "too deeply nested", (origin, 1, 1, "")) from None


def defined_names(source: str) -> set[str]:
    """The names that valid source binds at module level."""
    with warnings.catch_warnings(action="ignore"):
        symbols = symtable.symtable(source, "source", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() or symbol.is_imported()}


def assignments(source: str) -> dict[str, list[ast.stmt]]:
    """The module-level statements that assign each name."""
    found: dict[str, list[ast.stmt]] = {}
    for statement in parse(source, "source").body:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                for node in ast.walk(target):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        found.setdefault(node.id, []).append(statement)
    return found


def override(source: str, values: Mapping[str, object]) -> str:
    """Follows each module-level assignment of these names with another, so that all derived from them moves too.

    `height = width = 128` becomes `height = width = 128; height = 8`. Lines keep their numbers.
    """
    assigned = assignments(source)
    ends = [(node.end_lineno or 1, node.end_col_offset or 0, name) for name in values for node in assigned[name]]
    lines = source.encode().splitlines(keepends=True)  # the parser counts columns in bytes
    for number, column, name in sorted(ends, reverse=True):
        line = lines[number - 1]
        lines[number - 1] = line[:column] + f"; {name} = {values[name]!r}".encode() + line[column:]
    return b"".join(lines).decode()


@cache
def load_module(source: str, origin: str) -> ModuleType:
    """Runs a problem's source, once in a process."""
    module = ModuleType(f"warpsmith_problem_{fingerprint([source, origin])}")
    # Triton and tracebacks read source through linecache; dataclasses look their module up by name.
    module.__file__ = _filename(origin)
    linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
    sys.modules[module.__name__] = module
    with blaming(origin):
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Turns a failure of a problem's code into an error that names its line."""
    try:
        yield
    except WarpsmithError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == _filename(origin)]
        kind = CapacityError if isinstance(error, MemoryError | torch.OutOfMemoryError) else FileError
        summary = str(error).strip().partition("\n")[0]
        raise kind(f"{origin}{lines[-1] if lines else ''}: {type(error).__name__}: {summary}") from error


def _filename(origin: str) -> str:
    return f"{origin} (as loaded)"
