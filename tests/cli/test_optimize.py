import json
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

import warpsmith as ws
from tests.optimizer.rig import KERNEL, ScriptedPool, passed, proposal, scripted_job, write_plan
from warpsmith.cli import live, main
from warpsmith.optimizer import check, job
from warpsmith.optimizer.job import pool_for
from warpsmith.optimizer.plan import read_plan

REFERENCE = "import torch\n\ndef run(x):\n    return x * 3\n\ndef get_inputs():\n    return [torch.randn(64)]\n"
OWN_KERNEL = ["optimize", "--init", "--reference", "ref.py", "--kernel", "mine.cpp"]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ref.py").write_text(REFERENCE)
    Path("mine.cpp").write_text(KERNEL.replace("FACTOR 3", "FACTOR 3  // knob: 3, 4"))


def test_init_writes_a_plan_with_an_example_and_replaces_nothing(capsys):
    assert main(["optimize", "--init"]) == 0
    plan = read_plan(Path("PLAN.md"))
    assert len(plan.targets["example"].starts) == 1
    assert all(heading in plan.body for heading in ("# Rules", "# Tests", "# Protocol"))
    assert main(OWN_KERNEL) == 2
    assert "PLAN.md exists" in capsys.readouterr().err
    assert not Path("problems/mine.py").exists()


def test_init_uses_the_problems_that_are_there(tmp_path):
    write_plan(tmp_path)
    assert main(["optimize", "other.md", "--init"]) == 0
    assert list(read_plan(Path("other.md")).targets) == ["a"]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--init", "--kernel", "mine.cpp"], "--kernel needs --reference"),
        (["--init", "--reference", "mine.cpp"], "mine.cpp, line 5: not valid Python"),
        (["--init", "--reference", "ref.py", "--kernel", "gone.cu"], "gone.cu cannot be read"),
        (["--reference", "ref.py"], "go with --init"),
        (["PLAN.md"], "--out is missing"),
        (["PLAN.md", "--out", "out"], "PLAN.md cannot be read"),
    ],
)
def test_bad_arguments_write_nothing(capsys, arguments, complaint):
    assert main(["optimize", *arguments]) == 2
    assert complaint in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["mine.cpp", "ref.py"]


def test_a_users_kernel_is_the_baseline_and_the_winner_can_be_called(capsys):
    assert main(OWN_KERNEL) == 0
    assert main(["optimize", "PLAN.md", "--out", "out"]) == 0
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["statuses"] == {"PASSED": 1, "INCORRECT_NUMERICAL": 1}
    assert summary["problems"][0]["baseline"] == "mine.baseline"
    assert "1 of 1 problem solved in 2 attempts" in capsys.readouterr().out
    x = torch.randn(64)
    assert torch.equal(ws.load_solution("out/best/mine/solution.json")(x), x * 3)


def test_a_terminal_gets_a_table_and_no_control_characters(tmp_path, monkeypatch, capsys):
    def work(task, submit):
        submit(proposal(2.5))
        raise ws.WarpsmithError("\x1b]0;title\x07[red]")

    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    write_plan(tmp_path, budget={"attempts": 2})
    with live.watching() as watch:
        scripted_job(tmp_path, work, watch=watch).run()
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("speed-up", "2.50×", "]0;title [red]"))
    assert "\x07" not in shown


@pytest.mark.parametrize(
    ("knob", "code", "finding"),
    [("", 0, "It will only time mine: no kernel declares a knob"), ("// knob: 3 4", 1, "FAILED search: mine: mine_")],
)
def test_check_reads_the_knobs(monkeypatch, capsys, knob, code, finding):
    monkeypatch.setattr(check, "pool_for", lambda plan, report: ScriptedPool(lambda request: passed(1)))
    Path("mine.cpp").write_text(KERNEL.replace("FACTOR 3", f"FACTOR 3 {knob}"))
    main(OWN_KERNEL)
    assert main(["optimize", "--check"]) == code
    assert finding in capsys.readouterr().out


def test_a_job_says_why_its_workers_idle_and_what_the_judge_noted(monkeypatch, capsys):
    outcome = replace(passed(0.2), notes=("the machine is busy",))
    monkeypatch.setattr(job, "LocalPool", lambda *settings: ScriptedPool(lambda request: outcome))
    Path("mine.cpp").write_text(KERNEL)
    main(OWN_KERNEL)
    plan, agent = Path("PLAN.md"), '  - {kind: command, run: "agent {task}", language: cute}\n'
    plan.write_text(plan.read_text().replace("workers:\n", f"workers:\n{agent}"))
    assert main(["optimize", "--out", "out"]) == 0
    shown = capsys.readouterr()
    assert "command-cute: can work on none of the problems on cpu in cute" in shown.err
    assert shown.err.count("search: on mine, no kernel declares a knob") == 1
    assert "The judge, of 1 winner: the machine is busy" in shown.out


@pytest.mark.slow
def test_check_names_the_worker_and_the_kernel_that_would_waste_the_night(capsys):
    Path("mine.cpp").write_text(KERNEL.replace("FACTOR 3", "FACTOR 4"))
    main(OWN_KERNEL)
    plan = Path("PLAN.md")
    plan.write_text(
        plan.read_text().replace("workers:\n", 'workers:\n  - {kind: command, run: "no-such-agent {task}"}\n')
    )
    assert main(["optimize", "PLAN.md", "--check"]) == 1
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("ok     search", "FAILED command", "FAILED judge", "INCORRECT_NUMERICAL"))


@pytest.mark.slow
def test_a_real_judge_enforces_the_ban_on_libraries_and_is_replaced_when_killed(tmp_path):
    sources = [KERNEL, 'extern "C" void sscal_();\n' + KERNEL.replace("{\n", "{\n  sscal_();\n")]

    def work(task, submit):
        if task.history:
            [judge] = [child for child in psutil.Process().children() if "optimizer.local" in str(child.cmdline())]
            judge.kill()
        submit(proposal(source=sources[len(task.history)]))

    write_plan(tmp_path, libraries="forbidden", budget={"attempts": 2})
    summary = scripted_job(tmp_path, work, make_pool=pool_for).run()
    assert summary["solved"] == 1
    assert summary["cheats"][0]["reason"] == "library calls are forbidden, and it calls sscal_"
