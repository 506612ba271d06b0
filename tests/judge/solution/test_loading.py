import pytest
import torch

import warpsmith as ws
from tests.judge.cases import write_problem

KERNEL = """#include <cmath>
#include "warpsmith.h"
void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y) {
  for (int64_t i = 0; i < x.numel(); ++i)
    y.data<float>()[i] = std::tanh(x.data<float>()[i]) * weight.data<float>()[i % 1024];
}"""


@pytest.fixture
def kernel(tmp_path):
    write_problem(tmp_path)
    (tmp_path / "gate.cpp").write_text(KERNEL)
    return ws.load_solution(tmp_path / "gate.cpp")


def test_a_kernel_becomes_a_function_that_makes_its_own_output(kernel):
    for rows in (16, 3):
        x, weight = torch.randn(1024, rows).t(), torch.randn(1024)
        torch.testing.assert_close(kernel(x, weight), torch.tanh(x) * weight)


@pytest.mark.parametrize(
    ("inputs", "complaint"),
    [
        ([torch.ones(2, 1024)], "got 1 arguments; it takes x, weight"),
        ([torch.ones(2, 1024), torch.ones(8)], r"weight is torch.float32 \[8\]; it should be .* \[columns=1024\]"),
        ([torch.ones(2, 1024).half(), torch.ones(1024)], "x is torch.float16"),
        ([None, torch.ones(1024)], "x is a NoneType"),
    ],
)
def test_inputs_that_a_kernel_would_overrun_are_refused(kernel, inputs, complaint):
    with pytest.raises(ws.WarpsmithError, match=complaint):
        kernel(*inputs)


def test_a_solution_away_from_its_problem_must_be_told_it(tmp_path):
    write_problem(tmp_path / "gate")
    (tmp_path / "mine.py").write_text("def run(x, weight): return x * weight")
    with pytest.raises(ws.WarpsmithError, match="problem="):
        ws.load_solution(tmp_path / "mine.py")
    assert (
        ws.load_solution(tmp_path / "mine.py", tmp_path / "gate")(torch.ones(1, 1024), torch.ones(1024)).sum() == 1024
    )
