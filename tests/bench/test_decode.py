import json
import time

import pytest
import torch

from tests.checkpoints import reference_model, write_checkpoint
from warpsmith import jit
from warpsmith.bench import decode, decode_limit, decode_peers
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import open_checkpoint
from warpsmith.errors import ArgumentError
from warpsmith.model import load_decoder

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


def spec_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return open_checkpoint(folder, random_weights=True).spec


def test_a_named_shape_beside_transformers():
    device = jit.resolve_device()
    report = decode.run("tiny", [1, 3], 5, {"transformers": decode_peers.installed(device)["transformers"]}, device)
    assert (report.contenders, report.notes) == (["warpsmith", "transformers"], [])
    one, three = report.rows
    assert one.distinct_experts == 4 < three.distinct_experts <= 12
    assert one.limit < three.limit < 3 * one.limit
    assert (report.memory is None) == (device.type == "cpu")


def test_a_dense_checkpoint_with_its_own_weights(tmp_path):
    folder = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    report = decode.run(str(folder), [2], 5, decode_peers.installed(CPU), CPU)
    assert report.contenders == ["warpsmith", "transformers"]
    assert report.rows[0].distinct_experts is None
    assert "random" not in report.subject


def test_the_rate_leaves_out_the_prompts_and_a_failing_peer_is_noted(monkeypatch):
    elapsed = []

    def steady(work):
        monkeypatch.setattr(time, "perf_counter", lambda: sum(elapsed))
        return lambda prompts, count: elapsed.append(7 + count / 50)

    def too_large(work):
        raise torch.OutOfMemoryError("no room")

    report = decode.run("tiny", [2], 5, {"large": too_large, "steady": steady}, CPU)
    assert report.rows[0].scores["steady"].value == pytest.approx(2 * 50)
    assert report.notes == ["large is left out where it failed with OutOfMemoryError: no room"]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "granitemoe"])
def test_the_counted_experts_are_those_that_transformers_routes_to(tmp_path, family):
    folder = write_checkpoint(tmp_path, family)
    sequences = torch.randint(256, (3, 20), generator=torch.Generator().manual_seed(0))
    model, theirs = reference_model(folder), []
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: theirs.append(inputs[1].view(3, 20, -1)))
    model(sequences)

    checkpoint = open_checkpoint(folder)
    decoder = load_decoder(checkpoint, CPU, torch.float32, context=20)
    chosen = decode_limit.choices(decoder, sequences.tolist(), [4, 19])
    counts = [(len(ids[:2, 4].unique()) + len(ids[:2, 19].unique())) / 2 for ids in theirs]
    assert decode_limit.distinct_experts(checkpoint.spec, chosen, 2) == {(0, 0): counts[0], (1, 0): counts[1]}


def test_the_bytes_of_a_qwen3_30b_step(tmp_path):
    spec = spec_of(tmp_path, MODELS["qwen3-30b"])
    layer = 2048 * (5120 + 4096 + 128) + 8 * 3 * 2048 * 768 + 201 * 2 * 4 * 128
    distinct = {(index, 0): 8 for index in range(48)}
    counted = decode_limit.step_bytes(spec, torch.bfloat16, 1, [100, 300], distinct)
    assert counted == pytest.approx(2 * (48 * layer + 151936 * 2048), rel=2e-4)  # the rest is norms


def test_a_window_bounds_the_cache_that_is_read(tmp_path):
    spec = spec_of(tmp_path, TINY | {"use_sliding_window": True, "sliding_window": 32})
    early, full, late = (decode_limit.step_bytes(spec, torch.bfloat16, 2, [at], {}) for at in (30, 31, 500))
    assert early + 2 * (2 * 2 * 64 * 2) == full == late


@pytest.mark.parametrize(("batch", "context", "name"), [(1, 0, "context"), (1, 10**9, "context"), (999, 8, "batch")])
def test_sizes_out_of_range(batch, context, name):
    with pytest.raises(ArgumentError, match=f"the {name} is"):
        decode.run("tiny", [batch], context, {}, CPU)
