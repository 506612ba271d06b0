import json
import math
from dataclasses import replace

import pytest
import torch
import transformers

import warpsmith as ws
from tests.checkpoints import reference_model, write_checkpoint
from tests.loading import load_in, planned
from warpsmith import jit
from warpsmith.bench import decode, decode_limit, decode_peers, decoder_weights, table
from warpsmith.bench.shapes import MODELS
from warpsmith.chat import Engine
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine import memory_plan
from warpsmith.errors import ArgumentError
from warpsmith.model import plan_load, weight_defs
from warpsmith.model.quant_plan import weight_bytes

CPU = torch.device("cpu")
TINY = MODELS["small"] | {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "vocab_size": 512,
}


@pytest.fixture(autouse=True)
def short_generations(monkeypatch):
    monkeypatch.setattr(decode, "LONG", 18)
    monkeypatch.setattr(decode, "SHORT", 2)
    monkeypatch.setitem(MODELS, "tiny", TINY)


def decoder_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return load_in(torch.bfloat16, planned(folder, random_weights=True), context=8)


def test_a_named_shape_beside_transformers():
    device = jit.resolve_device()
    report = decode.run("tiny", [1, 3], 5, {"transformers": decode_peers.installed(device)["transformers"]}, device)
    assert (report.contenders, report.notes) == (["warpsmith", "transformers"], [])
    one, three = report.rows
    assert one.distinct_experts == 4 < three.distinct_experts <= 12
    assert one.limit < three.limit < 3 * one.limit
    assert (report.memory is None) == (one.step_over_graph is None) == (device.type == "cpu")


def test_a_dense_checkpoint_with_its_own_weights(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    report = decode.run(str(folder), [2], 5, decode_peers.installed(CPU), CPU)
    assert report.contenders == ["warpsmith", "transformers"]
    assert report.rows[0].distinct_experts is None
    assert "random" not in report.subject


def test_the_rate_leaves_out_the_prompts_and_a_failing_peer_is_noted(monkeypatch):
    elapsed = []

    def steady(work):
        monkeypatch.setattr("warpsmith.measure.timer._now", lambda: sum(elapsed))
        return lambda prompts, count: elapsed.append(7 + count / 50)

    def too_large(work):
        raise torch.OutOfMemoryError("no room")

    report = decode.run("tiny", [2], 5, {"large": too_large, "steady": steady}, CPU)
    assert report.rows[0].scores["steady"].value == pytest.approx(2 * 50)
    assert report.notes == ["large is left out where it failed with OutOfMemoryError: no room"]


@pytest.mark.parametrize(
    "family", ["qwen3_moe", "qwen2_moe", "granitemoe", "gpt_oss", "deepseek_v3", "qwen3_next", "gemma4_text"]
)
def test_the_counted_experts_are_those_that_transformers_routes_to(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    sequences = torch.randint(256, (3, 20), generator=torch.Generator().manual_seed(0))
    model, theirs = reference_model(folder), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: theirs.append(inputs[1].view(3, 20, -1)))
    model(sequences)

    checkpoint = open_checkpoint(folder)
    decoder = load_in(torch.float32, plan_load(checkpoint, CPU), context=20)
    chosen = decode_limit.choices(decoder, sequences.tolist(), [4, 19])
    counts = [(len(ids[:2, 4].unique()) + len(ids[:2, 19].unique())) / 2 for ids in theirs]
    assert decode_limit.distinct_experts(checkpoint.spec, chosen, 2) == {
        2 - len(counts) + index: count for index, count in enumerate(counts)
    }


def test_the_bytes_of_a_step_follow_each_weights_format(tmp_path):
    decoder = decoder_of(tmp_path, TINY)
    norms, cache = 4 * 5 * 64, 2 * 201 * 2 * 2 * 64
    plain = 2 * 64 * (768 + 512 + 16 + 4 * 3 * 32 + 512 + 1) + norms + cache
    assert decode_limit.step_bytes(decoder, 1, [100, 300], {0: 4}) == plain
    assert decoder_weights.resident_bytes(decoder) == 2 * 64 * (768 + 512 + 16 + 16 * 3 * 32 + 2 * 512) + norms

    [layer] = decoder.layers
    attention, moe = layer.mixer.body, layer.ffn.body
    experts = moe.routed.experts._replace(down=ws.quantize(moe.routed.experts.down, "MXFP4"))
    qkv = ws.quantize(attention.qkv[:512], "Q8_0"), attention.qkv[512:]
    mixer = replace(layer.mixer, body=replace(attention, qkv=qkv))
    ffn = replace(layer.ffn, body=replace(moe, routed=replace(moe.routed, experts=experts)))
    packed = replace(decoder, layers=(replace(layer, mixer=mixer, ffn=ffn),))
    saved = 512 * 64 * (2 - 34 / 32) + 4 * 64 * 32 * (2 - 17 / 32)
    assert decode_limit.step_bytes(packed, 1, [100, 300], {0: 4}) == plain - saved


@pytest.mark.parametrize(
    ("family", "cache_dtype", "expected"),
    [
        ("gpt_oss", torch.float8_e4m3fn, (5 + 100) * 2 * 2 * 64),
        ("deepseek_v2", None, 2 * 100 * (64 + 16) * 2),
        ("gemma4_text", None, (5 * 2 * 16 + 100 * 32) * 2 * 2),
        ("qwen3_next", None, 100 * 2 * 2 * 64 * 2 + 2 * (4 * 32 * 32 * 4 + 4 * 256 * 2)),
        # 15 tokens that are chosen, and the indexer's key for each group of 4
        ("qwen4_text", None, 15 * 2 * 2 * 64 * 2 + 25 * 32 * 2 + 2 * (4 * 32 * 32 * 4 + 4 * 256 * 2)),
    ],
    ids=str,
)
def test_each_sequence_adds_the_bytes_of_its_own_kind_of_cache(family, cache_dtype, expected, tmp_path):
    plan = planned(write_checkpoint(tmp_path, family, tie_word_embeddings=True))
    decoder = load_in(torch.bfloat16, plan, cache_dtype=cache_dtype)
    none, one = (decode_limit.step_bytes(decoder, batch, [99], {}) for batch in (0, 1))
    scalars = {"gemma4_text": -2, "gpt_oss": 8}.get(family, 0)  # that stay on the host; the scales of an FP8 cache
    assert none == weight_bytes(plan.spec, torch.bfloat16) + 4 * scalars
    assert one - none == expected


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("qwen3-30b", 30.5),
        ("qwen3.5-35b", 34.7),
        ("gpt-oss-20b", 20.9),
        ("deepseek-v2-lite", 15.7),
        ("gemma4-26b", 25.2),
        ("gemma4-12b", 11.9),
        ("gemma4-31b", 30.7),
        ("qwen3.8-27b", 26.9),
        ("glm4.7-flash", 29.9),
        ("qwen3.8-flash-next", 176.9),
        ("qwen4-35b", 55.6),
    ],
)
def test_a_named_model_has_its_published_size_here_and_in_transformers(name, billions, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[name]))
    weights = weight_defs(open_checkpoint(tmp_path, random_weights=True).spec)
    buffers = "ffn.stream_scale", "moe.selection_bias"  # to transformers these are no parameters
    ours = sum(math.prod(weight.shape) for name, weight in weights.items() if name.role not in buffers)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    assert (ours, round(ours / 1e9, 1)) == (theirs.num_parameters(), billions)


