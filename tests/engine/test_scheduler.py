"""Whatever happens around a request, it gets the tokens that it would get alone."""

import random
import sys
from pathlib import Path

import pytest

import warpsmith.engine
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of, random_traffic, record_steps, shrink_cache

SAMPLINGS = [
    {},
    {"temperature": 1.0, "logprobs": 2},
    {"temperature": 1.2, "top_p": 0.8},
    {"repetition_penalty": 1.5},
    {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logprobs": 0},
]


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 16))])
def test_random_traffic_in_a_tiny_pool(terse_folder, seed, ahead):
    generator = random.Random(seed)
    engine = load_on_cpu(
        terse_folder,
        ahead=ahead,
        context=96,
        cache_tokens=generator.choice([96, 160, 224]),
        token_budget=generator.choice([7, 40]),
        max_sequences=generator.choice([3, 8]),
        mixed=seed % 4 != 3,
    )
    shrink_cache(engine, max_idle=generator.choice([1, 99, 99]))
    lengths, longest_prompt = ((1, 2, 15, 50), 95) if seed % 4 < 2 else ((2, 70), 30)  # short ones outgrow the pool
    requests = random_traffic(engine, generator, 14 if longest_prompt > 30 else 8, SAMPLINGS, lengths, longest_prompt)
    assert any(done.sequence.reused for done in requests)

    alone = load_on_cpu(terse_folder, context=96)
    for done, (prompt, options) in requests.items():
        alone.core.reset_cache()
        [expected] = alone.generate([prompt], **options)
        if done.logprobs is not None:
            wanted = [logprob for logprob, _ in expected.logprobs[: len(done.token_ids)]]
            assert [logprob for logprob, _ in done.logprobs] == pytest.approx(wanted, abs=2e-4)
        if done.finish_reason == "abort":
            assert done.token_ids == expected.token_ids[: len(done.token_ids)]
        else:
            assert (done.token_ids, done.finish_reason) == (expected.token_ids, expected.finish_reason)


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
def test_the_youngest_is_recomputed_when_pages_run_out(folder, ahead):
    engine, prompts = load_on_cpu(folder, ahead=ahead, context=96, cache_tokens=128), prompts_of(20, 25)
    options = {"max_tokens": 60, "ignore_eos": True, "temperature": 1.0, "seed": 5, "repetition_penalty": 1.3}
    oldest, youngest = (engine.add(prompt, **options) for prompt in prompts)
    while oldest.finish_reason is None:
        assert oldest in engine.step()
    assert 0 < len(youngest.token_ids) < 60
    assert youngest.sequence.pages == []
    while youngest.finish_reason is None:
        engine.step()
    assert youngest.token_ids == engine.generate(prompts[1:], **options)[0].token_ids


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
def test_an_answer_gains_a_token_in_every_step_of_a_long_prompt(folder, ahead):
    engine, (short, long) = load_on_cpu(folder, ahead=ahead, token_budget=25), prompts_of(5, 100)
    talker = engine.add(short, ignore_eos=True)
    engine.step()
    reader, steps = engine.add(long, ignore_eos=True), 0
    while not reader.token_ids:
        assert talker in engine.step()
        steps += 1
    assert steps == 5 + ahead


def test_the_budget_shrinks_only_while_an_answer_streams(folder, monkeypatch):
    engine, (short, long, other) = load_on_cpu(folder, token_budget=80, streaming_budget=20), prompts_of(5, 200, 50)
    steps = record_steps(engine, monkeypatch)

    def sizes():
        return [(len(step.decodes), sum(span.length for _, span in step.prefills)) for step in steps]

    engine.generate([short, long], max_tokens=3, ignore_eos=True)
    assert sizes()[:3] == [(0, 80), (1, 79), (1, 46)]
    engine.add(short, ignore_eos=True), engine.step(), steps.clear()
    engine.generate([other], max_tokens=1)
    assert sizes() == [(1, 19), (1, 19), (1, 12)]


def test_steps_overlap_while_requests_join_and_leave(folder, monkeypatch):
    engine = load_on_cpu(folder, ahead=True)
    steps, done = record_steps(engine, monkeypatch), engine.add([5], max_tokens=20, ignore_eos=True)
    for prompt in prompts_of(*range(3, 15)):
        engine.add(prompt, max_tokens=len(prompt) % 4 + 1, ignore_eos=True)
        engine.step()
        assert len(steps) == len(done.token_ids) + 1


def test_more_requests_than_rows(folder):
    answers = load_on_cpu(folder).generate([[5, 6]] * 130, max_tokens=2, ignore_eos=True)
    assert [done.token_ids for done in answers] == [answers[0].token_ids] * 130


def interrupt_at(line):
    """A trace function that raises KeyboardInterrupt at the engine's `line`-th line from now."""
    folder, lines = str(Path(warpsmith.engine.__file__).parent), iter(range(line))

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(folder):
            return None
        if event == "line" and next(lines, None) is None:
            raise KeyboardInterrupt
        return trace

    return trace


def test_an_interrupt_on_any_line_harms_no_other_request(folder):
    interrupt_others(load_on_cpu(folder, ahead=True, context=64, cache_tokens=256), *prompts_of(31, 30))


def interrupt_others(engine, prompt, other):
    options = {"max_tokens": 5, "ignore_eos": True, "logprobs": 0}
    [expected] = engine.generate([prompt], **options)
    tracer, interrupts = sys.gettrace(), 0
    for line in range(0, 100_000, 23):
        bystander = engine.add(prompt, **options)
        try:
            sys.settrace(interrupt_at(line))
            engine.generate([other], max_tokens=4)
        except KeyboardInterrupt:
            interrupts += 1
        else:
            break
        finally:
            sys.settrace(tracer)
        while bystander.finish_reason is None:
            engine.step()
        assert bystander.token_ids == expected.token_ids
        assert len(bystander.logprobs) == 5
        assert_idle(engine)
    assert interrupts > 40
