import gc
import weakref

import numpy as np
import pytest
import torch

from tests.checkpoints import FAMILIES, VOCABULARY, reference_logits, reference_model, write_checkpoint
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of
from warpsmith.engine import table
from warpsmith.errors import ArgumentError

MESSAGES = [{"role": "user", "content": "Grüß dich"}]


@pytest.fixture(params=[False, True], ids=["plain", "ahead"])
def engine(folder, request):
    engine = load_on_cpu(folder, ahead=request.param, context=128, cache_tokens=512)
    yield engine
    assert_idle(engine)


def transformers_answer(model, prompt, count, **options):
    output = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_batches_match_transformers(tmp_path, family):
    write_checkpoint(tmp_path, family)
    engine, model, prompts = load_on_cpu(tmp_path), reference_model(tmp_path), prompts_of(1, 27, 70)
    answers = engine.generate(prompts, max_tokens=12)
    assert [done.token_ids for done in answers] == [transformers_answer(model, p, 12) for p in prompts]


def test_repetition_penalty_matches_transformers(folder, engine):
    [prompt] = prompts_of(80)
    [plain], [done] = (engine.generate([prompt], max_tokens=30, repetition_penalty=r) for r in (1, 1.7))
    assert done.token_ids == transformers_answer(reference_model(folder), prompt, 30, repetition_penalty=1.7)
    assert done.token_ids != plain.token_ids


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 0.4), (2, -0.7)])
def test_presence_and_frequency_count_the_answer_alone(folder, engine, presence, frequency):
    [prompt], options = prompts_of(80), {"max_tokens": 40, "ignore_eos": True}
    done = engine.add(prompt, presence_penalty=presence, frequency_penalty=frequency, **options)
    while len(done.token_ids) < 20:
        engine.step()
    [plain] = engine.generate([prompt], **options)  # a change of batch, after which the counts are made again
    drawn = torch.nn.functional.one_hot(torch.tensor(done.token_ids), VOCABULARY)
    counts = drawn.cumsum(0) - drawn
    scores = reference_logits(folder, prompt + done.token_ids)[79:-1] - presence * (counts > 0) - frequency * counts
    assert done.token_ids == scores.argmax(1).tolist() != plain.token_ids


def test_logprobs_are_the_models_own(folder, engine):
    [prompt], options = prompts_of(30), {"temperature": 1.5, "seed": 1, "frequency_penalty": 1, "ignore_eos": True}
    plain = engine.add(prompt, max_tokens=9, **options)
    asked = {count: engine.add(prompt, max_tokens=6, logprobs=count, **options) for count in (0, 3, 20)}
    while plain.finish_reason is None:
        engine.step()
    assert plain.logprobs is None
    expected = reference_logits(folder, prompt + plain.token_ids)[29:35].log_softmax(1)
    for count, done in asked.items():
        assert done.token_ids == plain.token_ids[:6]
        for token, (logprob, likeliest), row in zip(done.token_ids, done.logprobs, expected, strict=True):
            assert [other for other, _ in likeliest] == row.topk(count).indices.tolist()
            values = [logprob, *(value for _, value in likeliest)]
            assert values == pytest.approx([row[token].item(), *row.topk(count).values.tolist()], abs=2e-4)


@pytest.mark.parametrize("ahead", [False, True])
def test_stops_on_any_end_token(terse_folder, ahead):
    engine, prompts = load_on_cpu(terse_folder, ahead=ahead), prompts_of(*range(20, 32))
    options = {"max_tokens": 25, "temperature": 1.0, "seed": 3}
    endless, last_tokens = engine.generate(prompts, ignore_eos=True, **options), set()
    for done, whole in zip(engine.generate(prompts, **options), endless, strict=True):
        ends = [index for index, token in enumerate(whole.token_ids) if token % 20 == 0]
        assert done.token_ids == whole.token_ids[: ends[0] + 1 if ends else 25]
        assert (done.finish_reason, whole.finish_reason) == ("stop" if ends else "length", "length")
        if ends:
            assert done.text == engine.tokenizer.decode(done.token_ids[:-1])
            last_tokens.add(done.token_ids[-1])
    assert len(last_tokens) > 1
    assert_idle(engine)


def test_answers_end_with_the_context(engine):
    answers = engine.generate(prompts_of(120, 126, 127), max_tokens=None, ignore_eos=True)
    assert [len(done.token_ids) for done in answers] == [8, 2, 1]
    assert {done.finish_reason for done in answers} == {"length"}


def test_a_seed_repeats_and_no_seed_does_not(engine):
    def answers(**options):
        done = engine.generate(["a", "a"], max_tokens=12, temperature=1.0, ignore_eos=True, **options)
        return {tuple(one.token_ids) for one in done}

    assert len(answers(seed=1) | answers(seed=1)) == 1
    assert len(answers(seed=1) | answers(seed=2) | answers()) == 4


