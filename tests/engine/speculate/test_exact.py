"""Speculation changes no answer: token for token, whatever else the engine is doing."""

import random

import pytest
import torch

from tests.checkpoints import VOCABULARY, edit_json, edit_tensors, write_checkpoint
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of, random_traffic, record_steps, shrink_cache
from tests.engine.test_recurrent import write_hybrid
from tests.engine.test_steering import run
from tests.mtp import add_head
from warpsmith.engine.speculate import costs

# Negative penalties make an answer repeat itself, for lookup. At a high temperature the noise, which drafters
# share with the model, decides most tokens, so even a random head is often right.
SAMPLINGS = [
    {},
    {"repetition_penalty": 0.3, "logprobs": 2},
    {"temperature": 0.8, "frequency_penalty": -1.0, "presence_penalty": -2},
    {"temperature": 1.0, "top_k": 3, "presence_penalty": -2, "repetition_penalty": 0.5},
    {"temperature": 6.0, "logprobs": 0},
    {"temperature": 4.0, "top_k": 200, "top_p": 0.95, "frequency_penalty": 2, "repetition_penalty": 1.5},
    {"temperature": 1.0, "logit_bias": {5: 9, 6: 9, 20: 6}, "min_tokens": 1},
]


def write_model(folder, kind):
    if kind == "recurrent":
        return add_head(write_hybrid(folder))
    family, config = {"paged": ("qwen3_moe", {}), "latent": ("deepseek_v3", {})}.get(
        kind, ("gpt_oss", {"sliding_window": 40})
    )
    write_checkpoint(folder, family, **config)
    edit_json(folder / "generation_config.json", eos_token_id=list(range(0, VOCABULARY, 20)))
    return add_head(folder) if kind == "latent" else folder


def write_draft_model(folder, kind):
    """The model itself with a little noise."""

    def disturb(tensors):
        head = tensors["lm_head.weight"]
        head += 0.02 * torch.randn(head.shape, generator=torch.Generator().manual_seed(0))

    edit_tensors(write_model(folder, "windowed" if kind == "recurrent" else kind), disturb)
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(kind, write=write_model):
        if (kind, write) not in made:
            made[kind, write] = write(tmp_path_factory.mktemp(kind), kind)
        return made[kind, write]

    return model


def assert_same(done, expected):
    count = len(done.token_ids)
    assert done.token_ids == expected.token_ids[: count if done.finish_reason == "abort" else None]
    assert done.finish_reason in ("abort", expected.finish_reason)
    for (logprob, likeliest), (wanted, others) in zip(done.logprobs or [], expected.logprobs or [], strict=False):
        assert [logprob, *(value for _, value in likeliest)] == pytest.approx(
            [wanted, *dict(others).values()], abs=1e-3
        )


QUICK = [("recurrent", "auto", 3, True), ("windowed", "lookup", 7, True), ("latent", "mtp", 2, False)]
CASES = [
    ("paged", "auto", None, True),
    ("paged", "model", 4, False),
    ("windowed", "auto", None, True),
    ("windowed", "model", 4, True),
    ("recurrent", "auto", None, True),
    ("recurrent", "model", 4, False),
    ("latent", "auto", 7, True),
]


