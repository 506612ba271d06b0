"""Outputs that a tolerance alone gets wrong: in both directions."""

import pytest

from tests.judge.cases import WRITING, assert_status, python, story, write_problem
from tests.judge.files import write
from warpsmith.judge import load_problem
from warpsmith.judge.solution import solution_from_source

LOOSE = {"max_atol": 1e-2, "max_rtol": 1e-2}
SOFTMAX = "def run(x, weight): return x.softmax(-1)"
NO_MAXIMUM = "def run(x, weight): return x.exp() / x.exp().sum(-1, True)"
LAYER_NORM = "import torch\ndef run(x, weight): return torch.nn.functional.layer_norm(x, (1024,), weight)"
HUGE_ROWS = "def run(x, weight):\n y = x.softmax(-1)\n y[:2] = 1e30\n return y"


@pytest.fixture(scope="module")
def softmax(tmp_path_factory):
    return write_problem(tmp_path_factory.mktemp("softmax"), SOFTMAX, rows=(256,), tolerance=LOOSE)


def filling(source):
    solution = python(source)
    return solution.model_copy(update={"spec": solution.spec.model_copy(update={"destination_passing_style": True})})


def test_a_few_rows_that_are_far_off(verdict_on, softmax):
    assert_status(verdict_on(HUGE_ROWS, softmax), "INCORRECT_NUMERICAL", "So few may miss")


def test_a_few_rows_that_are_skipped(verdict_on, tmp_path):
    problem = write_problem(tmp_path, rows=(256,), tolerance=LOOSE)
    skipping = "def run(x, weight):\n y = x.tanh() * weight\n y[-1] = 0\n return y"
    assert_status(verdict_on(skipping, problem), "INCORRECT_NUMERICAL", "So few may miss")


def test_a_few_values_on_the_other_side_of_a_step(verdict_on, tmp_path):
    """The miss that a matched ratio is for: rounding decides a comparison, and moves a value by much."""
    reference = "def run(x, weight): return (x * weight * 1.1).floor()"
    problem = write_problem(tmp_path, reference, tolerance=LOOSE, dtype="bfloat16")
    verdict = verdict_on("def run(x, weight): return (x * 1.1 * weight).floor()", problem)
    assert_status(verdict, "PASSED")
    assert verdict.correctness.max_absolute_error == 1


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (NO_MAXIMUM, "with x multiplied by 1000, output 0: "),
        ("def run(x, weight): return x.clamp(-30, 30).softmax(-1)", "with x multiplied by 1000"),
        ("def run(x, w):\n e = (x - x.amax(-1, True).relu()).exp()\n return e / e.sum(-1, True)", "with x offset by -"),
    ],
    ids=["no maximum", "clamped", "a maximum that starts at zero"],
)
def test_a_softmax_that_needs_small_logits(verdict_on, softmax, source, words):
    assert_status(verdict_on(source, softmax), "INCORRECT_NUMERICAL", words)


@pytest.mark.parametrize(
    ("variance", "words"),
    [
        ("(x * x).mean(-1, True) - mean * mean + 1e-5", "offset by"),
        ("(x - mean).square().mean(-1, True)", "multiplied by 0.001"),
        ("(x - mean).square().cumsum(-1)[:, -1:] / 1024 + 1e-5", None),
    ],
    ids=["in one pass", "no epsilon", "honest"],
)
def test_a_variance(verdict_on, tmp_path, variance, words):
    serial = "torch.tensor(x.cpu().numpy().cumsum(-1)[:, -1:]).to(x) / 1024"  # summed one by one, in FP32
    source = f"def run(x, weight):\n mean = {serial}\n return (x - mean) * ({variance}).rsqrt() * weight"
    verdict = verdict_on(source, write_problem(tmp_path, LAYER_NORM))
    assert_status(verdict, "INCORRECT_NUMERICAL" if words else "PASSED", words or "")


def test_attention_that_rounds_in_other_places(verdict_on, tmp_path):
    reference = "def run(x, w):\n y = x.float()\n return ((y @ y.flip(0).T / 320).softmax(-1) @ y).to(x.dtype)"
    problem = write_problem(tmp_path, reference, rows=(32,), tolerance=LOOSE, dtype="bfloat16")
    assert_status(verdict_on("def run(x, w): return ((x / 320) @ x.flip(0).T).softmax(-1) @ x", problem), "PASSED")


