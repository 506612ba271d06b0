"""A job that commit 1b7e7c7 ran still opens: version 1 of the plan, the ledger, summary.json and best/.

version_1/ is what `warpsmith optimize PLAN.md --out results` left there, less the report. Never write it again.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from tests.optimizer.rig import ScriptedPool, passed
from warpsmith.optimizer.job import Job


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")


def resume(folder, evaluate):
    return Job(folder / "PLAN.md", folder / "results", make_pool=lambda plan, report: ScriptedPool(evaluate)).run()


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_ledger_alone_gives_the_same_results_again(folder):
    results, requests = folder / "results", []
    summary, best = json.loads((results / "summary.json").read_text()), files_in(results / "best")
    (results / "summary.json").unlink()
    shutil.rmtree(results / "best")
    resume(folder, requests.append)
    again = json.loads((results / "summary.json").read_text())
    assert again.pop("seconds") >= summary.pop("seconds")
    assert (again, files_in(results / "best"), requests) == (summary, best, [])


def test_a_larger_budget_carries_on_from_the_old_attempts(folder):
    plan, kernel = folder / "PLAN.md", folder / "problems/scale/start.py"
    plan.write_text(plan.read_text().replace("attempts: 4", "attempts: 5"))
    kernel.with_name("start2.py").write_text("def run(x, scale):\n    return x.mul(scale)\n")
    summary = resume(folder, lambda request: passed(9))
    assert [(problem["attempts"], problem["best"]["attempt"]) for problem in summary["problems"]] == [(3, 5), (2, 4)]


def test_the_winners_load(folder):
    x = torch.randn(64)
    assert torch.equal(ws.load_solution(folder / "results/best/scale")(x, 0.5), x / 2)
    assert torch.equal(ws.load_solution(folder / "results/best/triple/solution.json")(x), x * 3)
