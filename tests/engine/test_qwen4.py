"""Qwen4 through the engine: chunks, batches, reuse and preemption change no answer."""

import random

import pytest
import torch

from tests.checkpoints import VOCABULARY, edit_json, reference_logits, write_checkpoint
from tests.engine.helpers import assert_idle, load_engine, load_on_cpu, prompts_of, random_traffic, shrink_cache
from tests.engine.speculate.test_exact import SAMPLINGS, assert_same
from tests.engine.speculate.test_mtp import assert_as_transformers, draft_logits
from tests.engine.test_on_device import assert_right
from tests.mtp import add_head, convert_with_head
from warpsmith.checkpoint.ngram_table import Shards
from warpsmith.model import host_table

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = add_head(write_checkpoint(tmp_path_factory.mktemp("qwen4"), "qwen4_moe_text", indexer_n_heads=16))
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, VOCABULARY, 20)))
    return folder


@pytest.fixture(scope="module")
def smooth_folder(tmp_path_factory):
    """Every expert is routed to, and few groups are left out, so that a choice that rounding changes matters little."""
    sizes = {"num_experts": 2, "indexer_budget": 256, "ple_layer_ids": [3], "num_hidden_layers": 3}
    folder = tmp_path_factory.mktemp("smooth")
    return add_head(write_checkpoint(folder, "qwen4_moe_text", dtype=torch.bfloat16, **sizes))


def assert_logprobs(folder, prompt, done):
    logprobs = reference_logits(folder, prompt + done.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
    expected = logprobs[range(len(done.token_ids)), done.token_ids].tolist()
    assert [logprob for logprob, _ in done.logprobs] == pytest.approx(expected, abs=2e-4)


@slow
@pytest.mark.parametrize("seed", range(3))
def test_random_traffic_with_few_pages_and_slots_equals_transformers(folder, seed):
    generator = random.Random(seed)
    sizes = {"cache_tokens": generator.choice([160, 256, 640]), "token_budget": generator.choice([7, 40, 200])}
    engine = load_on_cpu(folder, ahead=seed % 3 > 0, context=160, **sizes)
    shrink_cache(engine, slots=generator.choice([2, 4, 9]))
    requests = random_traffic(engine, generator, 8, [{"logprobs": 0}], (1, 2, 15), 140)
    for done, (prompt, _) in requests.items():
        if done.token_ids:
            assert_logprobs(folder, prompt, done)


def test_a_prefix_is_reused_from_a_snapshot_or_from_the_middle_of_a_group(folder):
    engine, (question, more) = load_on_cpu(folder, ahead=True, token_budget=31), prompts_of(76, 16)
    options = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}
    [first] = engine.generate([question], **options)
    for prompt, reused in (question + first.token_ids + more, 81), (question[:-4] + more, 64):
        [done] = engine.generate([prompt], **options)
        assert done.sequence.reused == reused
        assert_logprobs(folder, prompt, done)


def test_the_rows_of_a_prompts_next_chunk_are_read_a_step_early(folder, monkeypatch):
    engine, reads, take = load_on_cpu(folder, token_budget=20), [], Shards.take
    monkeypatch.setattr(Shards, "take", lambda self, rows: reads.append(len(rows)) or take(self, rows))
    done, counts = engine.add(*prompts_of(50), max_tokens=1, logprobs=0), []
    while not done.finish_reason:
        engine.step(), counts.append(len(reads))
    assert counts == [2, 3, 3]
    assert_logprobs(folder, *prompts_of(50), done)


def test_a_preempted_request_goes_on_as_if_it_had_not_been(folder):
    engine, prompts = load_on_cpu(folder, context=64, cache_tokens=96), prompts_of(28, 29)
    answers, waiting = [engine.add(prompt, max_tokens=9, ignore_eos=True, logprobs=0) for prompt in prompts], []
    while engine.step():
        waiting.append(engine.core.stats().waiting)
    assert max(waiting) == 1
    for prompt, done in zip(prompts, answers, strict=True):
        assert_logprobs(folder, prompt, done)


