"""A job with scripted workers and scripted judges, so that its own logic is tested in milliseconds."""

import json
import time

from warpsmith.judge import Ratio, Status
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer.evaluator import EvalRequest, EvaluatorPool
from warpsmith.optimizer.job import Job
from warpsmith.optimizer.task import Outcome, Proposal, WorkloadResult

PROBLEM = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return x * 3


def get_inputs():
    return [torch.randn(64)]


def get_init_inputs():
    return []
"""
KERNEL = """#include "warpsmith.h"
#ifndef FACTOR
#define FACTOR 3
#endif
void run(ws::Tensor x, ws::Tensor y) {
  for (int64_t i = 0; i < x.numel(); ++i) y.data<float>()[i] = x.data<float>()[i] * FACTOR;
}
"""


def write_plan(folder, problems=("a",), body="Be quick.\n", **settings):
    (folder / "problems").mkdir(exist_ok=True)
    for name in problems:
        (folder / f"problems/{name}.py").write_text(PROBLEM)
    settings = {"problems": ["problems/*"], "device": "cpu", "budget": {"attempts": 4}} | settings
    lines = "".join(f"{name}: {json.dumps(value)}\n" for name, value in settings.items())
    (folder / "PLAN.md").write_text(f"---\n{lines}---\n{body}")
    return folder / "PLAN.md"


def proposal(speedup=2.0, source=KERNEL, note="", tokens=0):
    """`as_claimed` judges it to have this speed-up."""
    return Proposal(solution_from_source("kernel.cpp", source), {"CLAIM": speedup}, note, tokens)


def passed(speedup, fraction=0.1, workloads=None, **fields):
    """`workloads` has the speed-up on each."""
    finding = Ratio(speedup, *(interval := (speedup / 1.01, speedup * 1.01))).finding
    results = tuple(
        WorkloadResult(f"size={place}", "PASSED", 1e-3 / one, 1e-3, one, one / 1.01, one * 1.01, fraction, "memory")
        for place, one in enumerate(workloads or [speedup])
    )
    figures = {"seconds": 1e-3 / speedup, "speedup": speedup, "low": interval[0], "high": interval[1]}
    said = {"finding": finding, "fraction": fraction, "binding_unit": "memory", "spread": 0.01, "hardware": "a script"}
    return Outcome(status=Status.PASSED, workloads=results, **figures | said | fields)


def claims_in(request):
    """The claim of the proposal, and in a duel that of the leader."""
    leaders = [flag for flag in (request.baseline.options.cflags if request.baseline else ()) if "CLAIM" in flag]
    return request.proposal.defines["CLAIM"], float(leaders[0].partition("=")[2]) if leaders else None


def as_claimed(request):
    ours, leaders = claims_in(request)
    return passed(ours / (leaders or 1))


class ScriptedPool(EvaluatorPool):
    def __init__(self, evaluate, devices=1, report=lambda source, message: None):
        super().__init__(report)
        self.script, self.places, self.started = evaluate, list(range(devices)), []

    def devices(self):
        return list(self.places)

    def start(self, device_id):
        self.started.append(ScriptedHandle(self.script))
        return self.started[-1]


class ScriptedHandle:
    def __init__(self, evaluate):
        self._script, self.closed = evaluate, False

    def evaluate(self, request):
        """The script judges what workers propose. What a task says of the device and the baseline comes from here."""
        if isinstance(request, EvalRequest) and request.mode == "sheet":
            return Outcome(status=Status.PASSED, log="The sheet.")
        if isinstance(request, EvalRequest) and request.proposal.solution.name == "reference":
            return passed(1)
        return self._script(request)

    def ready(self):
        return True

    def close(self):
        self.closed = True


class ScriptedWorker:
    def __init__(self, work):
        self._work = work

    def accepts(self, task):
        return True

    def work(self, task, submit, stop):
        self._work(task, submit)


def scripted_job(folder, work=lambda task, submit: submit(proposal()), judge=as_claimed, **options):
    def worker_factory(settings, *folders):
        return [ScriptedWorker(work) for _ in range(settings.count)]

    options = {"worker_factory": worker_factory, "make_pool": lambda plan, report: ScriptedPool(judge)} | options
    return Job(folder / "PLAN.md", folder / "out", **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
