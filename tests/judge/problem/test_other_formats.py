"""FlashInfer-Bench's layout, GPU MODE's tasks, and modules beside a reference."""

import json

import pytest

from tests.judge.cases import assert_status, write_problem
from tests.judge.files import DEFINITION, WORKLOAD, draw, expect, write
from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge import load_problem
from warpsmith.judge.solution import solution_from_source

TASK = """
files:
  - {"name": "submission.py", "source": "@SUBMISSION@"}
  - {"name": "task.py", "source": "task.py"}
  - {"name": "utils.py", "source": "../utils.py"}
  - {"name": "reference.py", "source": "reference.py"}
tests:
  - {"size": 5, "seed": 1}
benchmarks:
  - {"size": 64, "seed": 2}
"""
TASK_REFERENCE = """
import torch
from utils import make_match_reference

def generate_input(size, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(size, 8, generator=generator), {"gain": 2.0, "bias": torch.randn(8, generator=generator)}

def ref_kernel(data):
    x, options = data
    return x * options["gain"] + options["bias"]

check_implementation = make_match_reference(ref_kernel, rtol=1e-3, atol=1e-4)
"""


def data_set(root, name="scale_rows", **changes):
    trace = {"definition": "scale_rows", "workload": json.loads(WORKLOAD), "solution": None, "evaluation": None}
    lines = [trace | {"definition": "another"}, trace | changes]
    write(root / f"workloads/scale/{name}.jsonl", "\r\n".join(map(json.dumps, lines)))
    return write(root / "definitions/scale/scale_rows.json", DEFINITION)


@pytest.mark.parametrize("name", ["scale_rows", "everything"])
def test_a_flashinfer_definition_finds_its_workloads(tmp_path, name):
    problem = load_problem(data_set(tmp_path, name))
    [workload] = problem.workloads
    assert (workload.axes, workload.tolerance.required_matched_ratio) == ({"rows": 7}, 1)
    assert expect(problem, draw(problem))[0].shape == (7, 128)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"definition": "other"}, "no workload of the definition 'scale_rows'"),
        ({"workload": {}}, "line 2: uuid is missing"),
    ],
)
def test_a_broken_flashinfer_data_set_is_named(tmp_path, changes, message):
    with pytest.raises(FileError, match=message):
        load_problem(data_set(tmp_path, **changes))


@pytest.fixture
def task(tmp_path):
    write(tmp_path / "utils.py", "def make_match_reference(reference, **bounds): pass")
    write(tmp_path / "affine/task.py", "input_t = tuple")
    write(tmp_path / "affine/reference.py", TASK_REFERENCE)
    return write(tmp_path / "affine/task.yml", "\ufeff" + TASK.replace("\n", "\r\n"))


def test_a_gpu_mode_task_is_judged(judge, few_rounds, task):
    problem = load_problem(task.parent)
    assert [(w.axes, w.tolerance.max_rtol) for w in problem.workloads] == [({"size": 5}, 1e-3), ({"size": 64}, 1e-3)]
    assert not draw(problem, 0)[1].equal(draw(problem, 1)[1])
    source = "from task import input_t\ndef custom_kernel(data: input_t): return data[1]['bias'] + data[0].mul_(2)"
    assert [verdict.status for verdict in judge.judge(problem, solution_from_source("s.py", source))] == ["PASSED"] * 2
    wrong = solution_from_source("s.py", source.replace("(2)", "(3)"))
    assert_status(judge.check(problem, wrong)[0], "INCORRECT_NUMERICAL")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("benchmarks", "other", "benchmarks is missing"),
        ('{"size": 64, "seed": 2}', "64", r"benchmarks\[0\] is wrong"),
        ("files:", "files: [", "not valid YAML"),
        ('"name": "reference.py"', '"name": "ref.py"', "should have one named reference.py"),
        ("../utils.py", "absent.py", "absent.py cannot be read"),
    ],
)
def test_a_broken_task_is_named(task, old, new, message):
    with pytest.raises(FileError, match=message):
        load_problem(write(task, TASK.replace(old, new)))


def test_a_tasks_size_can_be_set(task):
    assert [workload.axes for workload in load_problem(task, {"size": 3}).workloads] == [{"size": 3}] * 2
    with pytest.raises(ArgumentError, match="has size"):
        load_problem(task, {"rows": 3})


def test_each_reference_imports_its_own_modules(timed, tmp_path):
    for gain in (2, 3):
        write(tmp_path / f"{gain}/constants.py", f"GAIN = {gain}")
        write(tmp_path / f"{gain}/utils.py", "import constants\ndef scale(x): return x * constants.GAIN")
        problem = write_problem(tmp_path / f"{gain}", "from utils import scale\ndef run(x, weight): return scale(x)")
        inputs = draw(problem)
        assert expect(problem, inputs)[0].equal(inputs[0] * gain)
    assert_status(timed("def run(x, weight): return 3 * x", problem), "PASSED")
