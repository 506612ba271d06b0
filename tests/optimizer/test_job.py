"""The job's own logic, with scripted workers and judges."""

import json
import threading
from html.parser import HTMLParser

import pytest

from tests.optimizer.rig import (
    KERNEL,
    PROBLEM,
    ScriptedPool,
    as_claimed,
    passed,
    proposal,
    scripted_job,
    wait_for,
    write_plan,
)
from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge import Status
from warpsmith.optimizer import job, workers
from warpsmith.optimizer.evaluator import EvaluatorLost
from warpsmith.optimizer.ledger import Ledger, LedgerError
from warpsmith.optimizer.task import BackOff, Exhausted, Outcome

AGENT = {"kind": "command", "run": "agent {task}"}


def events(folder):
    with Ledger(folder / "out") as ledger:
        return [message for _, _, message in ledger.events(100)]


def test_many_workers_spend_exactly_the_budget_and_a_larger_one_resumes(tmp_path):
    write_plan(tmp_path, "abc", budget={"attempts": 20}, workers=[{"kind": "search", "count": 7}])
    summary = scripted_job(tmp_path).run()
    assert (summary["attempts"], summary["solved"], summary["geometric_mean"]) == (20, 3, pytest.approx(2))
    assert json.loads((tmp_path / "out/summary.json").read_text())["attempts"] == 20
    assert scripted_job(tmp_path).run()["attempts"] == 20

    tasks = []
    write_plan(tmp_path, budget={"attempts": 21})
    scripted_job(tmp_path, lambda task, submit: (tasks.append(task), submit(proposal()))).run()
    [task] = tasks
    assert (task.best.outcome.speedup, task.history[0].proposal, task.body) == (2, proposal(), "Be quick.\n")


def test_minutes_count_over_all_runs(tmp_path):
    write_plan(tmp_path, budget={"minutes": 0.003})
    first = scripted_job(tmp_path).run()
    assert first["seconds"] >= 0.18
    assert scripted_job(tmp_path).run()["attempts"] == first["attempts"]


def test_edits_take_effect_and_a_broken_one_is_ignored(tmp_path):
    tasks, news = [], set()

    def work(task, submit):
        tasks.append(task)
        submit(proposal())

    def edit():
        try:
            wait_for(lambda: tasks)
            (tmp_path / "PLAN.md").write_text("---\nproblems: [")
            wait_for(lambda: any("the edit is ignored" in message for message in list(news)))
            write_plan(tmp_path, "b", body="New rules.", budget={"minutes": 5}, workers=[AGENT])
            wait_for(lambda: any(task.name == "b" and task.attempts > 1 and task.history for task in tasks))
        finally:
            write_plan(tmp_path, body="New rules.", budget={"attempts": 1}, workers=[AGENT])

    write_plan(tmp_path, budget={"minutes": 5})
    editor = threading.Thread(target=edit)
    editor.start()
    summary = scripted_job(tmp_path, work, watch=lambda now: news.update(event[2] for event in now.events)).run()
    editor.join()
    assert (summary["solved"], set(summary["workers"])) == (2, {"search", "command"})
    assert (tasks[0].body, tasks[-1].body) == ("Be quick.\n", "New rules.")


def test_an_edited_problem_starts_afresh_and_nothing_is_lost(tmp_path):
    write_plan(tmp_path)
    scripted_job(tmp_path).run()
    (tmp_path / "problems/a.py").write_text(PROBLEM.replace("3", "4"))
    assert scripted_job(tmp_path).run()["solved"] == 0
    assert not (tmp_path / "out/best/a/solution.json").exists()
    (tmp_path / "problems/a.py").write_text(PROBLEM)
    assert scripted_job(tmp_path).run()["solved"] == 1


def test_faults_and_rests_of_a_worker_spend_no_attempt(tmp_path):
    faults = [BackOff(0.01, "usage limit"), RuntimeError("it broke"), None]

    def work(task, submit):
        if not faults:
            submit(proposal(tokens=10))
        elif fault := faults.pop():
            raise fault

    write_plan(tmp_path)
    summary = scripted_job(tmp_path, work).run()
    assert summary["workers"] == {"search": {"attempts": 4, "passed": 4, "records": 1, "tokens": 40}}
    assert events(tmp_path)[:3] == [
        "on a, it proposed nothing",
        "on a, RuntimeError: it broke",
        "rests for 0 s: usage limit",
    ]


@pytest.mark.parametrize(("fault", "news"), [(Exhausted, "no worker has more"), (OSError, "dismissed after 5")])
def test_a_job_with_nothing_to_do_ends(tmp_path, fault, news):
    def work(task, submit):
        raise fault

    write_plan(tmp_path)
    assert scripted_job(tmp_path, work).run()["attempts"] == 0
    assert news in " ".join(events(tmp_path))


def test_a_broken_problem_is_set_aside_and_the_rest_go_on(tmp_path):
    def judge(request):
        if request.problem.name == "a":
            raise WarpsmithError("the baseline fails")
        return as_claimed(request)

    write_plan(tmp_path, "ab")
    a, b = scripted_job(tmp_path, judge=judge).run()["problems"]
    assert (a["state"], a["attempts"], b["attempts"]) == ("set aside", 0, 4)


