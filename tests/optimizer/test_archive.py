"""Workers build on each other: lessons, notes, free searches of knobs, and tasks that leave the job and return."""

import json
import shutil
import threading
import time
from pathlib import Path

import pytest

from tests.optimizer.rig import (
    KERNEL,
    PROBLEM,
    ScriptedPool,
    ScriptedWorker,
    as_claimed,
    passed,
    proposal,
    scripted_job,
    write_plan,
)
from tests.optimizer.workers.bench import lesson
from warpsmith.cli import main
from warpsmith.errors import FileError
from warpsmith.judge.solution import solution_from_source
from warpsmith.optimizer import job
from warpsmith.optimizer.archive import most_similar
from warpsmith.optimizer.plan import read_plan
from warpsmith.optimizer.task import Proposal

AGENT = {"kind": "command", "run": "agent {task}"}
TILED = "// Tiled.\n#define TILE 1  // knob: 1, 2, 3\n"


def by_tile(request):
    """A kernel is as many times as fast as its tile is large."""
    flags = request.baseline.options.cflags if request.baseline else ()
    return passed(request.proposal.defines.get("TILE", 1) / (int(flags[0][-1]) if flags else 1))


def test_a_first_good_kernel_and_a_confirmed_gain_reach_other_problems_and_the_next_job(tmp_path):
    tasks = []

    def work(task, submit):
        tasks.append(task)
        submit(proposal(2, f"{KERNEL}int first;", "Plain loops."))
        if task.name == "b":
            submit(proposal(3, f"{KERNEL}int second;", "Wider loads."))

    write_plan(tmp_path, "abc", workers=[AGENT])
    scripted_job(tmp_path, work).run()
    assert [[one.problem for one in task.lessons] for task in tasks] == [[], ["a"], ["b", "a"]]
    gained, first = tasks[2].lessons
    assert (str(first), first.source) == (
        "a (bound by memory) is 2.00× its baseline: Plain loops",
        f"{KERNEL}int first;",
    )
    assert "Its largest gain, 1.50× (1.49 to 1.52), came from 'first kernel': Wider loads." in str(gained)
    assert gained.diff.endswith("-int first;\n+int second;")

    (later := tmp_path / "later").mkdir()
    write_plan(later, "d", workers=[AGENT], budget={"attempts": 1}, lessons="../out")
    scripted_job(later, work).run()
    assert tasks[3].lessons[0] == gained
    write_plan(later, lessons="../problems")
    with pytest.raises(FileError, match=r"PLAN\.md, line 5: lessons\S* cannot be used: .*lessons\.json"):
        read_plan(later / "PLAN.md")


def test_the_most_similar_problems_share_rare_operators():
    bodies = {"sum": "x.float().sum()", "norm": "x.float() * x.square().mean().rsqrt()", "gemm": "x.float() @ x"}
    lessons = [lesson(problem=name, reference=f"def run(x):\n    return {body}") for name, body in bodies.items()]
    for body, nearest in (("aten.rsqrt(aten.mean.dim(x)).float()", "norm"), ("aten.matmul(x, x).float()", "gemm")):
        assert most_similar(lessons, f"def run(x):\n    return {body}", None)[0].problem == nearest


@pytest.mark.parametrize(("trials", "free", "speedups"), [(6, 2, {3}), (1, 1, {2, 3}), (0, 0, {1})])
def test_an_agents_knobs_are_searched_outside_its_budget(tmp_path, trials, free, speedups):
    write_plan(tmp_path, workers=[AGENT], budget={"attempts": 1}, knob_trials=trials)
    kernel = Proposal(solution_from_source("kernel.cpp", TILED))
    for _ in range(2):  # resuming adds nothing
        summary = scripted_job(tmp_path, lambda task, submit: submit(kernel), by_tile).run()
        assert (summary["attempts"], summary["free_attempts"]) == (1 + free, free)
    best = summary["problems"][0]["best"]
    assert (best["speedup"] in speedups, best["lineage"][0]) == (True, 1)


