import copy

import pytest
import torch

import warpsmith as ws
from tests.judge import files
from tests.judge.cases import REFERENCE, WRITING, write_problem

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


@pytest.mark.parametrize(
    ("shape", "wrong", "complaint"),
    [
        (["rows", "width"], (4, 64), r"width=64; it should be 2 \* half, with half=64"),
        (["rows", "width + rows - 7"], (4, 128), r"it should be width \+ rows - 7, with rows=4, width=128"),
        (["rows", "width"], (9, 128), "break the constraint 'rows < 8'"),
    ],
)
def test_sizes_that_the_definition_rules_out_are_refused(tmp_path, shape, wrong, complaint):
    inputs = {"x": {"shape": shape, "dtype": "float32"}, "scale": {"shape": None, "dtype": "float32"}}
    files.write_problem(tmp_path, inputs=inputs, constraints=["rows < 8"])
    kernel = ws.load_solution(files.write(tmp_path / "mine.py", files.RUN))
    assert kernel(torch.ones(7, 128), 0.5).sum() == 7 * 64
    with pytest.raises(ws.WarpsmithError, match=complaint):
        kernel(torch.ones(wrong), 0.5)


def test_a_solution_away_from_its_problem_must_be_told_it(tmp_path):
    write_problem(tmp_path / "gate")
    (tmp_path / "mine.py").write_text("def run(x, weight): return x * weight")
    with pytest.raises(ws.WarpsmithError, match="problem="):
        ws.load_solution(tmp_path / "mine.py")
    assert (
        ws.load_solution(tmp_path / "mine.py", tmp_path / "gate")(torch.ones(1, 1024), torch.ones(1024)).sum() == 1024
    )


def own_solution(folder, source):
    """A problem's reference, loaded as its solution and as plain PyTorch."""
    write_problem(folder, source)
    (folder / "mine.py").write_text(source)
    exec(source, plain := {})
    return ws.load_solution(folder / "mine.py"), plain["run"]


def gradients(function, loss=lambda y, x: y.relu_().square().sum(), trained=(True, True)):
    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(shape, generator=generator) for shape in ((1024, 16), (1024,))]
    leaves = [leaf.requires_grad_(flag) for leaf, flag in zip(leaves, trained, strict=True)]
    x = leaves[0].t() * 2
    (loss(function(x, leaves[1]), x) + leaves[0].sum()).backward()
    return [leaf.grad for leaf in leaves]


def gate(x, weight):
    return torch.tanh(x) * weight


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("trained", [(True, True), (True, False), (False, True)])
def test_a_kernel_has_the_gradients_of_its_reference(kernel, trained):
    assert_same(gradients(kernel, trained=trained), gradients(gate, trained=trained))


def test_a_kernel_has_a_second_derivative(kernel):
    def penalty(y, x):
        return torch.autograd.grad(y.square().sum(), x, create_graph=True)[0].tanh().sum() / 100

    assert_same(gradients(kernel, penalty), gradients(gate, penalty))


@pytest.mark.parametrize("decorator", ["torch.no_grad()", "torch.no_grad", "torch.inference_mode()"])
def test_a_reference_that_turns_gradients_off_still_gives_them(tmp_path, decorator):
    write_problem(tmp_path, REFERENCE.replace("def run", f"@{decorator}\ndef run"))
    (tmp_path / "mine.py").write_text(REFERENCE)
    assert_same(gradients(ws.load_solution(tmp_path / "mine.py")), gradients(gate))


def test_gradients_flow_through_an_input_that_is_written(tmp_path):
    ours, plain = own_solution(tmp_path, WRITING)
    for loss in lambda y, x: y.sum() + x.square().sum(), lambda y, x: x.square().sum():
        assert_same(gradients(ours, loss), gradients(plain, loss))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_reaches_an_input_that_is_not_contiguous(tmp_path, mode):
    with mode():
        x = torch.zeros(1024, 16).t()
        own_solution(tmp_path, WRITING)[0](x, torch.ones(1024))
    assert x.sum() == x[7].sum() == 1024


@pytest.mark.parametrize(
    ("result", "reason"),
    [("x * weight.detach()", "no gradient for weight"), ("torch.dropout(x, 0.5, True) * weight", "random numbers")],
)
def test_a_gradient_that_the_reference_cannot_give_is_refused(tmp_path, result, reason):
    ours, _ = own_solution(tmp_path, f"import torch\ndef run(x, weight): return {result}")
    y = ours(torch.ones(2, 1024, requires_grad=True), torch.ones(1024, requires_grad=True))
    with pytest.raises(ws.WarpsmithError, match=reason):
        y.sum().backward()


MODEL = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8)

    def forward(self, x, scale):
        return self.norm(self.linear(x)).exp() * scale, x.argmax(1)

def get_inputs(): return [torch.randn(4, 8), 0.5]
def get_init_inputs(): return []
"""


def test_every_parameter_of_a_kernelbench_model_is_trained(tmp_path):
    (tmp_path / "problem.py").write_text(MODEL)
    (tmp_path / "mine.py").write_text(MODEL + "class ModelNew(Model): pass")
    exec(MODEL, plain := {})
    torch.manual_seed(0)
    theirs, x = plain["Model"](), torch.randn(4, 8)
    ours = copy.deepcopy(theirs)
    ws.load_solution(tmp_path / "mine.py")(x, 3.0, *ours.parameters())[0].sum().backward()
    theirs(x, 3.0)[0].sum().backward()
    assert_same(*([weight.grad for weight in model.parameters()] for model in (ours, theirs)))


def test_each_set_of_constants_is_prepared_once_and_again_when_it_changes(tmp_path, capsys):
    source = "def prepare(w):\n global packed\n print('prepared')\n packed = w * 2\ndef run(x, w): return x * packed"
    write_problem(tmp_path, "def run(x, weight): return x * weight * 2", weight={"constant": True})
    run, x = ws.load_solution(files.write(tmp_path / "packed.py", source)), torch.ones(1, 1024)
    layers = [torch.full((1024,), float(number)) for number in range(3)]
    assert [run(x, weight)[0, 0] for weight in layers * 2] == [0, 2, 4] * 2
    assert capsys.readouterr().out.count("prepared") == 3
    layers[1] += 5
    assert run(x, layers[1])[0, 0] == 12
    assert [run(x, torch.full((1024,), float(number)))[0, 0] for number in range(7, 10)] == [14, 16, 18]
    with torch.inference_mode():
        weight = torch.ones(1024)
        assert [run(x, weight.add_(1))[0, 0] for _ in range(2)] == [4, 6]
