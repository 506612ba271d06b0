"""A kernel that a model or an agent wrote is judged in a sandbox, or not at all."""

import subprocess
import sys

import pytest

from tests.optimizer.rig import KERNEL, ScriptedPool, as_claimed, proposal, scripted_job, write_plan
from warpsmith.optimizer.plan import read_plan

SEARCH, AGENT = {"kind": "search"}, {"kind": "command", "run": "touch ../../../../started"}
MODEL = {"kind": "model", "model": "m", "url": "http://127.0.0.1:1/v1"}

# `warpsmith` on a kernel that has neither Landlock nor namespaces.
BARE_KERNEL = """
import errno, runpy
from warpsmith.judge.isolation import linux, seccomp
linux.drop_privileges(keep_file_access=True)
landlock_create_ruleset, setns = (444, 444), (308, 268)
seccomp.install(dict.fromkeys([landlock_create_ruleset, setns], seccomp.fail(errno.ENOSYS)))
runpy.run_module("warpsmith", run_name="__main__")
"""


def policies_of_a_run(folder, **options):
    policies = []

    def make_pool(plan, report):
        policies.append(plan.sandbox)
        return ScriptedPool(as_claimed)

    scripted_job(folder, make_pool=make_pool, **options).run()
    return policies


@pytest.mark.parametrize(
    ("settings", "policy"),
    [
        ({}, "preferred"),
        ({"workers": [SEARCH, MODEL]}, "required"),
        ({"workers": [AGENT]}, "required"),
        ({"workers": [AGENT], "sandbox": "none"}, "none"),
    ],
)
def test_the_workers_decide_whether_a_sandbox_is_required(tmp_path, settings, policy):
    assert read_plan(write_plan(tmp_path, **settings)).sandbox == policy


def test_a_search_that_resumes_an_agents_job_requires_one(tmp_path):
    write_plan(tmp_path, workers=[AGENT], sandbox="none", budget={"attempts": 1})
    assert policies_of_a_run(tmp_path) == ["none"]
    write_plan(tmp_path, workers=[SEARCH], budget={"attempts": 2})
    assert policies_of_a_run(tmp_path) == ["required"]


def test_an_agent_that_joins_a_running_search_gets_new_judges(tmp_path):
    def work(task, submit):
        if read_plan(tmp_path / "PLAN.md").sandbox == "preferred":
            write_plan(tmp_path, workers=[AGENT], budget={"attempts": 1})
        submit(proposal())

    write_plan(tmp_path, budget={"minutes": 1})
    assert policies_of_a_run(tmp_path, work=work) == ["preferred", "required"]


@pytest.mark.slow
def test_on_a_kernel_with_no_sandbox(tmp_path):
    def warpsmith(*arguments):
        command = [sys.executable, "-c", BARE_KERNEL, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)

    write_plan(tmp_path, workers=[AGENT])
    refused = warpsmith("optimize", "PLAN.md", "--out", "out")
    assert refused.returncode == 1
    assert "`sandbox: none`" in refused.stderr
    assert not (tmp_path / "started").exists()

    write_plan(tmp_path, budget={"attempts": 1})
    (tmp_path / "problems/a.start.cpp").write_text(KERNEL)
    assert warpsmith("optimize", "PLAN.md", "--out", "out").returncode == 0

    judge = ("judge", "problems/a.py", "problems/a.start.cpp", "--device", "cpu")
    assert "--sandbox none" in warpsmith(*judge).stderr
    assert "PASSED" in warpsmith(*judge, "--sandbox", "none").stdout
