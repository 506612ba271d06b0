"""Threads, and the garbage collector, on one engine."""

import gc
import itertools
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of
from warpsmith.model import Decoder


def random_call(seed):
    """A function of an engine, whose result does not depend on what else the engine does."""
    generator = random.Random(seed)
    prompts = prompts_of(*generator.choices([1, 5, 33, 70], k=generator.randint(1, 3)), seed=seed % 20)
    messages = [{"role": "user", "content": "Hello" * generator.randint(1, 9)}]
    options = {"max_tokens": generator.randint(1, 12), "temperature": generator.choice([0, 1.0]), "seed": seed}

    def add_and_step(engine):
        done = engine.add(prompts[0], **options)
        while done.finish_reason is None:
            engine.step()
        return done.token_ids

    def abort(engine):
        engine.abort(engine.add(prompts[0], **options))

    return generator.choice(
        [
            lambda engine: [done.token_ids for done in engine.generate(prompts, **options)],
            lambda engine: engine.chat(messages, **options).token_ids,
            lambda engine: "".join(engine.stream(messages, **options)),
            lambda engine: next(engine.stream(messages, **options), None),
            lambda engine: engine.logits(prompts[0]).argmax(1).tolist(),
            add_and_step,
            abort,
        ]
    )


@pytest.mark.parametrize("ahead", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_16_threads_get_the_answers_of_200_lone_calls(folder, ahead):
    engine, calls = load_on_cpu(folder, ahead=ahead, context=128, cache_tokens=1024), list(map(random_call, range(200)))
    lone = [call(engine) for call in calls]
    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(lambda call: call(engine), calls)) == lone
    assert_idle(engine)


def test_the_requests_of_threads_are_batched(folder, monkeypatch):
    engine, passes, logits = load_on_cpu(folder), [], Decoder.logits
    monkeypatch.setattr(Decoder, "logits", lambda *arguments: passes.append(None) or logits(*arguments))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda one: engine.generate([one], max_tokens=50, ignore_eos=True), prompts_of(*[9] * 8)))
    assert 50 <= len(passes) < 8 * 50 / 2


def test_a_stream_that_is_collected_during_a_step_spoils_no_other_answer(folder):
    engine, prompts = load_on_cpu(folder), prompts_of(35)

    def logprobs():
        return [
            logprob for logprob, _ in engine.generate(prompts, max_tokens=4, ignore_eos=True, logprobs=0)[0].logprobs
        ]

    def collect(frame, event, argument):
        if event == "call" and next(calls) == moment:
            gc.collect(0)

    lone = logprobs()
    gc.disable()
    try:
        for moment in range(0, 1500, 37):  # noqa: B007
            calls = itertools.count()
            cycle = [engine.stream([{"role": "user", "content": "Hello"}], max_tokens=100, ignore_eos=True)]
            cycle.append(cycle)
            next(cycle[0])
            del cycle
            sys.setprofile(collect)
            got = logprobs()
            sys.setprofile(None)
            assert got == pytest.approx(lone, abs=1e-4)
    finally:
        sys.setprofile(None)
        gc.enable()
    gc.collect()
    assert_idle(engine)


def test_aborting_a_long_queue_takes_linear_time(folder):
    engine = load_on_cpu(folder)

    def seconds(count):
        requests, start = [engine.add([3]) for _ in range(count)], time.process_time()
        for request in reversed(requests):
            engine.abort(request)
        return time.process_time() - start

    assert seconds(10_000) < 30 * seconds(1000)
    assert_idle(engine)
