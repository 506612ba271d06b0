"""The knobs that a kernel declares, each in a comment beside its default:

#define BLOCK 256  // knob: 128, 256, 512
STAGES = 3  # knob: 2, 3, 4
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from warpsmith.errors import FileError
from warpsmith.judge.solution import Solution
from warpsmith.judge.solution.schema import SourceFile

Value = int | float | str

NO_KNOBS = "no kernel declares a knob, such as `#define BLOCK 256  // knob: 128, 256`; add some, or a model or an agent"

_NAME = r"(?P<name>[A-Za-z_][A-Za-z0-9_]*)"
_MACRO = re.compile(rf"[ \t]*#[ \t]*define[ \t]+{_NAME}[ \t]+(?P<default>\S.*?)\s*//\s*knob:(?P<values>.*)")
_ASSIGNMENT = re.compile(rf"{_NAME}\s*(?::[^=#]+)?=\s*(?P<default>\S.*?)\s*#\s*knob:(?P<values>.*)")


@dataclass(frozen=True)
class Knob:
    name: str
    default: Value
    values: tuple[Value, ...]  # with the default among them, and in order if they are numbers

    @property
    def ordered(self) -> bool:
        return not any(isinstance(value, str) for value in self.values)


def knobs_of(solution: Solution) -> tuple[Knob, ...]:
    knobs: dict[str, Knob] = {}
    for path, number, found in _declarations(solution):
        where, name = f"{path}, line {number + 1}", found["name"]
        default, *others = (
            _value(text.strip(), solution.is_python, where) for text in (found["default"], *found["values"].split(","))
        )
        values = tuple(dict.fromkeys([default, *others]))
        knob = Knob(name, default, values)
        knob = Knob(name, default, tuple(sorted(values))) if knob.ordered else knob
        if knobs.setdefault(name, knob) != knob:
            raise FileError(f"{where}: the knob {name} is declared again with other values; it should have one list")
    return tuple(knobs.values())


def overridable(solution: Solution) -> Solution:
    """Wrap each knob's macro in `#ifndef`, so that the compiler's command line can set it."""
    if solution.is_python:
        return solution
    lines = _lines(solution)
    for path, number, found in _declarations(solution):
        if not number or lines[path][number - 1].split()[-1:] != [found["name"]]:
            lines[path][number] = f"#ifndef {found['name']}\n{found[0]}\n#endif"
    return _with_lines(solution, lines)


def with_defaults(solution: Solution, values: Mapping[str, Value]) -> Solution:
    """Write these values into the source, so that a reader sees the kernel that was judged."""
    lines = _lines(solution)
    for path, number, found in _declarations(solution):
        if found["name"] in values:
            value, (start, end) = values[found["name"]], found.span("default")
            lines[path][number] = f"{found[0][:start]}{repr(value) if solution.is_python else value}{found[0][end:]}"
    return _with_lines(solution, lines)


def _declarations(solution: Solution) -> Iterator[tuple[str, int, re.Match[str]]]:
    if solution.is_python:
        pattern, comment, example = _ASSIGNMENT, "#", "BLOCK = 128  # knob: 64, 128, at the module's top level"
    else:
        pattern, comment, example = _MACRO, "//", "#define BLOCK 128  // knob: 64, 128"
    for path, lines in _lines(solution).items():
        for number, line in enumerate(lines if path == solution.entry_file or not solution.is_python else ()):
            code, _, remark = line.partition(comment)
            if code.strip() and remark.lstrip().startswith("knob:"):
                if not (found := pattern.fullmatch(line)):
                    raise FileError(f"{path}, line {number + 1}: a knob should be declared like {example}")
                yield path, number, found


def _value(text: str, python: bool, where: str) -> Value:
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text)
        if type(value) in (int, float) and math.isfinite(value):
            return value  # type: ignore[no-any-return]
        if python and isinstance(value, str | bool):
            return value
    if not python and re.fullmatch(r"[\w:.+-]+", text, re.ASCII):
        return text
    other = "True, False or quoted strings" if python else "single words"
    raise FileError(f"{where}: a knob's value is {text!r}; values should be numbers or {other}, with commas between")


def _lines(solution: Solution) -> dict[str, list[str]]:
    return {path: content.split("\n") for path, content in solution.files.items()}


def _with_lines(solution: Solution, lines: Mapping[str, list[str]]) -> Solution:
    sources = tuple(SourceFile(path=path, content="\n".join(text)) for path, text in lines.items())
    return solution.model_copy(update={"sources": sources})
