"""Hashes that tell whether two attempts are the same code, or the same kernel with other values for its knobs."""

import ast
import functools
import json
import re
from collections.abc import Mapping

from warpsmith.errors import FileError
from warpsmith.jit.cache import fingerprint
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.knobs import Knob, Value, knobs_of, overridable, with_defaults

_LITERAL = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
_LITERAL_OR_GAP = re.compile(rf"({_LITERAL})|(?://[^\n]*|/\*.*?\*/|\s)+", re.DOTALL)
_COMMENT_LINES = re.compile(r"/\*.*?\*/", re.DOTALL)


@functools.lru_cache(256)
def kernel_key(solution: Solution) -> str:
    """The same for sources that differ only in comments, spacing, the entry's file name and their knobs' values."""
    knobs = valid_knobs(solution)
    blank = with_defaults(overridable(solution), {knob.name: 0 for knob in knobs}) if knobs else solution
    return _hashed(blank, [repr(sorted((knob.name, sorted(map(repr, knob.values))) for knob in knobs))])


def code_key(solution: Solution, defines: Mapping[str, Value]) -> str:
    """The same for attempts at one kernel with the same values."""
    values = {knob.name: knob.default for knob in valid_knobs(solution)} | dict(defines)
    return fingerprint([kernel_key(solution), json.dumps(values, sort_keys=True)])


@functools.lru_cache(256)
def valid_knobs(solution: Solution) -> tuple[Knob, ...]:
    """A kernel's knobs, or none if one is wrongly declared."""
    try:
        return knobs_of(solution)
    except FileError:
        return ()


def _hashed(solution: Solution, more: list[str]) -> str:
    parts = [solution.entry_function, solution.spec.model_dump_json(exclude={"entry_point"}), *more]
    for path, text in solution.files.items():
        parts += ["" if path == solution.entry_file else path, _without_comments(path, text)]
    return fingerprint(part.encode(errors="replace") for part in parts)


def _without_comments(path: str, text: str) -> str:
    if path.endswith(".py"):
        try:
            return ast.dump(ast.parse(text))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return text
    if 'R"' in text:  # a raw string may hold anything
        return text
    # A gap keeps one line break, since those end the preprocessor's directives.
    return _LITERAL_OR_GAP.sub(lambda gap: gap[1] or " \n"["\n" in _COMMENT_LINES.sub("", gap[0])], text).strip()
