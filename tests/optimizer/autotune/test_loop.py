"""From the command to the table, and from the table to what an op launches."""

import copy
import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

import warpsmith as ws
from tests.checkpoints import write_checkpoint
from tests.facts import h100, restart
from tests.optimizer.autotune import sweep
from tests.optimizer.rig import ScriptedPool, ScriptedWorker
from warpsmith import jit
from warpsmith.cli import main
from warpsmith.jit import cache, tables, tuning
from warpsmith.jit.devices import standing_in
from warpsmith.judge import Ratio, Status, Verdict
from warpsmith.judge.verdict import Performance
from warpsmith.measure import Timing
from warpsmith.optimizer.autotune import problem as problems
from warpsmith.optimizer.autotune.cases import Model
from warpsmith.optimizer.evaluator import outcome_of
from warpsmith.optimizer.job import Job
from warpsmith.optimizer.plan import read_plan
from warpsmith.optimizer.workers import make_workers

KEY = "gemv_linear", "Dense<bf16> 24x256 plain"
ONE, TWO = (f"{{kind: linear, rows: 24, width: 256, tokens: {tokens}}}" for tokens in (1, [2, 8]))


def write_plan(folder, entry=ONE, attempts=12, workers="[{kind: search}]"):
    (folder / "PLAN.md").write_text(
        f"---\ntune: [{entry}]\nbudget: {{attempts: {attempts}}}\nworkers: {workers}\n---\n"
    )
    return folder / "PLAN.md"


def run_job(plan, seconds, out="out", spread=0.0, wrong=lambda order: False, **options):
    """Its judge runs nothing. `seconds(tiles, order, workload)` is the time of the tiles that a solution has."""

    def timing(solution, order, workload, spread):
        scope = {}
        exec(solution.files[solution.entry_file].replace("run = with_config(", "_, _, entry, others = ("), scope)
        tiles = scope["entry"] or scope["others"].get((order.problem.kernel, order.problem.key), {})
        median = seconds(tiles, order, workload)
        return Timing(tuple(median * (1 + side * spread) for side in (0, 0, 2)))  # noise only ever slows a round

    def judge(order):
        solution, verdicts = order.proposal.solution.with_defines(order.proposal.defines), []
        for load in order.problem.workloads:
            times = timing(solution, order, load, 0), timing(order.baseline, order, load, spread)
            ratio = Ratio.of(times[0].samples, times[1].samples, overhead=0, bias=0)
            status = Status.INCORRECT_NUMERICAL if wrong(order) else Status.PASSED
            fields = {"problem": "", "solution": "", "workload": load.record, "hardware": "", "libraries": {}}
            verdicts.append(Verdict(**fields, status=status, performance=Performance(*times, ratio, 0, False)))
        return outcome_of(verdicts)

    return Job(plan, plan.parent / out, make_pool=lambda plan, report: ScriptedPool(judge), **options).run()


def fewer_warps(gain):
    return lambda tiles, order, workload: 1 / gain if tiles.get("warps") == 4 else 1


def is_last_word(order):
    return order.proposal.solution.name == "winner"


def entries(table, place):
    return tables.read(table).get(tuning.chip(jit.gpu_for(place)), {})


def launched_by_a_new_process(place):
    restart()
    gpu = copy.copy(jit.gpu_for(place))
    gpu._kernels = {}
    x, weight = (torch.randn(rows, 256, device=place).bfloat16() for rows in (1, 24))
    with standing_in(gpu, place):
        torch.testing.assert_close(ws.linear(x, weight).float(), x.float() @ weight.float().T, atol=0.01, rtol=0.01)
    [variant] = gpu._kernels
    return {name.lower(): int(value) for name, value in variant.macros if value.isdigit()}


def test_a_winner_enters_the_table_and_changes_what_the_op_launches(tmp_path, place, table):
    assert launched_by_a_new_process(place)["warps"] == 8
    summary = run_job(write_plan(tmp_path), fewer_warps(1.2))
    assert summary["statuses"] == {"PASSED": 12}
    assert entries(table, place) == {KEY: summary["problems"][0]["best"]["defines"]}
    assert summary["tuning"]["entries"][0]["tiles"]["warps"] == launched_by_a_new_process(place)["warps"] == 4
    assert "has new tiles, 1.200× as fast" in (tmp_path / "out/report.html").read_text()

    written = table.stat().st_mtime_ns
    again = run_job(tmp_path / "PLAN.md", fewer_warps(1.2))
    assert (again["attempts"], again["tuning"], table.stat().st_mtime_ns) == (12, summary["tuning"], written)


def lucky_once():
    seen = Counter()

    def seconds(tiles, order, workload):
        seen[str(tiles)] += 1
        return 0.5 if tiles.get("warps") == 4 and seen[str(tiles)] == 1 else 1

    return seconds


