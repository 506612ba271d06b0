"""Whatever happens around a request, it gets the tokens that it would get alone."""

import random
import sys
from pathlib import Path

import pytest

import warpsmith.engine
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of

SAMPLINGS = [{}, {"temperature": 1.0}, {"temperature": 1.2, "top_p": 0.8}, {"repetition_penalty": 1.5}]


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_in_a_tiny_pool(terse_folder, seed, ahead):
    generator = random.Random(seed)
    engine = load_on_cpu(terse_folder, ahead=ahead, context=96, cache_tokens=generator.choice([96, 160, 224]))
    scheduler = engine._scheduler
    scheduler.chunk_tokens, scheduler.most_running = generator.choice([7, 40]), generator.choice([3, 8])
    requests, reported = {}, {}
    while len(requests) < 14 or engine._live:
        roll = generator.random()
        if roll < 0.15 and len(requests) < 14:
            [prompt] = prompts_of(generator.choice([1, 2, 20, 30, 31, 32, 33, 64, 95]), seed=roll)
            options = generator.choice(SAMPLINGS) | {
                "max_tokens": generator.choice([1, 2, 15, 50]),
                "ignore_eos": generator.random() < 0.5,
                "seed": len(requests),
            }
            requests[engine.add(prompt, **options)] = prompt, options
        elif roll > 0.97 and requests:
            engine.abort(generator.choice(list(requests)))
        else:
            for done in engine.step():
                reported.setdefault(done, []).append(done.token_ids[-1])
        held = [page for sequence in engine._live for page in sequence.pages]
        assert sorted(held + scheduler.pool._free) == list(range(scheduler.pool.size))
    assert_idle(engine)

    alone = load_on_cpu(terse_folder, context=96)
    for done, (prompt, options) in requests.items():
        [expected] = alone.generate([prompt], **options)
        assert reported.get(done, []) == done.token_ids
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
    engine = load_on_cpu(folder, ahead=True, context=64, cache_tokens=256)
    prompt, other = prompts_of(31, 30)
    options = {"max_tokens": 5, "ignore_eos": True}
    [expected] = engine.generate([prompt], **options)
    tracer, interrupts = sys.gettrace(), 0
    for line in range(0, 100_000, 11):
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
        assert_idle(engine)
    assert interrupts > 40