@pytest.mark.parametrize(
    ("kind", "speculate", "drafts", "ahead"), [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in CASES)]
)
def test_random_traffic_in_a_small_cache(models, monkeypatch, kind, speculate, drafts, ahead):
    monkeypatch.setattr(costs, "device_costs", lambda device: costs.DeviceCosts(1e8, 1.1e8, 0, 0))  # rounds are cheap
    draft_model = models(kind, write_draft_model) if speculate == "model" else None
    options = {"speculate": speculate, "drafts": drafts, "draft_model": draft_model, "token_budget": 40}
    context = 512 if kind == "windowed" else 160  # a short context would leave windows no pool of their own
    engine = load_on_cpu(models(kind), ahead=ahead, context=context, cache_tokens=max(context, 256), **options)
    if kind == "windowed":
        shrink_cache(engine, pages=12, window_pages=min(10, engine.core.scheduler.cache.size.window_pages))
    generator, plain = random.Random(f"{kind} {speculate} {drafts}"), load_on_cpu(models(kind))
    requests = random_traffic(engine, generator, 9, SAMPLINGS, lengths=(2, 9, 40, 40))
    for done, (prompt, options) in requests.items():
        assert_same(done, *plain.generate([prompt], **options))
    assert 0 < sum(done.accepted_tokens for done in requests) < sum(done.drafted_tokens for done in requests)


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("decoys", [0, 8])
def test_the_next_turn_goes_on_from_an_answer_that_ended_inside_a_round(models, ahead, decoys):
    """The device stops at a sequence's first eight end tokens. After a later one, its state is past the answer."""
    engine, plain = (
        load_on_cpu(models("recurrent"), ahead=ahead, speculate=m, drafts=n) for m, n in [("mtp", 7), ("off", None)]
    )
    [prompt], options = prompts_of(10), {"temperature": 100.0, "seed": 0, "ignore_eos": True, "logprobs": 0}
    tokens = plain.generate([prompt], max_tokens=5, **options)[0].token_ids
    [done] = engine.generate([prompt], stop_token_ids=[*range(decoys), tokens[4]], **options)
    assert (done.token_ids, done.finish_reason) == (tokens, "stop")
    assert done.accepted_tokens >= 3
    turn = [[*prompt, *tokens, 7, 8, 9]]
    [second] = engine.generate(turn, max_tokens=4, **options)
    assert second.sequence.reused == (0 if decoys else 14 + ahead)
    assert_same(second, *plain.generate(turn, max_tokens=4, **options))
    assert_idle(engine)


def test_an_answer_fills_the_context_and_a_preempted_one_goes_on(models):
    options = {"max_tokens": None, "temperature": 20.0, "seed": 3, "ignore_eos": True, "presence_penalty": 1}
    engine = load_on_cpu(models("recurrent"), ahead=True, speculate="mtp", drafts=7, context=64, cache_tokens=96)
    plain, prompts = load_on_cpu(models("recurrent"), context=64), prompts_of(1, 12)
    answers, waiting = [engine.add(prompt, **options) for prompt in prompts], []
    while not all(done.finish_reason for done in answers):
        engine.step()
        waiting.append(engine.core.stats().waiting)
    assert (waiting[0], max(waiting)) == (0, 1)
    for done, expected in zip(answers, plain.generate(prompts, **options), strict=True):
        assert_same(done, expected)
    assert_idle(engine)


def test_masks_apply_to_every_draft(models, monkeypatch):
    engine = load_on_cpu(models("paged"), ahead=True, speculate="lookup", drafts=3)
    steps, options = record_steps(engine, monkeypatch), {"max_tokens": 40, "ignore_eos": True, "frequency_penalty": -2}
    ours, plain = (
        run(each, prompts_of(9, 5, 20), chained=(0, 2), **options) for each in (engine, load_on_cpu(models("paged")))
    )
    assert [sequence.answer for sequence in ours] == [sequence.answer for sequence in plain]
    assert ours[0].drafts_among(40)[1] > 0
    assert any(step.round for step in steps)


def test_step_hands_out_one_token_and_runs_fewer_passes(models, monkeypatch):
    engine = load_on_cpu(models("recurrent"), speculate="mtp", drafts=7)
    steps, options = record_steps(engine, monkeypatch), {"temperature": 100.0, "seed": 0, "ignore_eos": True}
    done, aborted = (engine.add(prompt, max_tokens=20, **options) for prompt in prompts_of(5, 6))
    for count in range(1, 21):
        assert done.finish_reason is None
        assert set(engine.step()) == ({done, aborted} if count <= 3 else {done})
        assert len(done.token_ids) == count
        if count == 3:
            engine.abort(aborted)
    assert (done.finish_reason, aborted.finish_reason, len(aborted.token_ids)) == ("length", "abort", 3)
    assert len(steps) == 20 - done.accepted_tokens < 8
    assert engine.step() == []


def test_a_stop_string_ends_the_answer_inside_a_round(models):
    engines = (load_on_cpu(models("recurrent"), speculate=m, drafts=n) for m, n in [("off", None), ("mtp", 7)])
    plain, engine = engines
    options = {"temperature": 100.0, "seed": 1, "ignore_eos": True, "max_tokens": 30}
    stop = next(character for character in plain.generate(["hi"], **options)[0].text[4:] if character.isalpha())
    [done], [expected] = (each.generate(["hi"], stop=stop, **options) for each in (engine, plain))
    assert (done.text, done.token_ids, done.finish_reason) == (expected.text, expected.token_ids, "stop")
    assert 0 < done.accepted_tokens < len(done.token_ids)