@pytest.mark.parametrize(("drafts", "count"), [(3, 2), pytest.param(7, 5, marks=slow)])
def test_speculation_changes_no_answer(folder, drafts, count):
    engine = load_on_cpu(folder, ahead=True, speculate="auto", drafts=drafts, context=96, cache_tokens=192)
    requests, plain = random_traffic(engine, random.Random(drafts), count, SAMPLINGS, (25,), 60), load_on_cpu(folder)
    for done, (prompt, options) in requests.items():
        assert_same(done, *plain.generate([prompt], **options))
    assert 0 < sum(done.accepted_tokens for done in requests) < sum(done.drafted_tokens for done in requests)


def test_the_head_drafts_as_transformers_does_within_the_indexers_budget(tmp_path, monkeypatch):
    folder = add_head(write_checkpoint(tmp_path / "model", "qwen4_exp_text", indexer_budget=64))
    gguf = convert_with_head(folder, tmp_path / "scratch").write(tmp_path / "model.gguf")
    edit_json(folder / "config.json", model_type="qwen4_moe_text")  # for which alone transformers loads a head
    for path in folder, gguf:
        engine = load_on_cpu(path, ahead=True, speculate="mtp", drafts=3, token_budget=25)
        tolerance = 1e-3 if engine.core.runner.decoder.dtype == torch.float32 else 0.5
        assert_as_transformers(folder, draft_logits(engine, *prompts_of(30), monkeypatch, max_tokens=5), tolerance)


@slow
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "mapped"])
def test_rounds_on_the_kernels_stay_greedy(smooth_folder, device, monkeypatch, pinned):
    """On a GPU their graphs are replayed too."""
    if not (pinned or device.type == "cuda"):
        pytest.skip("only a graph makes this case differ")
    monkeypatch.setattr(host_table, "PINNED_SHARE", 0.5 * pinned)
    engine = load_engine(smooth_folder, device, context=320, cache_tokens=640, speculate="mtp", drafts=3)
    prompts, count = (prompts_of(9, 250), 40) if device.type == "cuda" else (prompts_of(5), 6)
    answers = engine.generate(prompts, max_tokens=count, ignore_eos=True, frequency_penalty=-2)
    for prompt, done in zip(prompts, answers, strict=True):
        assert_right(smooth_folder, prompt, done, frequency_penalty=-2)
    assert sum(done.accepted_tokens for done in answers) > 0


@slow
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "mapped"])
def test_the_kernels_follow_transformers(smooth_folder, device, launches, monkeypatch, pinned):
    monkeypatch.setattr(host_table, "PINNED_SHARE", 0.5 * pinned)
    engine = load_engine(smooth_folder, device, context=320, cache_tokens=640, token_budget=140)
    prompts = prompts_of(5, 270 if device.type == "cuda" else 12)
    for prompt, done in zip(prompts, engine.generate(prompts, max_tokens=4, ignore_eos=True, logprobs=3), strict=True):
        assert_right(smooth_folder, prompt, done)
    assert ("read_rows" in launches) == pinned
    assert "rms_norm" not in launches
    assert_idle(engine)


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "mapped"])
def test_graphs_are_replayed_and_repeat_their_bits(smooth_folder, device, launches, monkeypatch, pinned):
    monkeypatch.setattr(host_table, "PINNED_SHARE", 0.5 * pinned)
    engine, answers = load_engine(smooth_folder, device, ahead=False, context=512, cache_tokens=2048), []
    for _ in range(3):  # eager, captured, replayed
        engine.core.reset_cache(), launches.clear()
        talker = engine.add(prompts_of(20)[0], max_tokens=30, ignore_eos=True, logprobs=2)
        engine.step()
        [done] = engine.generate(prompts_of(250), max_tokens=40, ignore_eos=True, logprobs=2)
        answers.append((talker.logprobs, done.logprobs))
    assert answers[0] == answers[1] == answers[2]
    assert not {"decode_attention", "ngram_hash"} & set(launches)
    assert_right(smooth_folder, prompts_of(20)[0], talker)
    assert_right(smooth_folder, prompts_of(250)[0], done)