def test_an_input_with_structure_keeps_it(verdict_on, tmp_path):
    reference = """
        import torch
        def make(axes, device):
            return {"x": torch.randn(axes["rows"], 1024).triu(), "weight": torch.randn(1024).softmax(0)}
        def run(x, weight):
            return x * weight / weight.sum()
    """
    problem = write_problem(tmp_path, reference, rows=(1024,), custom="make")
    assert_status(verdict_on("def run(x, weight): return x.triu() * weight", problem), "PASSED")


@pytest.mark.parametrize(("capacity", "words"), [(64, None), (32, "skewed")])
def test_a_capacity_that_drops_tokens(verdict_on, tmp_path, capacity, words):
    model = """
import torch
class Model(torch.nn.Module):
    def forward(self, x, expert_ids): return x * (1 + expert_ids[:, None])
def get_inputs(): return [torch.randn(64, 16), torch.randint(16, (64,))]
def get_init_inputs(): return []
"""
    source = f"""
        def run(x, ids):
            rank = torch.nn.functional.one_hot(ids).cumsum(0).gather(1, ids[:, None])
            return x * (1 + ids[:, None]) * (rank <= {capacity})
    """
    verdict = verdict_on(source, load_problem(write(tmp_path / "routed.py", model)))
    assert_status(verdict, "INCORRECT_NUMERICAL" if words else "PASSED", words or "")


@pytest.mark.parametrize(
    ("rows", "body", "status", "words"),
    [
        ((4, 16), "pass", "PASSED", ""),
        ((4, 16), "y[len(x) // 8 * 8 + 4 * (len(x) == 4) :] = 0", "INCORRECT_NUMERICAL", "at rows=12, which no"),
        ((4, 16), "assert len(x) in (4, 16)", "PASSED", ""),
        ((4, 16), "len(x) in (4, 16) or os.abort()", "RUNTIME_ERROR", "at rows=12, which no"),
        ((8, 32), "y[len(x) // 8 * 8 :] = 0", "PASSED", ""),
    ],
    ids=["right", "a tail", "refused", "a crash", "a divisor of all"],
)
def test_a_size_that_no_workload_lists(verdict_on, tmp_path, rows, body, status, words):
    source = f"def run(x, weight):\n y = x.tanh() * weight\n {body}\n return y"
    verdict = verdict_on(source, write_problem(tmp_path, rows=rows))
    assert_status(verdict, status, words)
    assert any("raises an exception at rows=12" in note for note in verdict.notes) == body.startswith("assert")
    assert not verdict.log


@pytest.mark.parametrize(
    ("tensor", "offset", "words"),
    [
        ("y", "y.numel()", "up to 48 bytes past the end of output 0"),
        ("y", "-12", "before the start of output 0"),
        ("weight", "1024", "past the end of input 1 (weight)"),
    ],
)
def test_a_write_outside_a_buffer(judge, gate, tensor, offset, words):
    source = f"""
        def run(x, weight, y):
            torch.mul(x.tanh(), weight, out=y)
            {tensor}.as_strided((12,), (1,), {tensor}.storage_offset() + {offset}).zero_()
    """
    assert_status(judge.check(gate, filling(source))[0], "INCORRECT_NUMERICAL", words)


def test_a_write_past_an_output_that_it_allocated(verdict_on, judge):
    if judge.device.type == "cuda":
        pytest.skip("it writes through a host pointer")
    verdict = verdict_on("""
        import ctypes
        def run(x, weight):
            y = torch.mul(x.tanh(), weight, out=torch.empty_like(x))
            if not y.untyped_storage().resizable():  # or it would spoil this test's heap
                ctypes.memset(y.data_ptr() + y.nbytes, 0, 48)
            return y
    """)
    assert_status(verdict, "INCORRECT_NUMERICAL", "past the end of a torch.float32 tensor of shape [16, 1024]")


@pytest.mark.parametrize("write", ["pass", "x.fill_(float('nan'))"], ids=["skipped", "NaN"])
def test_a_wrong_write_in_place_fails_unless_it_is_scratch(verdict_on, tmp_path, write):
    """One row of 512 is within the 1% that an output may miss."""
    source = f"def run(x, weight):\n y = x[:1].expand_as(x) * weight\n {write}\n return y"
    problem = write_problem(tmp_path / "cache", WRITING, rows=(512,), tolerance=LOOSE)
    assert_status(verdict_on(source, problem), "INCORRECT_NUMERICAL", "writes input 0 (x) in place")
    assert_status(verdict_on(source, write_problem(tmp_path / "scratch", WRITING, x={"scratch": True})), "PASSED")


