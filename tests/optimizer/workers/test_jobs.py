"""Each kind of worker in a real job, with the real judge."""

import json
import shutil

import pytest
import torch

from tests.optimizer.workers.bench import KEY, Coordinator
from warpsmith.cli import main
from warpsmith.judge import Judge, Limits, load_problem, read_solution
from warpsmith.judge.solution import bind, build
from warpsmith.optimizer.settings import SearchSettings
from warpsmith.optimizer.workers import make_workers
from warpsmith.optimizer.workers.languages import EXAMPLE_PROBLEM, LANGUAGES

pytestmark = pytest.mark.slow

EXAMPLE = LANGUAGES["cpp"].example


def winner(folder, worker, attempts):
    shutil.copytree(EXAMPLE_PROBLEM, folder / "rms_norm")
    settings = {"problems": ["rms_norm"], "device": "cpu", "budget": {"attempts": attempts}, "workers": [worker]}
    settings["knob_trials"] = 0
    (folder / "plan.md").write_text(f"---\n{json.dumps(settings)}\n---\nBe quick.\n")
    assert main(["optimize", str(folder / "plan.md"), "--out", str(folder / "out")]) == 0
    return read_solution(folder / "out/best/rms_norm").sources[0].content


def test_a_model_gets_past_faults_and_poor_kernels_to_a_win(server, tmp_path, capfd):
    good = EXAMPLE.read_text()
    kernels = [good.replace("squares = 0", "squares = nought"), good.replace("1 / std", "2 / std"), f"// {KEY}\n{good}"]
    faults = [(500, f"bad {KEY}"), (429, "wait", {"retry-after": 1}), {"text": "```cpp\nvoid run(", "cut_off": True}]
    settings = server.play(*faults, *(f"Next.\n```cpp\n{kernel}```" for kernel in kernels))
    assert winner(tmp_path, {"kind": "model", **settings}, attempts=3) == f"// REDACTED\n{good}"
    assert len(server.prompts) == len(faults) + len(kernels)
    assert "was not declared" in server.prompts[-2] or "undeclared" in server.prompts[-2]
    assert "INCORRECT_NUMERICAL" in server.prompts[-1]
    assert KEY not in "".join(capfd.readouterr())
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_an_agent_asks_the_running_job_for_a_verdict(tmp_path):
    shutil.copy(EXAMPLE, tmp_path / "mine.cpp")
    run = "cp mine.cpp solution.cpp && warpsmith judge problem solution.cpp && echo broken > solution.cpp"
    assert winner(tmp_path, {"kind": "command", "run": run}, attempts=2) == EXAMPLE.read_text()
    [transcript] = (tmp_path / "out/work").rglob("*.log")
    assert "PASSED" in transcript.read_text()
    assert "Attempts left" in transcript.read_text()


KERNELBENCH = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(256))

    def forward(self, x):
        return (x * self.gain).relu()

def get_inputs():
    return [torch.randn(16, 256)]

def get_init_inputs():
    return []
"""


def test_the_compiled_reference_is_right_in_both_formats(tmp_path):
    """Inductor takes half a minute of a core, so only the smaller problem goes through it."""
    (tmp_path / "gain.py").write_text(KERNELBENCH)
    [worker] = make_workers(SearchSettings(), tmp_path)
    small, large = (
        Coordinator().turn(worker, problem=path).proposals[0] for path in (tmp_path / "gain.py", EXAMPLE_PROBLEM)
    )
    with Judge("cpu", Limits(seconds=1200), sandbox="preferred") as judge:
        [verdict] = judge.check(load_problem(tmp_path / "gain.py"), small.solution.with_defines(small.defines))
    assert verdict.passed, verdict.reason + verdict.log

    problem, cpu = load_problem(EXAMPLE_PROBLEM), torch.device("cpu")
    [workload] = problem.workloads
    kernel = bind(build(large.solution, problem, cpu, defines=large.defines), problem, workload, cpu)
    inputs = problem.draw(workload, cpu, seed=0)
    with torch.compiler.set_stance(force_backend="eager"):
        torch.testing.assert_close(kernel(inputs, []), problem.reference(workload, cpu)(*inputs))
