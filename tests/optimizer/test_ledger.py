import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from tests.optimizer.rig import KERNEL, ScriptedPool, as_claimed, passed, proposal, scripted_job, wait_for, write_plan
from warpsmith.errors import FileError
from warpsmith.optimizer.coordinator import Coordinator
from warpsmith.optimizer.ledger import FILE, Ledger
from warpsmith.optimizer.plan import read_plan
from warpsmith.optimizer.planner import Planner

# Says each verdict that it hears, until it is killed.
DOOMED = """
import itertools, pathlib, sys
from tests.optimizer.rig import proposal, scripted_job

claims = itertools.count(1)
scripted_job(pathlib.Path(sys.argv[1]), lambda task, submit: print(submit(proposal(1.1 ** next(claims))).speedup)).run()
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
        ("PRAGMA user_version = 3", "version 3"),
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


def fill(folder, problems, attempts):
    """Each has a source and a log of its own, of about 2 KB. They are copies of the first, made in SQL for speed."""
    targets = read_plan(folder / "PLAN.md").targets.values()
    with Ledger(folder / "out") as ledger:
        first, *_ = [ledger.problem(target.name, target.identity) for target in targets]
        outcome = replace(passed(1), log="ptxas info\n" * 200)
        ledger.record(first, "search", "tune", proposal(1, KERNEL * 10), outcome)
    with closing(sqlite3.connect(folder / "out" / FILE)) as database:
        database.executescript(f"""
            PRAGMA synchronous = OFF;
            CREATE TEMP TABLE copies AS
              WITH RECURSIVE up(n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM up WHERE n < {attempts}) SELECT n FROM up;
            INSERT INTO solutions SELECT n, json FROM (SELECT json FROM solutions LIMIT 1), copies;
            INSERT INTO attempts (problem, worker, direction, note, solution, defines, tokens, kernel, code)
              SELECT 1 + n % {problems}, 'search', 'tune', '', n, '{{"CLAIM": 1}}', 0, n, n FROM copies;
            INSERT INTO verdicts (attempt, again, status, seconds, speedup) SELECT n, 0, 'PASSED', 1, 1 FROM copies;
            INSERT INTO remarks SELECT n, 0, '', '[]', '', log FROM (SELECT log FROM remarks LIMIT 1), copies;
        """)


@pytest.mark.slow
def test_a_hundred_thousand_attempts_resume_in_ten_seconds(tmp_path):
    write_plan(tmp_path, [f"p{index}" for index in range(235)])
    fill(tmp_path, 235, 100_000)
    start = time.thread_time()  # processor time, which a busy machine does not stretch
    with Ledger(tmp_path / "out") as ledger:
        coordinator = Coordinator(read_plan(tmp_path / "PLAN.md"), ledger, ScriptedPool(as_claimed), Planner())
    assert time.thread_time() - start < 10
    assert coordinator.spent == 100_000
