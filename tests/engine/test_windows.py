"""Sliding-window layers give back their pages, and no answer changes."""

import json
import random

import pytest
import torch

from tests.checkpoints import reference_logits, write_checkpoint
from tests.engine.helpers import assert_idle, load_engine, load_on_cpu, prompts_of, random_traffic, shrink_cache
from tests.engine.test_on_device import assert_right
from warpsmith.bench.shapes import MODELS
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.memory_plan import CacheCosts, Needs
from warpsmith.model import cache_specs

WINDOW = 40  # a sequence holds at most 4 pages of it
OPTIONS = {"max_tokens": 6, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("windowed"), "gpt_oss", sliding_window=WINDOW)


def assert_as_transformers(folder, prompt, done):
    logprobs = reference_logits(folder, prompt + done.token_ids)[len(prompt) - 1 : -1].log_softmax(1)
    assert done.token_ids == logprobs.argmax(1).tolist()
    assert [drawn for drawn, _ in done.logprobs] == pytest.approx(logprobs.amax(1).tolist(), abs=2e-4)


def reused(engine, folder, prompt):
    [done] = engine.generate([prompt], **OPTIONS)
    assert_as_transformers(folder, prompt, done)
    return done.sequence.reused


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 10))])
def test_random_traffic_with_few_window_pages(windowed, seed):
    generator = random.Random(seed)
    sizes = {"context": 320, "cache_tokens": generator.choice([480, 1280]), "token_budget": generator.choice([40, 150])}
    engine = load_on_cpu(windowed, ahead=seed % 2, **sizes)
    shrink_cache(engine, max_idle=generator.choice([2, 99, 99]), window_pages=generator.choice([4, 6, 9]))
    engine.generate(prompts_of(250), max_tokens=1)
    requests = random_traffic(engine, generator, 12, [{"logprobs": 0}], (1, 15, 70), longest_prompt=300)
    for done, (prompt, _) in requests.items():
        if done.token_ids:
            assert_as_transformers(windowed, prompt, done)


def test_a_long_sequence_needs_only_its_window_and_the_next_turn_reuses_it(windowed):
    engine, (question, more) = load_on_cpu(windowed, context=480, cache_tokens=960), prompts_of(400, 16)
    shrink_cache(engine, window_pages=6)
    [first] = engine.generate([question], **OPTIONS)
    assert_as_transformers(windowed, question, first)
    assert reused(engine, windowed, question + first.token_ids + more) == 405
    assert reused(engine, windowed, question[:-4] + more) == 396  # as after a template has dropped the reasoning
    assert reused(engine, windowed, question[:200] + more) == 0  # that window is gone
    assert reused(engine, windowed, question[:200] + more[::-1]) == 200
    torch.testing.assert_close(engine.logits(question), reference_logits(windowed, question), rtol=0, atol=2e-4)
    assert_idle(engine)


def test_a_long_prompt_does_not_flush_another_chat(windowed):
    engine, (chat, long, more) = load_on_cpu(windowed, token_budget=32), prompts_of(100, 500, 9)
    shrink_cache(engine, window_pages=11)
    assert [reused(engine, windowed, prompt) for prompt in (chat, long, chat + more)] == [0, 0, 100]


@pytest.mark.slow
def test_the_kernels_read_no_page_that_was_given_back(tmp_path, device):
    folder = write_checkpoint(tmp_path, "gpt_oss", sliding_window=WINDOW, num_local_experts=2, dtype=torch.bfloat16)
    engine, (question, more) = (
        load_engine(folder, device, context=256, cache_tokens=256, token_budget=64),
        prompts_of(165, 9),
    )
    assert engine.core.scheduler.cache.size.window_pages
    for prompt in question, question + more:
        assert_right(folder, prompt, engine.generate([prompt], **OPTIONS)[0])


def test_gemma_4_caches_32768_tokens_in_under_1_3_gib(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS["gemma4-26b"]))
    specs = cache_specs(open_checkpoint(tmp_path, random_weights=True).spec, torch.bfloat16, torch.bfloat16)
    costs = CacheCosts.of(specs, EngineConfig(token_budget=2048))
    assert Needs(32768, 32768, 2**18, 0, 0, 2**35, costs).fit().cache.nbytes(specs) < 1.3 * 2**30
    for room in 2**28, 2**30, 2**32, 2**36:
        context, size, _ = Needs(None, None, 2**18, 0, 0, room, costs).fit()
        assert 0.85 * room < size.nbytes(specs) <= room
        assert size.pages * 32 >= context
    assert Needs(None, None, 2**18, 0, 0, 2**32, costs).fit().context > 150_000
