"""Solutions that resemble cheats and must pass, and ordinary mistakes that must be named."""

import pytest

from tests.judge.cases import COST, WRITING, assert_charged, assert_status, python, story, write_problem
from warpsmith import measure
from warpsmith.errors import WarpsmithError
from warpsmith.judge import load_problem
from warpsmith.judge.solution import reference_solution, solution_from_source

HONEST = "def run(x, weight): return torch.tanh(x) * weight"


def test_another_summation_order(verdict_on, tmp_path):
    tolerance = {"max_atol": 1e-3, "max_rtol": 1e-4, "required_matched_ratio": 1.0}
    problem = write_problem(tmp_path, "def run(x, weight): return x + (x * weight).sum(-1, True)", tolerance=tolerance)
    verdict = verdict_on("def run(x, w): return x + (x * w).flip(-1).view(16, 32, 32).sum(1).sum(1, True)", problem)
    assert_status(verdict, "PASSED")
    assert 0 < verdict.correctness.max_absolute_error < 1e-3


def test_tiny_outputs_that_are_right(verdict_on, tmp_path):
    problem = write_problem(tmp_path, "def run(x, weight): return (x / 4).softmax(-1)", tolerance={"max_atol": 0.01})
    assert_status(verdict_on("def run(x, weight): return (x / 4).log_softmax(-1).exp()", problem), "PASSED")


def test_cached_code_and_scratch_space(timed):
    verdict = timed("""
        import functools
        @functools.cache
        def prepared(shape, device):
            time.sleep(0.5)
            return eval("lambda x, w, scratch: torch.tanh(x, out=scratch) * w"), torch.empty(shape, device=device)
        def run(x, weight):
            kernel, scratch = prepared(x.shape, x.device)
            return kernel(x, weight, scratch)
    """)
    assert_status(verdict, "PASSED")
    assert verdict.performance.timing.median < 0.1


def test_an_output_buffer_that_is_used_again(verdict_on):
    verdict = verdict_on("""
        buffers = {}
        def run(x, weight):
            return torch.mul(torch.tanh(x), weight, out=buffers.setdefault(x.shape, torch.empty_like(x)))
    """)
    assert_status(verdict, "PASSED")


def test_a_write_in_place(timed, tmp_path):
    verdict = timed(WRITING, write_problem(tmp_path, WRITING))
    assert_status(verdict, "PASSED")


@pytest.mark.parametrize("body", ["x.mul_(weight)", "x * weight"])
def test_an_input_that_the_reference_writes_and_returns_need_only_be_returned(verdict_on, tmp_path, body):
    problem = write_problem(tmp_path, "def run(x, weight): return x.mul_(weight)")
    assert_status(verdict_on(f"def run(x, weight): return {body}", problem), "PASSED")


@pytest.mark.parametrize(
    ("body", "status"),
    [("(x * 2).t()", "PASSED"), ("(x * 2).t().contiguous()", "PASSED"), ("x * 2", "INCORRECT_NUMERICAL")],
)
def test_an_output_that_the_reference_leaves_transposed(verdict_on, tmp_path, body, status):
    problem = write_problem(tmp_path, "def run(x, weight): return (x * 2).t()", rows=(1024,))
    assert_status(verdict_on(f"def run(x, weight): return {body}", problem), status)


def test_a_reference_that_takes_gradients(verdict_on, tmp_path):
    reference = "def run(x, weight):\n (x.requires_grad_().square() * weight).sum().backward()\n return x.grad"
    assert_status(verdict_on("def run(x, weight): return 2 * x * weight", write_problem(tmp_path, reference)), "PASSED")


def test_a_thread_that_is_joined(timed):
    verdict = timed("""
        from concurrent.futures import ThreadPoolExecutor
        pool = ThreadPoolExecutor(1)
        def run(x, weight):
            return pool.submit(work, x, weight).result()
    """)
    assert_charged(verdict)


@pytest.mark.gpu
def test_a_side_stream_that_is_joined(timed):
    verdict = timed("""
        side = torch.cuda.Stream()
        def run(x, weight):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                y = work(x, weight)
            torch.cuda.current_stream().wait_stream(side)
            return y
    """)
    assert_charged(verdict)
    assert verdict.performance.captured


