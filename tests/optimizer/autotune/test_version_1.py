"""The files in `version_1/`, which Warpsmith wrote when the tuning table had version 1. Never edit them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.facts import h100
from tests.optimizer.autotune.test_loop import fewer_warps, launched_by_a_new_process, run_job, write_plan
from warpsmith.jit import tables, tuning
from warpsmith.jit.devices import standing_in
from warpsmith.optimizer.autotune.cases import Attention, DecodeAttention, LatentAttention, Linear, Moe
from warpsmith.optimizer.autotune.cases.base import META, RandomInputs
from warpsmith.optimizer.autotune.discover import DryRunGpu

OLD = Path(__file__).with_name("version_1")
OLD_CHIP = "sm_90a, 132 multiprocessors"

# The old table has an entry for each kernel and key of these.
CASES = [
    Linear(rows=64, width=256, norm=True, tokens=(1, 8, 32, 64)),
    Linear(rows=64, width=256, format="IQ3_S", tokens=(1, 64)),
    Moe(experts=16, top_k=2, hidden=256, inner=256, format="IQ3_S", norm=True, tokens=(1, 2, 16, 64, 512)),
    DecodeAttention(heads=4, kv_heads=2, width=64),
    LatentAttention(heads=16),
    Attention(heads=4, kv_heads=2, width=64, tokens=256),
    Attention(heads=4, kv_heads=2, width=64, tokens=256, paged=True, keys=64),
]


@pytest.fixture
def old_table(table):
    table.parent.mkdir()
    return Path(shutil.copy(OLD / "tuning.json", table))


def test_every_entry_reaches_its_kernel(old_table, caplog, monkeypatch):
    """Other kernels have taken over a few of these cases. They are turned off here, so that every entry is checked."""
    for limit in "linear.select.MAX_IMMA_BITS", "linear.select.MAX_SKINNY_TOKENS", "moe.select.MAX_IMMA_REPEATS":
        monkeypatch.setattr(f"warpsmith.ops.{limit}", 0)
    entries, gpu = tables.read(old_table)[tuning.chip(h100())], DryRunGpu.like(h100())
    choices = tuning.on_trial(gpu, entries)
    with standing_in(gpu, META):
        for case in CASES:
            for tokens in case.tokens:
                case.run(*case.draw(RandomInputs(META), tokens))
    configs = {(choice.kernel, choice.key): choice.config for choice in choices}

    written = [
        entry for keys in json.loads(old_table.read_text())["chips"][OLD_CHIP].values() for entry in keys.values()
    ]
    taken = [[getattr(configs[index], field) for field in entry] for index, entry in entries.items()]
    assert taken == [list(entry.values()) for entry in written]
    assert max(len(key) for _, key in configs) < 100, "a key should not hold a code book"
    assert not caplog.records


def test_reading_leaves_the_file_and_adding_migrates_it(old_table, place):
    before = tables.read(old_table)
    assert launched_by_a_new_process(place)["warps"] == (4 if place.type == "cpu" else 8)
    assert old_table.read_bytes() == (OLD / "tuning.json").read_bytes()
    tables.add(old_table, "chip", {("kernel", "key"): {"warps": 4}})
    assert json.loads(old_table.read_text())["version"] == 2
    assert tables.read(old_table) == {**before, "chip": {("kernel", "key"): {"warps": 4}}}


def test_a_job_resumes_in_its_old_ledger(tmp_path, place):
    (tmp_path / "out").mkdir()
    with closing(sqlite3.connect(tmp_path / "out/ledger.sqlite")) as database:
        database.executescript((OLD / "ledger.sql").read_text())
    summary = run_job(write_plan(tmp_path, attempts=24), fewer_warps(1.2))
    assert summary["statuses"] == {"PASSED": 24}
    assert [(problem["attempts"], problem["best"]["defines"]["warps"]) for problem in summary["problems"]] == [(12, 4)]
