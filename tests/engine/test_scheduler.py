"""Whatever happens around a request, it gets the tokens that it would get alone."""

import random
import sys
from pathlib import Path

import pytest

import warpsmith.engine
from tests.engine.helpers import assert_idle, chain_prefills, load_on_cpu, prompts_of, random_traffic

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
    engine = load_on_cpu(terse_folder, ahead=ahead, context=96, cache_tokens=generator.choice([96, 160, 224]))
    scheduler = engine._scheduler
    scheduler.chunk_tokens, scheduler.max_running = generator.choice([7, 40]), generator.choice([3, 8])
    scheduler.pool.max_idle = generator.choice([1, 99, 99])
    if ahead and seed % 2:
        chain_prefills(engine)
    lengths, longest_prompt = ((1, 2, 15, 50), 95) if seed % 4 < 2 else ((2, 70), 30)  # short ones outgrow the pool
    requests = random_traffic(engine, generator, 14 if longest_prompt > 30 else 8, SAMPLINGS, lengths, longest_prompt)
    assert any(done._sequence.reused for done in requests)

    alone = load_on_cpu(terse_folder, context=96)
    for done, (prompt, options) in requests.items():
        alone._forget_prefixes()
        [expected] = alone.generate([prompt], **options)
        if done.logprobs is not None:
            wanted = [own for own, _ in expected.logprobs[: len(done.token_ids)]]
            assert [own for own, _ in done.logprobs] == pytest.approx(wanted, abs=2e-4)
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
    assert youngest._sequence.pages == []
    while youngest.finish_reason is None:
        engine.step()
    assert youngest.token_ids == engine.generate(prompts[1:], **options)[0].token_ids


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
def test_a_long_prompt_takes_turns_with_an_answer(folder, ahead):
    engine, (short, long) = load_on_cpu(folder, ahead=ahead), prompts_of(5, 100)
    engine._scheduler.chunk_tokens = 25
    talker = engine.add(short, ignore_eos=True)
    engine.step()
    reader = engine.add(long, ignore_eos=True)
    assert [engine.step() for _ in range(8)] == [[], [talker]] * 3 + [[reader], [talker, reader]]


def test_generate_decodes_only_whole_batches(folder, monkeypatch):
    engine, sizes = load_on_cpu(folder), []
    engine._scheduler.chunk_tokens, decode = 25, engine._runner.decode
    monkeypatch.setattr(engine._runner, "decode", lambda batch: sizes.append(len(batch)) or decode(batch))
    engine.generate(prompts_of(*[20] * 6), max_tokens=4, ignore_eos=True)
    assert sizes == [6] * 3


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
