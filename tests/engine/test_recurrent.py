"""Models with recurrent layers: reuse, preemption and batching change no answer."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import VOCABULARY, edit_json, reference_logits, write_checkpoint
from tests.engine.helpers import (
    assert_idle,
    load_engine,
    load_on_cpu,
    prompts_of,
    random_traffic,
    record_steps,
    shrink_cache,
    spans_of,
)
from tests.engine.test_on_device import assert_right
from tests.engine.test_scheduler import SAMPLINGS, interrupt_others
from warpsmith.engine.memory_plan import CacheCosts, Needs

OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}


def write_hybrid(folder, **config):
    """Its heads forget slowly, so that a wrong state still shows many tokens later."""
    folder = write_checkpoint(folder, "qwen3_5_moe_text", **config)
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, VOCABULARY, 20)))
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: w - 4 if name.endswith("A_log") else w for name, w in tensors.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def alone(hybrid):
    """What a request gives in an engine that remembers nothing."""
    engine = load_on_cpu(hybrid)

    def check(done, prompt, **options):
        engine.core.reset_cache()
        [expected] = engine.generate([prompt], **options | {"max_tokens": max(len(done.token_ids), 1)})
        assert done.token_ids == expected.token_ids[: len(done.token_ids)]
        for (logprob, _), (wanted, _) in zip(done.logprobs or [], expected.logprobs or [], strict=False):
            assert logprob == pytest.approx(wanted, abs=2e-4)

    return check


def reused(engine, alone, prompt):
    [done] = engine.generate([prompt], **OPTIONS)
    alone(done, prompt, **OPTIONS)
    return done.sequence.reused


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))])
def test_random_traffic_with_few_pages_and_slots(hybrid, alone, seed):
    generator = random.Random(seed)
    engine = load_on_cpu(
        hybrid,
        ahead=seed % 3 > 0,
        context=160,
        cache_tokens=generator.choice([160, 256, 640]),
        token_budget=generator.choice([7, 40, 200]),
    )
    shrink_cache(engine, slots=generator.choice([1, 2, 4, 9, 9]), max_idle=generator.choice([2, 99]))
    lengths, longest_prompt = ((1, 2, 15), 150) if seed % 2 else ((2, 40), 62)
    requests = random_traffic(engine, generator, 12, SAMPLINGS, lengths, longest_prompt)
    for done, (prompt, options) in requests.items():
        alone(done, prompt, **options)


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
def test_the_next_turn_starts_after_the_answer_or_else_near_the_end_of_the_prompt(hybrid, alone, ahead):
    engine, (question, more) = load_on_cpu(hybrid, ahead=ahead), prompts_of(75, 16)
    [first] = engine.generate([question], **OPTIONS)
    assert reused(engine, alone, question + first.token_ids + more) == 80
    assert reused(engine, alone, question[:-4] + more) == 64  # as after a template has dropped the reasoning
    assert reused(engine, alone, question) == 64
    assert reused(engine, alone, question[:60] + more) == 0
    assert_idle(engine)


def test_a_step_launched_ahead_of_an_end_token_is_part_of_the_snapshot(hybrid, alone):
    engine, (question, more) = load_on_cpu(hybrid, ahead=True), prompts_of(20, 3)
    [first] = engine.generate([question], temperature=2.0, seed=1, max_tokens=200)
    assert first.finish_reason == "stop"
    assert reused(engine, alone, question + first.token_ids + more) == len(question + first.token_ids)


def test_a_shared_opening_is_reused_from_the_third_prompt_on(hybrid, alone):
    engine, (system, *questions) = load_on_cpu(hybrid), prompts_of(100, 50, 50, 50)
    assert [reused(engine, alone, system + question) for question in questions] == [0, 0, 96]


def test_a_snapshot_whose_pages_are_gone_is_not_used(hybrid, alone):
    engine, (first, other) = load_on_cpu(hybrid, context=96, cache_tokens=128), prompts_of(75, 75)
    assert [reused(engine, alone, prompt) for prompt in (first, other, first, first)] == [0, 0, 0, 64]


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
@pytest.mark.parametrize(("count", "recomputed_from"), [(25, []), (50, [32])], ids=["pages kept", "a page lost"])
def test_the_youngest_goes_on_from_a_snapshot(hybrid, alone, ahead, count, recomputed_from, monkeypatch):
    engine, prompts = load_on_cpu(hybrid, ahead=ahead, context=128, cache_tokens=160), prompts_of(50, 45)
    steps, options = record_steps(engine, monkeypatch), OPTIONS | {"max_tokens": count}
    for prompt, done in zip(prompts, engine.generate(prompts, **options), strict=True):
        alone(done, prompt, **options)
    assert [span.start for span in spans_of(steps)] == [0, 0, *recomputed_from]


def test_slots_bound_the_batch_and_the_snapshots(hybrid):
    engine = load_on_cpu(hybrid)
    shrink_cache(engine, slots=20, max_idle=3)
    for prompt in prompts_of(*[41] * 6):
        engine.generate([prompt], max_tokens=1)
    assert len(engine.core.scheduler.cache.states.blank) >= 20 - 3 - 2
    shrink_cache(engine, slots=2)
    answers = [engine.add(prompt, **OPTIONS) for prompt in prompts_of(5, 6, 7)]
    assert engine.step() == answers[:2]


@pytest.mark.parametrize("slots", [1, 2])
def test_logits_beside_a_running_request(hybrid, alone, slots):
    engine, (prompt, tokens) = load_on_cpu(hybrid, ahead=True, token_budget=50), prompts_of(20, 70)
    shrink_cache(engine, slots=slots)
    done = engine.add(prompt, **OPTIONS)
    engine.step(), engine.step()
    torch.testing.assert_close(engine.logits(tokens), reference_logits(hybrid, tokens), rtol=0, atol=1e-4)
    while done.finish_reason is None:
        engine.step()
    alone(done, prompt, **OPTIONS)
    assert_idle(engine)


@pytest.mark.slow
def test_an_interrupt_on_any_line_harms_no_other_request(hybrid):
    interrupt_others(load_on_cpu(hybrid, ahead=True, context=64, cache_tokens=256), *prompts_of(42, 41))


def test_slots_take_a_share_of_what_the_cache_leaves():
    def slots(room, context=None, cache_tokens=None, state=10):
        return Needs(context, cache_tokens, 10**6, 0, 0, room, CacheCosts(page=1, slot=state)).fit().cache.slots

    assert [slots(room) for room in (50, 100, 1001, 10**6)] == [4, 4, 25, 160]
    assert slots(1001, context=32 * 601) == 10
    assert slots(10**6, cache_tokens=64) == 2 + 32
    assert slots(10**6, state=0) == 0


@pytest.mark.slow
@pytest.mark.parametrize("buckets", [(48,), ()], ids=["padded", "eager"])
def test_turns_of_a_chat_through_the_kernels(tmp_path, device, launches, buckets):
    folder = write_hybrid(tmp_path, num_experts=2, dtype=torch.bfloat16)
    engine = load_engine(folder, device, context=128, cache_tokens=512, prefill_buckets=buckets)
    (question, more, other), options = prompts_of(41, 3, 2), OPTIONS | {"max_tokens": 3, "logprobs": 3}
    [first] = engine.generate([question], **options)
    turns = [question + first.token_ids + more, question[:-2] + more, other]
    answers = engine.generate(turns, **options)
    assert [done.sequence.reused for done in answers] == [43, 32, 0]
    for prompt, done in zip([question, *turns], [first, *answers], strict=True):
        assert_right(folder, prompt, done)
    assert {"delta_step", "delta_chunks", "delta_scan"} <= set(launches)
    assert_idle(engine)
