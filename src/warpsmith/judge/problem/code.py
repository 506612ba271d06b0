"""Python source: reading it without running it, changing its module-level values, and running a problem's own."""

import ast
import builtins
import linecache
import symtable
import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from warpsmith.errors import CapacityError, FileError, WarpsmithError
from warpsmith.jit.cache import fingerprint
from warpsmith.judge.problem.documents import read_text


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


def modules_beside(source: str, folder: Path) -> dict[str, str]:
    """The source of each module that valid `source` imports from `folder`, and that those import in turn."""
    found: dict[str, str] = {}
    waiting = [source]
    while waiting:
        for name in sorted(_imported(waiting.pop()) - found.keys() - sys.stdlib_module_names - {"torch"}):
            if (path := folder / f"{name}.py").is_file():
                found[name] = read_source(path)
                waiting.append(found[name])
    return found


def read_source(path: Path) -> str:
    source = read_text(path)
    try:
        parse(source, str(path))
    except SyntaxError as error:
        raise FileError(f"{path}, line {error.lineno}: not valid Python: {error.msg}") from None
    return source


def _imported(source: str) -> set[str]:
    nodes = list(ast.walk(parse(source, "source")))
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return names | {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}


def load_module(source: str, origin: str, beside: Mapping[str, str] | None = None) -> ModuleType:
    """Runs a problem's source, once in a process. It alone can import the modules `beside` it."""
    return _load_module(source, origin, tuple((beside or {}).items()))


@cache
def _load_module(source: str, origin: str, beside: tuple[tuple[str, str], ...]) -> ModuleType:
    sources, loaded = dict(beside), dict[str, ModuleType]()

    def load(name: str, text: str, place: str) -> ModuleType:
        module = loaded[name] = ModuleType(f"warpsmith_problem_{fingerprint([text, place, *sources.values()])}")
        # Triton and tracebacks read source through linecache; dataclasses look their module up by name.
        module.__file__ = _filename(place)
        linecache.cache[module.__file__] = (len(text), None, text.splitlines(keepends=True), module.__file__)
        sys.modules[module.__name__] = module
        if sources:  # not through `sys.modules`, since many problems have a `utils`
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": importing}
        with blaming(place):
            exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
        return module

    def importing(name: str, *arguments: Any, **keywords: Any) -> ModuleType:
        if name not in sources:
            return builtins.__import__(name, *arguments, **keywords)
        return loaded.get(name) or load(name, sources[name], f"{origin}: {name}.py")

    return load("", source, origin)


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
