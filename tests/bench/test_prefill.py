import json

import pytest
import torch

import warpsmith as ws
from tests.checkpoints import write_checkpoint
from warpsmith import measure
from warpsmith.bench import linear, moe_peers, report, training
from warpsmith.bench.shapes import LayerShape
from warpsmith.cli import main

CPU = torch.device("cpu")
TINY = LayerShape("tiny", 4, 2, 64, 32)
RATE = 1e6


@pytest.fixture(autouse=True)
def slow_products(monkeypatch):
    for module in measure, report:
        monkeypatch.setattr(module, "ceiling", lambda unit, device: RATE)


def reports(capsys, *arguments):
    assert main(["bench", *arguments, "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_products_are_grouped_by_their_weights(capsys):
    first, second = reports(capsys, "linear", "256x256x256", "3x40x64", "1X256×256")
    assert [(row["size"], *row["scores"]) for row in first["rows"]] == [(n, "warpsmith", "PyTorch") for n in (1, 256)]
    assert first["rows"][0]["limit"] == pytest.approx(2e6 * 256 * 258 / first["machine"]["bytes_a_second"])
    assert first["rows"][1]["limit"] == pytest.approx(2e6 * 256**3 / RATE)
    assert 0.001 < second["rows"][0]["scores"]["warpsmith"]["error"] < 0.003


def test_a_wrong_product_gets_no_time(monkeypatch):
    monkeypatch.setattr(linear, "linear", lambda x, weight: x @ weight)
    with pytest.raises(ws.WarpsmithError, match="at 2 tokens is wrong"):
        linear.run(64, 64, [2], CPU, "BF16", peers=False)


def test_training_beside_transformers():
    pytest.importorskip("transformers")
    [row] = training.run(TINY, [24], moe_peers.gather([], CPU, installed=True), CPU).rows
    assert 0 < row.scores["warpsmith"].error <= row.scores["transformers"].error < 0.01


def test_a_model_has_no_layer_to_time_and_its_limit_counts_routed_weights(tmp_path, capsys):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    [found] = reports(capsys, "prefill", str(folder), "--tokens", "8,24", "--no-peers")
    config = json.loads((folder / "config.json").read_text())
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    routed = 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"]
    weights = config["hidden_size"] * (2 * heads * config["head_dim"] + routed)
    assert [row["size"] for row in found["rows"]] == [8, 24]
    assert found["rows"][1]["limit"] == pytest.approx(RATE / 2 / weights, rel=0.05)  # less the router and norms


@pytest.mark.slow
def test_a_named_model_has_all_three_parts(capsys):
    subjects = [found["subject"] for found in reports(capsys, "prefill", "--tokens", "4", "--no-peers")]
    assert [subject.split()[-1] for subject in subjects] == ["BF16", "backward", "weights"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["linear", "16x0x8"], "three sizes"),
        (["linear", "1x8x12"], "multiple of 8"),
        (["linear", "1x8x64", "--format", "Q4_K"], "multiple of 256"),
        (["prefill", "--only", "everything"], "layer or training or model"),
        (["prefill", "--only", "training", "--quantize", "Q8_0"], "layer or model"),
        (["prefill", "--only", "model", "--tokens", "999999"], "should have fewer"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err