def test_an_fp8_cache_is_named_and_runs_without_peers():
    report = decode.run("tiny", [1], 5, {"peer": None}, CPU, kv_cache="fp8")
    assert ("FP8 cache" in report.subject, report.contenders) == (True, ["warpsmith"])


def test_a_quantised_model_runs_without_peers():
    report = decode.run("tiny", [1], 5, {"peer": None}, CPU, "q8_0")
    assert report.contenders == ["warpsmith"]
    assert report.notes[0].startswith("Left out: peer.")


def test_the_bare_steps_are_amid_the_positions_that_generate_was_timed_at(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    engine = ws.load(tmp_path, device=CPU, context=5 + decode.LONG, cache_tokens=192, random_weights=True)
    runner, positions = engine.core.runner, []
    run = runner.decode
    monkeypatch.setattr(
        runner, "decode", lambda *a, **k: positions.append(int(runner.table.rows.positions[0])) or run(*a, **k)
    )
    assert decode._graph_seconds(engine, [list(range(5 + decode.LONG))]) > 0
    assert set(positions) == {5 + (decode.SHORT + decode.LONG) // 2}
    assert engine.core.stats().running == 0


def test_no_timed_prompt_comes_from_the_cache(monkeypatch):
    generate, reused = Engine.generate, []

    def noting(engine, prompts, **options):
        completions = generate(engine, prompts, **options)
        reused.extend(done.sequence.reused for done in completions)
        return completions

    monkeypatch.setattr(Engine, "generate", noting)
    monkeypatch.setattr(decode, "_ROUNDS", 2)
    decode.run("tiny", [1], 40, {}, CPU)
    assert len(reused) > 2
    assert not any(reused)


def test_a_window_bounds_the_cache_that_is_read(tmp_path):
    decoder = decoder_of(tmp_path, TINY | {"use_sliding_window": True, "sliding_window": 32})
    early, full, late = (decode_limit.step_bytes(decoder, 2, [at], {}) for at in (30, 31, 500))
    assert early + 2 * (2 * 2 * 64 * 2) == full == late


@pytest.mark.parametrize(("batch", "context", "name"), [(1, 0, "context"), (1, 10**9, "context"), (999, 8, "batch")])
def test_sizes_out_of_range(batch, context, name):
    with pytest.raises(ArgumentError, match=f"the {name} is"):
        decode.run("tiny", [batch], context, {}, CPU)


@pytest.mark.slow
def test_a_model_that_does_not_fit_reports_its_misses(device, monkeypatch):
    monkeypatch.setitem(MODELS, "tiny", TINY | {"num_hidden_layers": 6})
    for name, value in {"LONG": 4, "SHORT": 1, "_SAMPLED_STEPS": 1, "_ROUNDS": 2}.items():
        monkeypatch.setattr(decode, name, value)
    cap = (
        memory_plan.DRIVER_BYTES[device.type] + memory_plan.WORKING_BYTES[device.type] + 2_200_000
    )  # two fifths of the experts
    made = decode.run("tiny", [1], 1, {}, device, gpu_memory=cap)
    [cost] = (row.offloading for row in made.rows)
    assert 0.2 < cost.miss_rate < 0.9
    assert cost.missed_bytes == pytest.approx(cost.miss_rate * 6 * 4 * (3 * 64 * 32 * 2))
    seconds = 1 / cost.resident + cost.missed_bytes / cost.link_bytes_a_second
    assert cost.step_over_sum == pytest.approx(1 / made.rows[0].scores["warpsmith"].value / seconds)
    assert f"{cost.miss_rate:.1%}" in table.render(made)
    print(table.render(made))
