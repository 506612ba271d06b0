"""A job that commit 1b7e7c7 ran still opens: version 1 of the plan, the ledger, summary.json and best/.

version_1/ is what `warpsmith optimize PLAN.md --out results` left there, less the report. Never write it again.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from tests.optimizer.rig import ScriptedPool, passed
from warpsmith.errors import FileError
from warpsmith.optimizer.job import Job
from warpsmith.optimizer.ledger import Ledger


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "job")


def resume(folder, evaluate):
    return Job(folder / "PLAN.md", folder / "results", make_pool=lambda plan, report: ScriptedPool(evaluate)).run()


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def only_like(new, old):
    """`new` without the fields that `old` lacks."""
    if isinstance(old, dict):
        return {key: only_like(new[key], old[key]) for key in old}
    return [only_like(*pair) for pair in zip(new, old, strict=True)] if isinstance(old, list) else new


def test_the_ledger_alone_gives_the_same_results_again(folder):
    results, requests = folder / "results", []
    summary, best = json.loads((results / "summary.json").read_text()), files_in(results / "best")
    (results / "summary.json").unlink()
    shutil.rmtree(results / "best")
    resume(folder, requests.append)
    again = json.loads((results / "summary.json").read_text())
    assert again.pop("seconds") >= summary.pop("seconds")
    assert (only_like(again, summary), files_in(results / "best"), requests) == (summary, best, [])


def rows_of(ledger):
    """Each table's and view's columns and rows."""
    with closing(sqlite3.connect(ledger)) as database:
        database.row_factory = sqlite3.Row
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master WHERE type != 'index'")]
        cursors = {name: database.execute(f"SELECT * FROM {name}") for name in names}
        return {
            name: ([column for column, *_ in rows.description], list(map(dict, rows))) for name, rows in cursors.items()
        }


def test_the_migration_keeps_every_value_and_gives_a_new_ledgers_tables(folder, tmp_path):
    old = {name: rows for name, (_, rows) in rows_of(folder / "results/ledger.sqlite").items()}
    with Ledger(folder / "results"), Ledger(tmp_path / "new"):
        pass
    migrated, new = rows_of(folder / "results/ledger.sqlite"), rows_of(tmp_path / "new/ledger.sqlite")
    assert only_like({name: rows for name, (_, rows) in migrated.items()}, old) == old
    assert {name: table[0] for name, table in migrated.items()} == {name: table[0] for name, table in new.items()}


def test_a_migration_that_fails_leaves_version_1(folder):
    ledger = folder / "results/ledger.sqlite"
    with closing(sqlite3.connect(ledger)) as database, database:
        database.execute("UPDATE solutions SET json = '{'")
    before = rows_of(ledger)
    with pytest.raises(FileError, match="left as it was"):
        Ledger(folder / "results")
    assert rows_of(ledger) == before


def test_an_old_attempt_that_was_timed_only_once_has_to_win_a_duel(folder):
    with closing(sqlite3.connect(folder / "results/ledger.sqlite")) as database, database:
        database.execute("UPDATE verdicts SET speedup = 50 WHERE attempt = 1")
    requests = []
    summary = resume(folder, lambda request: requests.append(request) or passed(1))
    assert [problem["best"]["attempt"] for problem in summary["problems"]] == [3, 4]
    assert [request.proposal.defines for request in requests if request.baseline] == [{"SWAP": 0}]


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