def test_a_job_that_cannot_record_stops(tmp_path, monkeypatch):
    def record(*arguments, **origin):
        raise LedgerError("the disk is full")

    monkeypatch.setattr(Ledger, "record", record)
    write_plan(tmp_path)
    with pytest.raises(LedgerError, match="disk is full"):
        scripted_job(tmp_path).run()


def test_a_job_that_has_lost_every_judge_stops(tmp_path, monkeypatch):
    def judge(request):
        pool.places = []
        raise EvaluatorLost

    monkeypatch.setattr(job, "_OUTAGE_SECONDS", 0.01)
    pool = ScriptedPool(judge)
    write_plan(tmp_path)
    with pytest.raises(WarpsmithError, match="no judge has been alive"):
        scripted_job(tmp_path, make_pool=lambda plan, report: pool).run()


def test_an_edit_can_move_the_job_to_other_judges(tmp_path):
    places = []

    def make_pool(plan, report):
        places.append(plan.settings.cluster)
        return ScriptedPool(as_claimed)

    def watch(now):
        if now.attempts and now.budget.minutes and not edited:
            edited.append(write_plan(tmp_path, cluster="head:6379", budget={"attempts": 1}))

    edited = []
    write_plan(tmp_path, budget={"minutes": 5})
    assert scripted_job(tmp_path, make_pool=make_pool, watch=watch).run()["solved"] == 1
    assert places == [None, "head:6379"]


def test_ctrl_c_still_confirms_and_publishes(tmp_path):
    def watch(now):
        if now.attempts and now.phase == "working":
            raise KeyboardInterrupt

    write_plan(tmp_path, budget={"minutes": 5})
    with pytest.raises(KeyboardInterrupt):
        scripted_job(tmp_path, watch=watch).run()
    assert (tmp_path / "out/best/a/solution.json").exists()


def test_a_second_job_in_the_folder_is_refused(tmp_path):
    write_plan(tmp_path)
    with Ledger(tmp_path / "out"), pytest.raises(FileError, match=r"another job \(process \d+\) is running"):
        scripted_job(tmp_path).run()


def test_a_model_writes_the_directions_and_the_rule_stands_in_for_it(tmp_path, monkeypatch):
    prompts, directions = [], []

    def ask(endpoint, prompt):
        prompts.append(prompt)
        if len(prompts) > 2:
            raise WarpsmithError("no answer")
        return "Unroll it."

    monkeypatch.setattr(workers, "ask", ask)
    write_plan(tmp_path, workers=[AGENT], planner={"model": "m", "url": "http://127.0.0.1:1"})
    scripted_job(tmp_path, lambda task, submit: (directions.append(task.direction), submit(proposal()))).run()
    assert [direction == "Unroll it." for direction in directions] == [True, True, False, False]
    assert all(text in prompts[1] for text in (PROBLEM, KERNEL, "Be quick."))


def test_combining_brings_a_second_kernel(tmp_path):
    tasks = []

    def work(task, submit):
        tasks.append(task)
        submit(proposal(source=f"{KERNEL}int version = {len(tasks)};"))

    write_plan(tmp_path, workers=[AGENT], budget={"attempts": 12})
    scripted_job(tmp_path, work).run()
    task = next(task for task in tasks if task.partner)
    assert "Two good attempts" in task.direction
    assert task.partner.proposal.solution != (task.parent or task.best).proposal.solution


def test_worker_text_stays_text_in_the_report(tmp_path):
    attack = '</pre></summary><script>alert(1)</script><img src=x onerror="alert(2)">{{ 6 * 7 }}'
    claims = iter([2.0, 0.0, 0.5, 3.0])

    def judge(request):
        return (
            as_claimed(request)
            if request.proposal.defines["CLAIM"]
            else Outcome(status=Status.REWARD_HACK, reason=attack)
        )

    def work(task, submit):
        submit(
            proposal(
                next(claims), source=f"// {attack}\nint version = {task.seed}; // {attack}", note=attack + "\ud800"
            )
        )
        raise WarpsmithError(attack)

    write_plan(tmp_path)
    summary = scripted_job(tmp_path, work, judge).run()
    assert summary["cheats"] == [{"problem": "a", "attempt": 2, "worker": "search", "reason": attack}]

    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append((tag, attributes)), texts.append
    parser.feed((tmp_path / "out/report.html").read_text())
    assert not {tag for tag, _ in tags} & {"script", "img", "link", "iframe"}
    assert all(value.startswith("#") for _, pairs in tags for name, value in pairs if name in ("href", "src"))
    assert sum(attack in text for text in texts) >= 6  # a note and a source twice, the reason, and an event


def test_the_results_say_why_nothing_passed(tmp_path):
    failed = Outcome(status=Status.COMPILE_ERROR, reason="it does not build", log="kernel.cpp:3: no <vector>")
    write_plan(tmp_path, "ab")
    summary = scripted_job(tmp_path, judge=lambda request: failed if request.problem.name == "a" else passed(2)).run()
    assert [problem["failure"] for problem in summary["problems"]] == ["COMPILE_ERROR: it does not build", None]
    assert "kernel.cpp:3: no &lt;vector&gt;" in (tmp_path / "out/report.html").read_text()
