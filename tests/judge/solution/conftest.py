import pytest
import torch

from tests.judge.files import CPU, write_problem
from warpsmith.judge.problem import load_problem
from warpsmith.judge.solution import bind, build, read_solution


@pytest.fixture
def problem(tmp_path):
    return load_problem(write_problem(tmp_path / "problem"))


@pytest.fixture
def solves():
    """Whether the solution in a file agrees with a problem's reference."""

    def solves(path, problem, device=CPU, **options):
        [workload] = problem.workloads
        call = bind(build(read_solution(path), problem, device, **options), problem, workload, device)
        inputs = problem.draw(workload, device, 1)
        expected = problem.reference(workload, device)(*inputs)
        produced = call(inputs, [torch.full_like(output, 77) for output in expected])
        return all(torch.allclose(*pair, atol=1e-5) for pair in zip(produced, expected, strict=True))

    return solves
