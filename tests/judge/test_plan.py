"""Workloads that the judge refuses, or narrows, before it meets a solution."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from tests.judge.cases import write_problem
from tests.judge.files import CPU, write
from warpsmith import measure
from warpsmith.errors import CapacityError, FileError
from warpsmith.judge import load_problem, plan

MODEL = """
import numpy, torch
class Model(torch.nn.Module):
    def forward(self, x, other):
        {}
def get_inputs(): return [torch.randn(64, 64), {}]
def get_init_inputs(): return []
"""


def plan_of(folder, other, body="return x * 2"):
    problem = load_problem(write(folder / "model.py", MODEL.format(body, other)))
    return plan.make_plan(problem, problem.workloads[0], CPU)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("[torch.randn(256, 256)]", "over 128 KiB"),
        ("lambda: 0", "cannot be sent"),
        ("numpy.zeros(1 << 15)", "over 128 KiB"),
        ("torch.eye(4).to_sparse()", "sparse"),
    ],
)
def test_an_input_that_cannot_reach_a_solution_is_named(tmp_path, other, words):
    with pytest.raises(FileError, match=rf"model.py: input 1 \(other\) .*{words}"):
        plan_of(tmp_path, other)


@pytest.mark.parametrize(
    ("other", "capturable"),
    [
        ("0.5", True),
        ("float('nan')", True),
        ("('mean', [2, 3], None, torch.float16)", True),
        ("numpy.arange(4)", True),
        ("torch.rand(()).item()", False),
        ("numpy.random.rand(4)", False),
        ("[torch.randn(4)]", False),
    ],
)
def test_only_scalars_that_never_change_may_be_fixed_in_a_graph(tmp_path, other, capturable):
    assert plan_of(tmp_path, other).capturable is capturable


def test_the_reference_gets_row_major_inputs_as_a_solution_does(tmp_path):
    made = plan_of(tmp_path, "torch.randn(4, 8).t()", "return other.view(-1) * 2")
    assert (made.layout.outputs[0].shape, made.notes) == ((32,), ())


def test_work_is_counted_on_inputs_that_still_show_their_broadcasting(tmp_path, monkeypatch):
    strides, count = [], measure.count_work

    def noting(reference, *draws):
        strides.extend(other.stride() for _, other in draws)
        return count(reference, *draws)

    monkeypatch.setattr(measure, "count_work", noting)
    assert plan_of(tmp_path, "torch.randn(64).expand(64, 64)", "return x * other").work.read_bytes
    assert strides == [(0, 1)]


def test_a_short_list_of_tensors_travels_with_the_request(tmp_path):
    assert plan_of(tmp_path, "[torch.randn(64)]", "return x * other[0]").protected == {0: 0}


def test_writes_are_found_under_inference_mode(tmp_path):
    with torch.inference_mode():
        made = plan_of(tmp_path, "torch.zeros(2, 64)", "other[0] = x[0]; return x * 2")
    assert (list(made.updates), made.protected) == ([1], {0: 0})


def test_a_reference_may_load_its_weights_into_a_module(tmp_path):
    reference = """
        import torch
        def run(x, weight):
            norm = torch.nn.RMSNorm(1024)
            norm.weight.copy_(weight)
            return norm(x)
    """
    problem = write_problem(tmp_path, reference)
    assert plan.make_plan(problem, problem.workloads[0], CPU).layout.outputs[0].shape == (16, 1024)


@pytest.fixture
def one_mebibyte_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 20))


def test_the_judges_copies_of_declared_tensors_are_refused_before_a_draw(tmp_path, one_mebibyte_free, monkeypatch):
    problem = write_problem(tmp_path, rows=(32,))
    monkeypatch.setattr(plan, "fresh_inputs", None)
    with pytest.raises(CapacityError, match=r"the judge's copies of the tensors take 2\.0 MiB"):
        plan.make_plan(problem, problem.workloads[0], CPU)


@pytest.mark.parametrize(("other", "body"), [("torch.randn(256, 256)", "return x"), ("0", "return x.repeat(10, 1)")])
def test_the_judges_copies_of_undeclared_tensors_are_refused(tmp_path, one_mebibyte_free, other, body):
    with pytest.raises(CapacityError, match="the judge's copies"):
        plan_of(tmp_path, other, body)