def test_prompts_may_be_text_arrays_or_tensors(engine):
    ids = engine.tokenizer.encode("Hello")
    answers = engine.generate(["Hello", ids, tuple(ids), np.array(ids), torch.tensor(ids)], max_tokens=4)
    assert len({tuple(done.token_ids) for done in answers}) == 1
    assert len(ids) == 5
    assert engine.generate([]) == []


def test_a_checkpoint_without_a_tokenizer_works_on_ids(tmp_path):
    engine = load_on_cpu(write_checkpoint(tmp_path, tokenizer=False))
    [done] = engine.generate([[5, 6]], max_tokens=3, ignore_eos=True)
    assert (len(done.token_ids), done.text) == (3, "")
    with pytest.raises(ArgumentError, match=r"prompts\[0\] is text, and the checkpoint has no tokenizer"):
        engine.generate(["Hello"])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("Hello", {}, "prompts is 'Hello'; it should be a list of prompts"),
        ([1, 2], {}, r"prompts\[0\] is 1; it should be a list of token ids"),
        (["fine", []], {}, r"prompts\[1\] is empty"),
        (["fine", [1, VOCABULARY]], {}, r"prompts\[1\]\[1\] is 272; it should be a token id from 0 to 271"),
        ([[1.0]], {}, r"prompts\[0\]\[0\] is 1.0"),
        (["fine", [1] * 128], {}, r"prompts\[1\] has 128 tokens; it should have fewer than the context, 128"),
        (["fine"], {"max_tokens": 0}, "max_tokens is 0"),
        (["fine"], {"logprobs": 21}, "logprobs is 21; it should be None or an integer from 0 to 20"),
        (["fine"], {"logprobs": True}, "logprobs is True"),
        (["fine"], {"ignore_eos": "no"}, "ignore_eos is 'no'"),
        ([], {"max_new_tokens": 3}, "max_new_tokens is not an option; the options are max_tokens"),
    ],
)
def test_bad_requests_are_refused_before_any_starts(engine, monkeypatch, prompts, options, message):
    monkeypatch.delattr(type(engine.core.runner), "run")
    with pytest.raises(ArgumentError, match=message):
        engine.generate(prompts, **options)


def test_streams_give_the_text_of_chat_even_when_interleaved(engine):
    options = [{"max_tokens": 40, "temperature": 1.0, "seed": seed} for seed in (1, 2)]
    first, second = (engine.stream(MESSAGES, **one) for one in options)
    opening = next(first)
    texts = "".join(second), opening + "".join(first)
    assert texts == tuple(engine.chat(MESSAGES, **one).text for one in reversed(options))


def test_an_abandoned_stream_frees_its_pages(engine):
    engine.stream(MESSAGES)
    assert_idle(engine)
    stream = engine.stream(MESSAGES, ignore_eos=True)
    next(stream)
    assert engine.core.stats().pages_in_use
    del stream


def test_a_stream_refuses_bad_options_at_once(engine):
    with pytest.raises(ArgumentError, match="top_p is 2"):
        engine.stream(MESSAGES, top_p=2)


def test_abort(folder, engine):
    running, waiting = engine.add("one"), engine.add("two")
    engine.abort(waiting)
    assert engine.step() == [running]
    with pytest.raises(ArgumentError, match="this engine's add"):
        load_on_cpu(folder).abort(running)
    assert engine.step() == [running]
    engine.abort(running)
    engine.abort(running)
    assert engine.step() == []
    assert (len(running.token_ids), running.finish_reason, waiting.token_ids) == (2, "abort", [])


def test_logits_match_transformers_across_chunks_and_disturb_nobody(folder):
    engine = load_on_cpu(folder, ahead=True, context=320, cache_tokens=320, token_budget=150)
    tokens, prompt = prompts_of(320, 9)
    done = engine.add(prompt, max_tokens=8)
    engine.step(), engine.step()
    torch.testing.assert_close(engine.logits(tokens), reference_logits(folder, tokens), atol=2e-4, rtol=0)
    [again] = engine.generate([prompt], max_tokens=8)
    assert done.token_ids == again.token_ids
    with pytest.raises(ArgumentError, match="token_ids has 321 tokens"):
        engine.logits([*tokens, 1])
    assert_idle(engine)


def test_a_steady_batch_uploads_nothing_but_new_pages(folder, monkeypatch):
    engine, uploads = load_on_cpu(folder, ahead=True), []
    done = engine.add(prompts_of(10)[0], max_tokens=40, ignore_eos=True)
    engine.step(), engine.step()
    upload = table.upload
    monkeypatch.setattr(table, "upload", lambda *tensors: uploads.append(upload(*tensors)))
    while len(done.token_ids) < 40:
        engine.step()
    assert len(uploads) == 1


def test_dropping_an_engine_frees_it_at_once(folder):
    engine = load_on_cpu(folder)
    [done] = engine.generate(["a"], max_tokens=2, ignore_eos=True)
    alive = weakref.ref(engine.core.runner)
    gc.disable()
    try:
        del engine
        assert alive() is None
    finally:
        gc.enable()
    assert len(done.token_ids) == 2
