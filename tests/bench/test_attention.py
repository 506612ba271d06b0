import json

import pytest
import torch

from warpsmith import WarpsmithError, measure
from warpsmith.bench import attention, table
from warpsmith.bench.attention_shapes import CASES, Shape, chosen
from warpsmith.cli import main
from warpsmith.measure import Unit
from warpsmith.ops.attention.select import PrefillConfig

CPU = torch.device("cpu")
RATES = {Unit.MATRIX_BF16: 1e9, Unit.MATRIX_FP8: 2e9, Unit.SPECIAL: 1e6}


@pytest.fixture(autouse=True)
def known_ceilings(monkeypatch):
    monkeypatch.setattr(measure, "ceiling", lambda unit, _: RATES[unit])
    monkeypatch.setattr(measure, "sets_to_stay_cold", lambda *_: 1)
    monkeypatch.setitem(attention._ROUNDS, "cpu", 2)


def test_a_users_shape(tmp_path, capsys):
    shape = "--batch 2 --context 48 --queries 40 --heads 4 --kv-heads 2 --width 32 --causal --device cpu"
    assert main(["bench", "attention", *shape.split(), "--json", "--plot", str(tmp_path / "attention.svg")]) == 0
    report = json.loads(capsys.readouterr().out)
    pairs = 2 * 4 * int(torch.ones(40, 48).tril(8).sum())
    assert (report["operations"], report["moved"]) == (pairs * 4 * 32, 2 * 2 * 32 * 2 * (4 * 40 + 2 * 48))
    assert report["needs"]["exponentials"] == report["rows"][0]["limit"] == pairs
    assert "bound by the exponentials" in report["notes"][0]
    assert "give 2.00× where exponentials overlap the products, and 1.80× where" in report["notes"][1]
    assert all(score["error"] < 0.004 for score in report["rows"][0]["scores"].values())
    assert "products alone" in (tmp_path / "attention.svg").read_text()


def test_fp8_races_bf16_on_the_same_values():
    race = attention.run(Shape(1, 40, 2, 32, dtype="FP8"), CPU)
    assert race.contenders == ["warpsmith", "warpsmith, BF16", "flash, BF16"]
    assert race.needs["products"] == 1e6 * race.operations / RATES[Unit.MATRIX_FP8]
    assert "microseconds speed TFLOP/s GB/s spread error" in " ".join(table.render(race).split())


def test_a_latent_cache_counts_once():
    [shape] = chosen(["mla"], on_gpu=False, batch=2, context=70, heads=3)
    assert attention.run(shape, CPU).moved == 2 * 2 * (70 * 576 + 3 * (576 + 512))


def test_a_peer_that_fails_is_left_out_and_a_wrong_result_gets_no_time(monkeypatch):
    monkeypatch.setattr(attention, "_pytorch", lambda _, call: call.q)
    race = attention.run(Shape(1, 40, 2, 32), CPU)
    assert race.contenders == ["warpsmith"]
    assert race.notes[-1].startswith("flash is left out")
    monkeypatch.setattr(attention, "attention", lambda q, *_, **__: q)
    with pytest.raises(WarpsmithError, match="warpsmith is wrong"):
        attention.run(Shape(1, 40, 2, 32), CPU)


def test_each_technique_is_turned_the_other_way():
    assert list(attention.techniques(PrefillConfig(4, 1, 64))) == [
        "2/16 polynomial",
        "4/16 polynomial",
        "rescales skipped",
    ]
    tuned = PrefillConfig(8, 1, 128, hopper=True, overlap=True, polynomial=2, rescale_threshold=8)
    assert list(attention.techniques(tuned)) == ["no overlap", "no polynomial", "4/16 polynomial", "every rescale"]


@pytest.mark.slow
def test_it_times_the_kernels_where_there_are_any(device, launches):
    assert "warpsmith, rescales skipped" in attention.run(Shape(1, 20, 1, 64, causal=True), device).contenders
    attention.run(Shape(1, 20, 2, 64, 1, queries=1), device)
    assert {"prefill_attention", "decode_attention"} <= set(launches)


def test_heads_too_wide_for_the_kernels_are_named(device):
    attention.run(Shape(1, 20, 2, 64, 1, queries=1), device)
    with pytest.raises(WarpsmithError, match="heads of 520"):
        attention.run(Shape(1, 20, 1, 520), device)


def test_a_gpu_gets_every_case_but_the_small_one():
    assert chosen([], on_gpu=True) == [shape for name in CASES if name != "small" for shape in CASES[name]]
    assert len(chosen(["prefill"], on_gpu=True, causal=True)) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("large", "the case is 'large'"),
        ("--context 0", "--context is 0"),
        ("--heads 6 --kv-heads 4", "multiple of --kv-heads"),
        ("--dtype int4", "--dtype is 'int4'"),
        ("--queries 9 --context 8 --causal", "--queries is 9"),
        ("mla --width 64", "--width is given"),
        ("--context 1000000000 --batch 1000", "GB is free"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["bench", "attention", *arguments.split()])
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