def test_a_search_leaves_the_attempts_to_an_agent_that_promises_more(tmp_path):
    started, searched, while_thinking = threading.Event(), [], []

    def search(task, submit):
        started.wait()
        searched.append(submit(proposal(1, f"int version = {len(searched)};")))

    def agent(task, submit):
        started.set()
        time.sleep(0 if while_thinking else 0.5)  # in which a search could spend the whole budget
        while_thinking.append(len(searched))
        submit(proposal(2))

    def factory(settings, *folders):
        return [ScriptedWorker(search if settings.kind == "search" else agent)]

    write_plan(tmp_path, workers=[{"kind": "search"}, AGENT], budget={"attempts": 8})
    assert scripted_job(tmp_path, worker_factory=factory).run()["attempts"] == 8
    assert while_thinking[0] <= 2


def test_a_task_has_the_sheet_the_baseline_the_attempts_and_the_notes(tmp_path):
    script = f"echo 'Tiles of 3 spill.' > NOTES.md; printf '{TILED}int version = %s;' $$ > solution.cpp"
    write_plan(tmp_path, workers=[{"kind": "command", "run": script}], budget={"attempts": 3}, knob_trials=0)
    pool = ScriptedPool(lambda request: passed(2, workloads=[1, 4]))
    job.Job(tmp_path / "PLAN.md", tmp_path / "out", make_pool=lambda plan, report: pool).run()
    first, _, third = (path.read_text() for path in sorted(tmp_path.glob("out/work/command/*/TASK.md")))
    assert all(text in first for text in ("The sheet.", "size=0: 1000.00 µs; the limit set by memory is 100.00 µs"))
    for text in ("Tiles of 3 spill.", "Attempt 2, from 1. Tiled.", "size=1: 250.00 µs against 1000.00 µs, 4.00×"):
        assert text in third
    assert len({path.read_text() for path in tmp_path.glob("out/work/command/a-3/**/*.cpp")}) == 3


@pytest.fixture
def optimize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_plan(tmp_path, "abc", budget={"attempts": 1})

    def optimize(*arguments, judge=by_tile):
        monkeypatch.setattr(job, "LocalPool", lambda *settings: policies.append(settings[-1]) or ScriptedPool(judge))
        return main(["optimize", "--out", "out", *arguments])

    optimize.policies = policies = []
    return optimize


def test_exported_tasks_are_solved_elsewhere_and_handed_in(optimize, capsys):
    assert optimize("--export", "tasks") == 0
    assert "--hand-in tasks" in capsys.readouterr().out
    shutil.move("tasks", "back")
    assert "The sheet." in Path("back/a-1/TASK.md").read_text()
    Path("back/a-1/solution.cpp").write_bytes(b"\xef\xbb\xbf" + TILED.replace("\n", "\r\n").encode())
    Path("back/b-1/NOTES.md").write_text("I found no way.")
    Path("back/c-1/solution.json").write_text("{")

    assert optimize("--hand-in", "back") == optimize("--hand-in", "back/a-1") == 0
    news = capsys.readouterr().err
    assert all(text in news for text in ("b-1: has no solution file", "c-1: is not handed in", "is attempt 1 again"))
    summary = json.loads(Path("out/summary.json").read_text())
    assert {name: effort["attempts"] for name, effort in summary["workers"].items()} == {"hand-in": 1, "knobs": 2}
    assert (summary["problems"][0]["best"]["speedup"], optimize.policies[:2]) == (3, ["preferred", "required"])

    assert optimize("--export", "again") == 0
    assert "I found no way." in Path("again/b-1/TASK.md").read_text()
    assert "#define TILE 3" in Path("again/a-1/best.cpp").read_text()


def test_a_task_of_another_problem_or_no_task_is_not_judged(optimize, capsys):
    optimize("--export", "tasks")
    Path("tasks/a-1/solution.cpp").write_text(KERNEL)
    Path("problems/a.py").write_text(PROBLEM.replace("3", "4"))
    assert optimize("--hand-in", "tasks", judge=as_claimed) == 1
    assert "has no problem a as it was when the task was exported" in capsys.readouterr().err
    assert optimize("--hand-in", "problems") == optimize("--hand-in", "tasks", "--export", "tasks") == 2
    assert "problems has no exported task" in capsys.readouterr().err
