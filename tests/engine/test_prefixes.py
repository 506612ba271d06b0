import random
from itertools import takewhile
from operator import eq

import pytest

from tests.checkpoints import write_checkpoint
from tests.engine.helpers import assert_idle, load_on_cpu, prompts_of, record_steps, shrink_cache, spans_of
from warpsmith.engine.cache.radix import RadixTree

OPTIONS = {"max_tokens": 6, "ignore_eos": True}


def reused(engine, prompt):
    return engine.generate([prompt], **OPTIONS)[0].sequence.reused


@pytest.mark.parametrize("seed", range(3))
def test_the_tree_finds_the_longest_prefix_and_pages_that_hold_it(seed):
    generator, tree, known, contents = random.Random(seed), RadixTree(), [[]], {}
    for number in range(150):
        tokens = generator.choice(known)[: generator.randrange(130)]
        tokens += generator.choices([0, 1, 2], k=generator.randrange(1, 40))
        pages, length = tree.match(tokens)
        assert length == max(sum(takewhile(bool, map(eq, tokens, other))) for other in known)
        assert len(pages) == -(-length // 32)
        for index, page in enumerate(pages):
            stop = min(32 * index + 32, length)
            assert contents[page][:stop] == tokens[:stop]
        new_pages = list(range(10 * number, 10 * number + 10))
        tree.insert(tokens, new_pages)
        contents |= dict.fromkeys(new_pages, tokens)
        known.append(tokens)


@pytest.mark.parametrize("ahead", [False, True], ids=["plain", "ahead"])
def test_the_next_turn_computes_only_its_new_tokens(folder, ahead, monkeypatch):
    engine, (question, more) = load_on_cpu(folder, ahead=ahead), prompts_of(70, 16)
    [first] = engine.generate([question], **OPTIONS)
    steps, turn = record_steps(engine, monkeypatch), question + first.token_ids + more
    [second] = engine.generate([turn], **OPTIONS)
    assert (first.sequence.reused, second.sequence.reused) == (0, 75)
    assert spans_of(steps) == [(75, 17)]
    assert second.token_ids == load_on_cpu(folder).generate([turn], **OPTIONS)[0].token_ids
    assert reused(engine, question) == 69
    assert_idle(engine)


def test_a_page_is_reused_only_after_the_same_tokens(folder):
    engine, (one, two, ending) = load_on_cpu(folder), prompts_of(32, 32, 40)
    assert [reused(engine, prompt) for prompt in (one + ending, two + ending, ending)] == [0, 0, 0]


def test_running_requests_share_pages(folder):
    engine, (system, *questions) = (
        load_on_cpu(folder, context=96, cache_tokens=32 * 7, token_budget=69),
        prompts_of(64, 5, 5, 5),
    )
    answers = [engine.add(system + question, **OPTIONS) for question in questions]
    engine.step(), engine.step()
    assert engine.core.stats() == (3, 0, 2 + 3, 7)
    assert [done.sequence.reused for done in answers] == [0, 64, 64]


def test_the_least_recently_used_goes_first_and_from_its_end(folder):
    engine, (old, older, new) = load_on_cpu(folder, context=96, cache_tokens=32 * 6), prompts_of(59, 59, 91)
    for prompt in old, older, old, new:
        reused(engine, prompt)
    assert [engine.core.scheduler.cache.tree.match(prompt)[1] for prompt in (old, older, new)] == [59, 32, 91]


def test_idle_pages_are_bounded(folder):
    engine = load_on_cpu(folder)
    shrink_cache(engine, max_idle=4)
    pool = engine.core.scheduler.cache.pool
    for prompt in prompts_of(*[40] * 12):
        reused(engine, prompt)
    assert pool.size - len(pool.blank) <= 4 + 2


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_salts_share_no_cache_and_counts_are_whole_pages(tmp_path, family):
    engine, prompts = load_on_cpu(write_checkpoint(tmp_path, family)), prompts_of(100)
    counts = [
        engine.generate(prompts, max_tokens=1, cache_salt=salt)[0].sequence.cached_tokens
        for salt in [None, "", "a"] * 2
    ]
    assert counts[:3] == [0, 0, 0]
    assert counts[3] == counts[4] == counts[5] in (64, 96)
