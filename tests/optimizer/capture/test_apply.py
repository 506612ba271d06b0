"""ws.apply. Times come from a clock that only the kernels and the modules advance, so no test needs an idle machine."""

import copy
import shutil
import time
import types

import pytest
import torch
from torch import nn

import warpsmith as ws
from tests.optimizer.capture import models
from tests.optimizer.capture.models import Net, tokens
from warpsmith.errors import ArgumentError, FileError
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.capture import profiling

KERNEL = """
from tests.optimizer.capture import models

def run(x, up_weight, down_weight):
    models.clock.kernel_calls += 1
    models.clock.now += {cost}
    return ((x @ up_weight.T).tanh() @ down_weight.T) * {scale}
"""
EXAMPLES = [(tokens(5),), (tokens(1),)]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A linear layer takes a second, and a kernel what it says."""
    clock, forward = types.SimpleNamespace(now=0.0, kernel_calls=0), nn.Linear.forward

    def linear(self, x):
        if not torch.compiler.is_compiling():
            clock.now += 1
        return forward(self, x)

    monkeypatch.setattr(nn.Linear, "forward", linear)
    monkeypatch.setattr(models, "clock", clock, raising=False)
    monkeypatch.setattr(profiling, "time", types.SimpleNamespace(perf_counter=lambda: clock.now + time.time() * 1e-9))
    return clock


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    ws.capture(Net(), EXAMPLES, out=folder, min_share=0)
    return folder


def write_results(job, folder, source, name="mlp"):
    shutil.copytree(job / "problems" / name, folder / "best" / name)
    shutil.copy(job / "inputs.pt", folder)
    (folder / "best" / name / "solution.json").write_text(solution_from_source("kernel.py", source).to_json())
    (folder / "summary.json").write_text("{}")
    return folder


@pytest.fixture
def results(job, tmp_path):
    return lambda cost=1, scale=2: write_results(job, tmp_path, KERNEL.format(cost=cost, scale=scale))


@pytest.fixture
def model():
    return Net().eval()


def kernel_calls(clock, function, *inputs):
    before = clock.kernel_calls
    function(*inputs)
    return clock.kernel_calls - before


def test_the_copy_runs_the_winner_and_the_model_is_as_it_was(model, results, clock):
    fast, x = ws.apply(model, results()), tokens(5)
    assert fast.applied.speedup == pytest.approx(2)
    assert [(one.modules, round(one.speedup)) for one in fast.applied.winners] == [(("mlps.0", "mlps.1"), 2)] * 2
    assert [kernel_calls(clock, one, x) for one in (fast, copy.deepcopy(fast), model)] == [2, 2, 0]
    torch.testing.assert_close(fast(x), model(x))
    assert type(fast) is Net
    assert all(ours is theirs for ours, theirs in zip(fast.parameters(), model.parameters(), strict=True))
    assert fast.state_dict().keys() == model.state_dict().keys()


CHANGES = {
    "another shape": lambda net: tokens(4),
    "another layout": lambda net: torch.randn(16, 5).T,
    "another type": lambda net: net.double() and tokens(5).double(),
    "a setting": lambda net: [setattr(mlp, "scale", 3.0) for mlp in net.mlps] and tokens(5),
    "a hook": lambda net: [mlp.up.register_forward_hook(lambda *call: -call[2]) for mlp in net.mlps] and tokens(5),
    "a new child": lambda net: [setattr(mlp, "up", nn.Sequential(mlp.up, nn.ReLU())) for mlp in net.mlps] and tokens(5),
    "training": lambda net: net.train() and tokens(5),
}


def test_whatever_was_not_judged_goes_to_the_original(model, results, clock):
    applied = ws.apply(model, results())
    for name, change in CHANGES.items():
        fast, plain = copy.deepcopy(applied), copy.deepcopy(model)
        x = change(fast)
        change(plain)
        assert kernel_calls(clock, fast, x) == 0, name
        assert torch.equal(fast(x), plain(x)), name
    with torch.autocast("cpu"):
        assert kernel_calls(clock, applied, tokens(5)) == 0
    with torch.autograd.forward_ad.dual_level():
        assert kernel_calls(clock, applied, tokens(5)) == 0
    with torch.inference_mode():
        assert kernel_calls(clock, applied.train(), tokens(5)) == 2


def test_new_weights_are_read(model, results):
    fast, other, x = ws.apply(model, results()), Net().eval(), tokens(5)
    fast.load_state_dict(other.state_dict(), assign=True)
    torch.testing.assert_close(fast(x), other(x))


def gradients(net, x, *, twice=False):
    inputs = [x, *net.parameters()]
    first = torch.autograd.grad(net(x).sin().sum(), inputs, create_graph=twice)
    return torch.autograd.grad(first[0].square().sum(), inputs) if twice else first


@pytest.mark.parametrize("twice", [False, True])
def test_gradients_are_the_originals(model, results, clock, twice):
    fast, x = ws.apply(model, results()), tokens(5).requires_grad_()
    assert kernel_calls(clock, fast, x) == 2
    torch.testing.assert_close(gradients(fast, x, twice=twice), gradients(model, x, twice=twice), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_it_compiles_whole_and_exports(model, results, clock):
    fast, x = ws.apply(model, results()), tokens(5).requires_grad_()
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(gradients(compiled, x), gradients(model, x))
    with torch.no_grad():
        assert [kernel_calls(clock, compiled, tokens(count)) for count in (5, 4, 1, 7, 5)] == [2, 0, 2, 0, 2]
    exported = torch.export.export(fast, (x,)).module()
    assert kernel_calls(clock, exported, x) == 2
    torch.testing.assert_close(exported(x), model(x))
    dynamic = torch.export.export(fast, (x,), dynamic_shapes=[{0: torch.export.Dim("tokens")}]).module()
    torch.testing.assert_close(dynamic(y := tokens(9)), model(y))


@pytest.mark.parametrize(
    ("kernel", "options", "reasons"),
    [
        ({"cost": 3}, {}, ["it is 0.67× as fast"] * 2),
        ({"cost": "1 if len(x) == 5 else 2"}, {}, ["it is 1.00× as fast", ""]),
        ({"scale": 2.01}, {}, ["it is off by 0.005 in mlps.0"] * 2),
        ({"scale": "float('nan')"}, {}, ["it is off by inf"] * 2),
        ({"scale": "(1 / 0)"}, {}, ["it fails here: ZeroDivisionError"] * 2),
        ({"scale": 2.0001}, {"tolerance": 1e-6}, ["the model's outputs move by"] * 2),
    ],
    ids=["slower", "slower at one shape", "wrong", "NaN", "fails", "past the user's tolerance"],
)
def test_what_does_not_pay_is_left_out(model, results, clock, caplog, kernel, options, reasons):
    fast = ws.apply(model, results(**kernel), **options)
    for winner, reason, (x,) in zip(fast.applied.winners, reasons, reversed(EXAMPLES), strict=True):
        assert winner.left_out.startswith(reason)
        assert kernel_calls(clock, fast, x) == (0 if reason else 2)
    assert ("has put no winner" in caplog.text) == all(reasons)


def test_a_winner_that_slows_the_rest_of_the_model_is_left_out(model, results, clock):
    seen = [0]

    def cold_cache(*call):
        clock.now += 5 * (clock.kernel_calls > seen[0])
        seen[0] = clock.kernel_calls

    model.norm.register_forward_hook(cold_cache)
    fast = ws.apply(model, results())
    assert {winner.left_out for winner in fast.applied.winners} == {"with the winners, the model is 0.57× as fast"}
    assert kernel_calls(clock, fast, tokens(5)) == 0


def test_a_winner_goes_only_to_the_modules_that_compute_its_problem(model, results):
    model.mlps[0].scale = 3.0
    assert {winner.modules for winner in ws.apply(model, results()).applied.winners} == {("mlps.1",)}


def test_outputs_keep_their_layout(tmp_path, clock):
    class Mixer(nn.Linear):
        def forward(self, x, *, both):
            y = super().forward(x).T
            return (y, None, y + 1) if both else y

    mixer, x = Mixer(3, 4).eval(), torch.randn(3, 5).T
    ws.capture(mixer, {"x": x, "both": True}, out=tmp_path / "job")
    source = "def run(x, weight, bias):\n    y = x.T @ weight.T + bias\n    return y, y + 1\n"
    fast = ws.apply(mixer, write_results(tmp_path / "job", tmp_path / "results", source, "mixer"))
    assert not fast.applied.winners[0].left_out
    for both in (True, False):
        torch.testing.assert_close(fast(x=x, both=both), mixer(x, both=both), check_stride=True)


def test_missing_and_damaged_files_are_named(model, results, tmp_path):
    with pytest.raises(FileError, match=r"has no summary\.json"):
        ws.apply(model, tmp_path)
    (results() / "inputs.pt").write_bytes(b"cut short")
    with pytest.raises(FileError, match=r"inputs\.pt cannot be read"):
        ws.apply(model, tmp_path)
    (tmp_path / "inputs.pt").unlink()
    with pytest.raises(ArgumentError, match="example_inputs is missing"):
        ws.apply(model, tmp_path)
    assert ws.apply(model, tmp_path, tokens(5)).applied.winners[0].left_out == "no module computes it on these examples"
