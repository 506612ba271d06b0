"""Whatever a file holds, its reader gives a value or one line that names the file and the line."""

import json
import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.judge.files import DEFINITION, SOLUTION, WORKLOAD, write, write_problem
from warpsmith.errors import FileError
from warpsmith.judge.problem import load_problem
from warpsmith.judge.problem.axes import ExpressionError, evaluate
from warpsmith.judge.solution import read_solution

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)
FILES = {"definition.json": DEFINITION, "workload.jsonl": WORKLOAD, "solution.json": SOLUTION}
AXES = {"a": 3, "b": 8}

words = st.sampled_from(["type", "const", "expr", "custom", "rows", "a\nb", "\ud800", "\0", "../x", "x.py::run", ""])
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=2),
    max_leaves=3,
)
expressions = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "7"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "//", "%"]), inner),
    max_leaves=8,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def check(folder, name, content):
    (write_problem(folder) / name).write_bytes(content)
    try:
        read = read_solution(folder) if name == "solution.json" else load_problem(folder)
    except FileError as error:
        message = str(error)
    else:
        if name == "solution.json":
            assert read_solution(write(folder / name, read.to_json())) == read
        else:
            assert json.loads(json.dumps(read.workloads[0].record))["uuid"] == read.workloads[0].uuid
        return
    assert re.fullmatch(
        rf"{re.escape(str(folder))}/\w+\.jsonl?(, line \d+.*| is (empty|not (Unicode )?text).*)", message
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.mark.parametrize("name", FILES)
@seeded
@given(data=st.data())
def test_any_field_replaced_renamed_or_removed(folder, name, data):
    document = json.loads(FILES[name])
    parent, key = data.draw(st.sampled_from(list(places(document))))
    change = data.draw(st.sampled_from(["replace", "replace", "rename", "remove"]))
    if change == "replace":
        parent[key] = data.draw(values)
    elif change == "rename" and isinstance(parent, dict):
        parent[data.draw(words)] = parent.pop(key)
    else:
        del parent[key]
    check(folder, name, json.dumps(document, indent=1).encode())


@pytest.mark.parametrize("name", FILES)
@seeded
@given(start=st.integers(0, 400), length=st.integers(0, 400), patch=st.binary(max_size=3))
def test_any_bytes_damaged(folder, name, start, length, patch):
    content = FILES[name].encode()
    check(folder, name, content[:start] + patch + content[start + length :])


@pytest.mark.parametrize("content", [b"[" * 100_000, b"[" * 200 + b"]" * 200, b"9" * 100_000, b"null", b"{}{}"])
def test_extreme_json(folder, content):
    (write_problem(folder) / "definition.json").write_bytes(content)
    with pytest.raises(FileError, match=r"definition.json, line 1"):
        load_problem(folder)


@seeded
@given(expressions)
def test_expressions_agree_with_python(expression):
    expected = -1
    with suppress(ZeroDivisionError):
        expected = eval(expression, {}, AXES)
    if expected >= 0:
        assert evaluate(expression, AXES) == expected
    else:
        with pytest.raises(ExpressionError):
            evaluate(expression, AXES)


@pytest.mark.parametrize(
    ("expression", "size"), [("b / a * a", 8), ("2.5 * b", 20), ("-(-a) ** 3", 27), ("(2 * b) ** 0.5", 4)]
)
def test_fractions_and_powers(expression, size):
    assert evaluate(expression, AXES) == size


@pytest.mark.parametrize(
    "expression", ["9**9**9", "len('a')", "a.real", "a; b", "1e999", "(-1) ** 0.5", "True", "", "\0", "-" * 499 + "a"]
)
def test_only_bounded_arithmetic(expression):
    with pytest.raises(ExpressionError):
        evaluate(expression, AXES)
