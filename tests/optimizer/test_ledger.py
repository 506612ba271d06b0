import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.optimizer.rig import KERNEL, passed, proposal, scripted_job, wait_for, write_plan
from warpsmith.errors import FileError
from warpsmith.optimizer.ledger import FILE, Ledger
from warpsmith.optimizer.plan import read_plan

# Says each verdict that it hears, until it is killed.
DOOMED = """
import itertools, pathlib, sys
from tests.optimizer.rig import proposal, scripted_job

claims = itertools.count(1)
scripted_job(pathlib.Path(sys.argv[1]), lambda task, submit: print(submit(proposal(next(claims))).speedup)).run()
"""


def test_an_attempt_comes_back_as_it_went_in(tmp_path):
    sent, outcome = proposal(note="wider loads", tokens=7), replace(passed(2), log="32 registers", notes=("noisy",))
    with Ledger(tmp_path) as ledger:
        ledger.record(ledger.problem("a", "v1"), "search", "tune", sent, outcome)
    with Ledger(tmp_path) as ledger:
        [attempt] = ledger.history(ledger.problem("a", "v1"), 10)
        assert (attempt.worker, attempt.direction, attempt.proposal, attempt.outcome) == (
            "search",
            "tune",
            sent,
            outcome,
        )
        assert ledger.history(ledger.problem("a", "v2"), 10) == []


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("PRAGMA user_version = 2", "version 2"),
        ("PRAGMA application_id = 7", "another program"),
        (None, "cannot be read"),
    ],
)
def test_a_foreign_ledger_is_refused_and_left_alone(tmp_path, damage, complaint):
    with Ledger(tmp_path):
        pass
    if damage:
        with closing(sqlite3.connect(tmp_path / FILE)) as database:
            database.execute(damage)
    else:
        (tmp_path / FILE).write_bytes(b"not a database" * 100)
    before = (tmp_path / FILE).read_bytes()
    with pytest.raises(FileError, match=complaint):
        Ledger(tmp_path)
    assert (tmp_path / FILE).read_bytes() == before


def test_no_verdict_is_lost_to_kill_9(tmp_path):
    write_plan(tmp_path, budget={"minutes": 5})
    said = tmp_path / "said"
    with said.open("w") as output:
        doomed = subprocess.Popen(
            [sys.executable, "-uc", DOOMED, tmp_path], stdout=output, cwd=Path(__file__).parents[2]
        )
    try:
        wait_for(lambda: said.read_text().count("\n") > 20)
    finally:
        doomed.kill()
        doomed.wait()
    heard = [float(line) for line in said.read_text().split("\n")[:-1]]
    write_plan(tmp_path, budget={"attempts": len(heard) + 5})
    summary = scripted_job(tmp_path).run()
    assert summary["attempts"] == len(heard) + 5
    assert [speedup for _, speedup in summary["problems"][0]["progress"]][: len(heard)] == heard


def fill(folder, attempts):
    """Each with a source and a log of its own, of about 2 KB."""
    targets = read_plan(folder / "PLAN.md").targets.values()
    with Ledger(folder / "out") as ledger:
        ledger._database.execute("PRAGMA synchronous = OFF")
        problems = [ledger.problem(target.name, target.identity) for target in targets]
        for number in range(attempts):
            speedup = 1 + (number * 7919 % 1000) / 1000
            sent = proposal(speedup, f"{KERNEL * 10}// {number}")
            outcome = replace(passed(speedup), log="ptxas info\n" * 200)
            ledger.record(problems[number % len(problems)], "search", "tune", sent, outcome)


@pytest.mark.slow
def test_a_hundred_thousand_attempts_resume_in_ten_seconds(tmp_path):
    write_plan(tmp_path, [f"p{index}" for index in range(235)], budget={"attempts": 100_001})
    fill(tmp_path, 100_000)
    waits, start = [], time.thread_time()

    def watch(now):  # processor time, which a busy machine does not stretch
        waits.append(time.thread_time() - start)

    assert scripted_job(tmp_path, watch=watch).run()["attempts"] == 100_001
    assert waits[0] < 10
