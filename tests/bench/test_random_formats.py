"""Random weights that come packed, as `bench decode --format` draws them."""

import json

import pytest
import torch

import warpsmith as ws
from tests.loading import load_in, planned
from warpsmith.bench import decode
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import WeightName
from warpsmith.cli import main
from warpsmith.formats import QUANT_FORMATS, plain

TINY = MODELS["small"] | {"num_hidden_layers": 1, "hidden_size": 256, "vocab_size": 256, "num_experts": 4}


def formats_of(folder, config, mix):
    (folder / "config.json").write_text(json.dumps(config))
    plan = planned(folder, random_weights=mix)
    return plan, lambda role, layer=0: plan.quant.formats.get(WeightName(role, layer))


@pytest.mark.parametrize("format", sorted(QUANT_FORMATS.keys() - {"BF16", "F16", "F32"}))
def test_every_type_has_the_deviations_that_spread_the_routing(tmp_path, format):
    plan, _ = formats_of(tmp_path, TINY, format)
    decoder = load_in(torch.float32, plan, context=8)
    gate, _, down = decoder.layers[0].ffn.body.routed.experts[:3]
    assert {gate.format, down.format, decoder.head.format, decoder.embedding.format} == {format}
    deviations = [plain(weight, torch.float32).std().item() for weight in (decoder.embedding, gate[0], down[0])]
    assert deviations == pytest.approx([1, 0.02, 0.004], rel=0.1)


def test_the_popular_mixes(tmp_path):
    roles = "moe.gate", "moe.down", "shared.up", "delta.value", "delta.beta", "moe.router"
    _, of = formats_of(tmp_path, MODELS["qwen3.5-35b"], "q4_k/q5_k/q8_0")
    assert [*map(of, roles), of("head", None)] == ["Q4_K", "Q5_K", "Q8_0", "Q8_0", None, "F32", "Q8_0"]
    _, of = formats_of(tmp_path, MODELS["qwen3.5-35b"], "NVFP4+FP8")
    assert [*map(of, roles)] == ["NVFP4", "NVFP4", "NVFP4", "FP8_BLOCK", None, None]
    assert [of("head", None), of("embedding", None), of("attention.query", 3)] == ["NVFP4", None, "FP8_BLOCK"]


def test_a_width_that_a_type_cannot_divide_falls_back_as_in_llama_cpp(tmp_path):
    _, of = formats_of(tmp_path, MODELS["gemma4-26b"], "Q4_K/Q5_K/IQ2_S")
    assert [of("moe.up"), of("moe.down"), of("shared.down")] == ["Q4_K", "Q5_1", "IQ4_NL"]


def test_the_command_times_a_config_with_no_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(decode, "LONG", 18)
    monkeypatch.setattr(decode, "SHORT", 2)
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    assert main(["bench", "decode", str(tmp_path), "--format", "nvfp4+fp8", "--context", "4", "--json"]) == 0
    assert "with random NVFP4+FP8 weights" in capsys.readouterr().out


@pytest.mark.parametrize("mix", ["Q9", "Q4_K/Q8_0", "Q4_K+FP8"])
def test_an_unknown_mix_is_named_before_the_model_is_looked_for(mix):
    with pytest.raises(ws.WarpsmithError, match=r"the format is 'Q.*should be one"):
        ws.load("./absent", random_weights=mix)