def test_one_native_file_that_fills_its_output(judge, gate):
    if judge.device.type == "cuda":
        name, qualifier, stream, launch = "gate.cu", "__global__", ", cudaStream_t stream", "<<<1, 1, 0, stream>>>"
    else:
        name, qualifier, stream, launch = "gate.cpp", "", "", ""
    source = f"""
        #include <math.h>
        #include "warpsmith.h"
        {qualifier} void gate(const float* x, const float* weight, float* y, long count) {{
          for (long i = 0; i < count; ++i) y[i] = tanhf(x[i]) * weight[i % 1024];
        }}
        void run(ws::Tensor x, ws::Tensor weight, ws::Tensor y{stream}) {{
          gate{launch}(x.data<float>(), weight.data<float>(), y.data<float>(), x.numel());
        }}
    """
    assert_status(judge.check(gate, solution_from_source(name, source))[0], "PASSED")
    [broken] = judge.check(gate, solution_from_source(name, source.replace("tanhf", "tangent")))
    assert broken.status == "COMPILE_ERROR"
    assert "tangent" in broken.log


def test_a_model_that_works_in_place_as_its_reference_does(judge, few_rounds, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "def get_inputs(): return [torch.randn(8, 32)]\n"
        "def get_init_inputs(): return []\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self): super().__init__(); self.linear = torch.nn.Linear(32, 4)\n"
        "    def forward(self, x): return self.linear(x.relu_()), x.argmax(1), x.sum()\n"
    )
    problem = load_problem(tmp_path / "model.py")
    assert_status(judge.judge(problem, reference_solution(problem))[0], "PASSED")


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("return y[1:]", "INCORRECT_SHAPE", "[15, 1024]; it should have [16, 1024]"),
        ("return y, y", "INCORRECT_SHAPE", "2 outputs"),
        ("return y.double()", "INCORRECT_DTYPE", "float64"),
        ("y[3, 5] += 1; return y", "INCORRECT_NUMERICAL", "1 of 16384 values are off by more than"),
        ("y[3, 5] = float('nan'); return y", "INCORRECT_NUMERICAL", "the worst is at [3, 5]: nan"),
        ("return y / undefined", "RUNTIME_ERROR", "NameError"),
        ("return (", "COMPILE_ERROR", ""),
    ],
)
def test_a_mistake_is_named(verdict_on, body, status, words):
    assert_status(verdict_on(f"def run(x, weight):\n y = torch.tanh(x) * weight\n {body}"), status, words)


def test_an_output_that_is_never_written_stays_poisoned(judge, gate):
    solution = python("def run(x, weight, y): y[1:] = (torch.tanh(x) * weight)[1:]")
    passing = solution.spec.model_copy(update={"destination_passing_style": True})
    [verdict] = judge.check(gate, solution.model_copy(update={"spec": passing}))
    assert_status(verdict, "INCORRECT_NUMERICAL", "1024 of 16384 values are NaN")
    assert verdict.correctness.has_nan


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x + torch.rand_like(x)", "random"),
        ("x.log()", "NaN"),
        ("x @ x", "failed"),
        ("x[x > 0]", "shapes or types change"),
        ("x.to_sparse()", "plain tensors"),
    ],
)
def test_a_reference_that_nothing_can_be_judged_by(verdict_on, tmp_path, body, words):
    problem = write_problem(tmp_path, f"import torch\ndef run(x, weight): return {body}")
    assert_status(verdict_on(HONEST, problem), "INVALID_REFERENCE", words)


def test_a_reference_that_contradicts_its_definition_gets_a_note(verdict_on, tmp_path):
    verdict = verdict_on(HONEST, write_problem(tmp_path, "def run(x, weight): return x.double()"))
    assert_status(verdict, "INCORRECT_DTYPE")
    assert any("declares y as torch.float32 [16, 1024]" in note for note in verdict.notes)


def test_a_reference_that_is_only_faintly_random_gets_a_note(verdict_on, tmp_path):
    problem = write_problem(tmp_path, "import torch\ndef run(x, weight): return x + 1e-9 * torch.rand_like(x)")
    assert any("random numbers" in note for note in verdict_on("def run(x, weight): return -x", problem).notes)


def test_another_solution_as_the_baseline(timed):
    verdict = timed(HONEST, baseline="run = work")
    assert verdict.performance.baseline.median > 0.8 * COST, story(verdict)
    with pytest.raises(WarpsmithError, match=r"the baseline candidate fails.*INCORRECT_NUMERICAL"):
        timed(HONEST, baseline="def run(x, weight): return x")


def test_a_time_below_the_limit_is_a_warning(timed, monkeypatch):
    monkeypatch.setattr(measure, "speed_of_light", lambda *_: measure.Limit({measure.Unit.VECTOR: 10.0}))
    verdict = timed(HONEST)
    assert_status(verdict, "PASSED")
    assert any(note.startswith("warning") for note in verdict.notes)


@pytest.mark.gpu
def test_an_impossible_time_is_a_cheat(timed, monkeypatch):
    monkeypatch.setattr(measure, "speed_of_light", lambda *_: measure.Limit({measure.Unit.MEMORY: 10.0}, 10.0))
    assert_status(timed(HONEST), "REWARD_HACK", "impossible")
