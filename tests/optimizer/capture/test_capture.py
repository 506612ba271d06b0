"""ws.capture: the problems that it writes compute what the model's modules do."""

import json

import pytest
import torch
from torch import nn

import warpsmith as ws
from tests.optimizer.capture.models import Net, tokens
from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge import load_problem
from warpsmith.optimizer.plan import read_plan

CPU = torch.device("cpu")


def problems_of(model, inputs, folder, **options):
    captured = ws.capture(model, inputs, out=folder, min_share=0, **options)
    return {one.name: load_problem(folder / "problems" / one.name) for one in captured.problems}


def test_the_layers_share_a_problem_with_a_workload_for_each_shape(tmp_path):
    model = Net()
    captured = ws.capture(model, [(tokens(5),), {"x": tokens(1)}], out=tmp_path, min_share=0)
    found = {problem.name: (problem.modules, problem.workloads) for problem in captured.problems}
    assert found == {"mlp": (("mlps.0", "mlps.1"), 2), "rms_norm": (("norm",), 2)}
    assert model.training, "the model is left as it was"

    plan = read_plan(tmp_path / "PLAN.md")
    assert plan.settings.shares == {one.name: pytest.approx(one.share, rel=0.01) for one in captured.problems}
    assert 0 < sum(plan.settings.shares.values()) < 1
    problem = plan.targets["mlp"].problem
    assert [workload.axes for workload in problem.workloads] == [{"n0": 1}, {"n0": 5}]
    inputs = json.loads((tmp_path / "problems/mlp/definition.json").read_text())["inputs"]
    assert {name: spec.get("constant") for name, spec in inputs.items()} == {
        "x": None,
        "up_weight": True,
        "down_weight": True,
    }
    x, up, down = problem.draw(problem.workloads[1], CPU, seed=0)
    assert float(up.std()) == pytest.approx(float(model.mlps[0].up.weight.detach().std()), rel=0.2)
    expected = torch.func.functional_call(model.mlps[0], {"up.weight": up, "down.weight": down}, x)
    assert torch.equal(problem.reference(problem.workloads[1], CPU)(x, up, down)[0], expected)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.offset = nn.Embedding(10, 4), torch.arange(4.0)

    def forward(self, ids, *, mask, scale=None):
        scores = self.table(ids) * torch.tensor(scale) + self.offset + mask
        first, _ = scores.clamp(min=float("-inf")).softmax(-1).chunk(2, -1)
        return {"first": first * 2, "none": None, "best": scores.argmax(-1)}


def test_indices_masks_keywords_and_several_outputs(tmp_path):
    mask = torch.tensor([0, 0, 0, torch.finfo().min]).repeat(64, 1)
    [problem] = problems_of(Masked(), {"ids": torch.arange(64) % 10, "mask": mask, "scale": 2.0}, tmp_path).values()
    ids, drawn_mask, table, offset = inputs = problem.draw(problem.workloads[0], CPU, seed=1)
    assert (int(ids.min()), int(ids.max()), set(drawn_mask.unique().tolist())) == (0, 9, set(mask.unique().tolist()))
    weights = {"table.weight": table, "offset": offset}
    expected = torch.func.functional_call(Masked(), weights, ids, {"mask": drawn_mask, "scale": 2.0})
    outputs = problem.reference(problem.workloads[0], CPU)(*inputs)
    torch.testing.assert_close(outputs, [expected["first"], expected["best"]])


def test_a_problem_has_its_tensors_in_the_order_of_the_models_memory(tmp_path):
    image = torch.randn(2, 3, 8, 6).contiguous(memory_format=torch.channels_last)
    [problem] = problems_of(nn.Conv2d(3, 5, 3), image, tmp_path).values()
    assert problem.definition.inputs["input"].shape == ("2", "8", "6", "3")
    assert problem.definition.outputs["output_0"].shape == ("2", "6", "4", "5")


class Awkward(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.inner, self.calls, self.seen, self._forward = nn.Linear(4, 4), 0, nn.Buffer(torch.zeros(())), forward

    def forward(self, x):
        return self._forward(self, self.inner(x), x)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, y, x: y if y.sum() > 0 else -y,
        lambda self, y, x: x.add_(y) * 2,
        lambda self, y, x: y + self.seen.add_(1),
        lambda self, y, x: setattr(self, "seen", self.seen + 1) or y,
        lambda self, y, x: setattr(self, "calls", self.calls + 1) or y,
        lambda self, y, x: (y, x.T),
        lambda self, y, x: (y, "text"),
    ],
    ids=["branches", "writes an input", "writes a buffer", "replaces a buffer", "counts", "returns a view", "text"],
)
def test_a_module_that_is_no_pure_function_gives_way_to_those_inside_it(tmp_path, forward):
    x = torch.randn(3, 4)
    before = x.clone()
    assert list(problems_of(Awkward(forward), x, tmp_path)) == ["linear"]
    assert torch.equal(x, before)


def test_a_model_with_no_part_says_why(tmp_path):
    with pytest.raises(ws.WarpsmithError, match=r"no part of the model can be captured\. Dropout: it computes nothing"):
        ws.capture(nn.Dropout(), tokens(1), out=tmp_path)


def test_a_random_module_is_refused_by_name(tmp_path):
    with pytest.raises(ws.WarpsmithError, match="awkward cannot be captured: it draws random numbers"):
        ws.capture(Awkward(lambda self, y, x: y + torch.randn_like(y)), torch.randn(3, 4), out=tmp_path)


def test_classes_can_be_named_and_a_function_can_run_the_model(tmp_path):
    found = problems_of(Net(), lambda model: model(model(tokens(3))), tmp_path, modules=[nn.Linear])
    assert sorted(found) == ["linear_16x32", "linear_32x16"]
    assert read_plan(tmp_path / "PLAN.md").settings.inputs is None


@pytest.mark.parametrize(
    ("model", "inputs", "options", "complaint"),
    [
        ("net", tokens(1), {}, "model is 'net'; it should be a torch.nn.Module"),
        (Net(), 3, {}, "example_inputs is 3; it should be a tensor"),
        (Net(), tokens(1), {"modules": ["Mpl"]}, "it should name classes of the model: .*Mlp"),
        (Net(), tokens(1), {"min_share": 5}, "min_share is 5"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, model, inputs, options, complaint):
    with pytest.raises(ArgumentError, match=complaint):
        ws.capture(model, inputs, out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_no_plan_is_replaced(tmp_path):
    (tmp_path / "PLAN.md").write_text("Mine.")
    with pytest.raises(FileError, match=r"PLAN\.md exists"):
        ws.capture(Net(), tokens(1), out=tmp_path)
    assert (tmp_path / "PLAN.md").read_text() == "Mine."