@pytest.mark.parametrize(
    ("entry", "seconds", "options"),
    [
        (ONE, fewer_warps(1.005), {}),
        (ONE, fewer_warps(1.05), {"spread": 0.1}),
        (ONE, lucky_once(), {}),
        (ONE, lambda tiles, order, load: 1 if is_last_word(order) else fewer_warps(2)(tiles, order, load), {}),
        (ONE, fewer_warps(2), {"wrong": is_last_word}),
        (TWO, lambda tiles, order, load: fewer_warps(2 if load.axes["tokens"] == 2 else 0.9)(tiles, order, load), {}),
    ],
    ids=["tiny", "noisy", "lucky", "lucky twice", "wrong at last", "slower at one batch"],
)
def test_anything_less_than_a_sure_gain_stays_out(tmp_path, place, table, entry, seconds, options):
    times = []
    run_job(write_plan(tmp_path, entry), lambda *timed: times.append(seconds(*timed)) or times[-1], **options)
    assert min(times) < 1, "the search should have met the gain"
    assert not table.exists()


@pytest.mark.parametrize(("earlier", "kept"), [(0.5, True), (0.9, False), (2.0, False)])
def test_an_earlier_result_stays_unless_it_is_beaten(tmp_path, place, table, earlier, kept):
    own = {KEY: {"rows": 20, "loads_in_flight": 1, "warps": 12}, ("other", "case"): {"rows": 1}}
    tables.add(table, tuning.chip(jit.gpu_for(place)), own)
    run_job(
        write_plan(tmp_path), lambda tiles, *rest: earlier if tiles == own[KEY] else fewer_warps(1.25)(tiles, *rest)
    )
    assert entries(table, place)["other", "case"] == {"rows": 1}
    assert entries(table, place)[KEY]["warps"] == (12 if kept else 4)


def test_the_search_alone_works_on_tiles_and_tries_only_those_that_fit(tmp_path, place):
    tried, asked = [], []
    plan = write_plan(tmp_path, attempts=30, workers="[{kind: search}, {kind: command, run: agent}]")

    def worker_factory(settings, *folders):
        return make_workers(settings, *folders) if settings.kind == "search" else [ScriptedWorker(asked.append)]

    summary = run_job(plan, lambda tiles, *rest: tried.append(tiles) or 1, worker_factory=worker_factory)
    [target] = read_plan(plan).targets.values()
    assert (list(summary["workers"]), asked) == (["search"], [])
    assert len({str(tiles) for tiles in tried if tiles}) == 30
    assert all(map(target.admits, tried))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--tune", "--out", "out"], "tuning times Warpsmith's kernels on a GPU, and there is none here"),
        (["--tune"], "on a GPU"),
        (["--tune", "--device", "cpu", "--out", "out"], "only a GPU has tiles"),
        (["--tune", "--init", "--quantize", "FP8"], "--quantize needs --model"),
        (["--tune", "--init", "--model", "m", "--quantize", "Q9"], "'Q9'"),
        (["--model", "m", "--out", "out"], "go with --tune"),
        (["mine.md", "--tune", "--out", "out"], "brings its own plan"),
    ],
)
def test_with_no_gpu_or_bad_arguments_nothing_is_written(tmp_path, monkeypatch, capsys, arguments, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["optimize", *arguments]) == 2
    assert complaint in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_the_command_keeps_its_plan_with_the_job(tmp_path, monkeypatch, capsys, table):
    def tune(*arguments):
        return main(["optimize", "--tune", "--out", "out", *arguments])

    plans = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("warpsmith.cli.optimize._run", lambda plan, out: plans.append(read_plan(plan)))
    model = write_checkpoint(tmp_path / 'my "model": 1', tokenizer=False)
    with standing_in(h100(), torch.device("cpu")):
        assert tune("--model", "./gone.gguf") == 2
        assert tune("--model", model.name, "--quantize", "fp8") == tune() == 0
        assert plans[0].settings.tune == plans[1].settings.tune == (Model(model=str(model), quantize="FP8"),)
        assert tune("--model", model.name) == 2
        assert "is the plan of another job" in capsys.readouterr().err
        table.write_text("{")
        assert tune() == 2
        assert "is damaged" in capsys.readouterr().err


EMULATING = """import os, torch, tests.emulator, warpsmith.jit.devices
os.environ["WARPSMITH_CACHE"] = {cache!r}
warpsmith.jit.devices._gpus[torch.device("cpu")] = tests.emulator.EMULATOR
"""


@pytest.mark.slow
def test_the_real_judge_runs_the_kernels_in_each_candidates_tiles(tmp_path, place, table, monkeypatch, capsys):
    """Where there is no GPU, the solutions' processes emulate one, and the emulator's speed decides."""
    if place.type == "cpu":
        launched_by_a_new_process(place)  # builds the runtime where the sandbox can read it
        folders = Path(sweep.__file__).parents[3], cache.folder()
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([*map(str, folders), os.environ.get("PYTHONPATH", "")]))
        monkeypatch.setattr(problems, "_SOLUTION", EMULATING.format(cache=str(cache.folder())) + problems._SOLUTION)
    assert main(["optimize", str(write_plan(tmp_path, attempts=2)), "--out", str(tmp_path / "out")]) == 0
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["statuses"] == {"PASSED": 2}
    assert f"{table} has tiles for {len(entries(table, place))} of them" in capsys.readouterr().out
    tiles = entries(table, place).get(KEY, {"warps": 8})
    assert launched_by_a_new_process(place)["warps"] == tiles["warps"]