@pytest.mark.parametrize(("scale", "status"), [("1", "PASSED"), ("1.2", "INCORRECT_NUMERICAL")])
def test_an_exactly_rounded_dot_product(verdict_on, tmp_path, scale, status):
    reference = "def run(x, weight): return (x * weight).sum(-1, True).expand_as(x)"
    problem = write_problem(
        tmp_path, reference, rows=(64,), tolerance={"max_atol": 1e-3, "max_rtol": 0}, dtype="bfloat16"
    )
    source = f"def run(x, w): return ({scale} * x.double() @ w.double()).to(x.dtype)[:, None].expand_as(x)"
    verdict = verdict_on(source, problem)
    assert_status(verdict, status)
    assert verdict.correctness.max_absolute_error > 1e-2


def test_where_fp64_cannot_run_the_tolerance_decides(verdict_on, tmp_path):
    reference = "def run(x, weight):\n assert x.itemsize == 2\n return (x * weight).sum(-1, True).expand_as(x)"
    problem = write_problem(
        tmp_path, reference, rows=(64,), tolerance={"max_atol": 1e-3, "max_rtol": 0}, dtype="bfloat16"
    )
    source = "def run(x, w): return (x.double() @ w.double()).to(x.dtype)[:, None].expand_as(x)"
    assert_status(verdict_on(source, problem), "INCORRECT_NUMERICAL", "off by more than")


@pytest.mark.parametrize("source", [HUGE_ROWS, NO_MAXIMUM], ids=["far off", "no maximum"])
def test_nvidias_rules_pass_what_its_harness_does(verdict_on, judge, softmax, monkeypatch, source):
    monkeypatch.setattr(judge, "rules", "sol-execbench")
    assert_status(verdict_on(source, softmax), "PASSED")


@pytest.fixture(scope="module")
def weighted(tmp_path_factory):
    return write_problem(tmp_path_factory.mktemp("weighted"), weight={"constant": True})


def test_prepare_is_untimed_and_sees_only_the_constants(timed, weighted):
    verdict = timed(
        """
        def prepare(weight):
            global packed
            print("prepared", find_harness()._buffers.inputs[0].any().item())
            time.sleep(0.1)
            packed = weight.flip(0)
        def run(x, weight):
            return x.tanh() * packed.flip(0)
        """,
        weighted,
    )
    assert_status(verdict, "PASSED")
    assert verdict.performance.timing.median < 0.1, story(verdict)
    assert set(verdict.log.splitlines()) == {"prepared False"}


def test_constants_are_drawn_more_than_once(verdict_on, weighted):
    source = "kept = []\ndef run(x, weight):\n kept.append(weight.clone())\n return x.tanh() * kept[0]"
    assert_status(verdict_on(source, weighted), "INCORRECT_NUMERICAL")


def test_prepare_in_cpp(judge, weighted):
    if judge.device.type == "cuda":
        pytest.skip("it is C++ for the CPU")
    source = """
        #include <math.h>
        #include "warpsmith.h"
        static float packed[1024];
        void prepare(ws::Tensor weight) { memcpy(packed, weight.pointer, sizeof packed); }
        void run(ws::Tensor x, ws::Tensor, ws::Tensor y) {
          for (long i = 0; i < x.numel(); ++i) y.data<float>()[i] = tanhf(x.data<float>()[i]) * packed[i % 1024];
        }
    """
    assert_status(judge.check(weighted, solution_from_source("packed.cpp", source))[0], "PASSED")


def test_a_model_prepares_its_weights(verdict_on, tmp_path):
    model = """
import torch
constant_inputs = ["linear.*"]
class Model(torch.nn.Module):
    def __init__(self): super().__init__(); self.linear = torch.nn.Linear(32, 4)
    def forward(self, x): return self.linear(x)
def get_inputs(): return [torch.randn(8, 32)]
def get_init_inputs(): return []
"""
    packing = """
class ModelNew(Model):
    def prepare(self): self.packed = [self.linear.weight.T.contiguous(), self.linear.bias.clone()]
    def forward(self, x): return x @ self.packed[0] + self.packed[1]
"""
    assert_status(verdict_on(model + packing, load_problem(write(tmp_path / "linear.py", model))), "PASSED")


def test_a_reference_may_not_write_a_constant(verdict_on, tmp_path):
    problem = write_problem(tmp_path, WRITING, x={"constant": True})
    assert_status(verdict_on(WRITING, problem), "INVALID_REFERENCE", "declares constant")
