import random
from collections import Counter
from dataclasses import replace

import torch

from tests.checkpoints import VOCABULARY
from warpsmith.chat import Engine
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine.cache import CacheManager
from warpsmith.engine.cache.windows import NO_PAGE
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.loading import assemble
from warpsmith.engine.speculate.options import check_speculation
from warpsmith.ops.batch import PAGE_TOKENS

# As on a GPU, with few buckets.
AHEAD = EngineConfig(
    overlap=True, decode_buckets=(1, 2, 4, 8), prefill_buckets=(8, 24), mixed_buckets=(4, 128), bucket_prompts=3
)


def load_engine(
    folder,
    device,
    *,
    ahead=True,
    context=None,
    cache_tokens=None,
    quantize=None,
    cap=None,
    speculate="off",
    drafts=None,
    draft_model=None,
    **settings,
):
    """With `ahead`, it pads its batches and launches each step early. `settings` are fields of `EngineConfig`."""
    device = torch.device(device)
    if "token_budget" in settings:
        settings.setdefault("streaming_budget", settings["token_budget"])
    config = replace(AHEAD if ahead else EngineConfig.for_device(device), **settings)
    checkpoint = open_checkpoint(folder)
    core = assemble(
        checkpoint,
        device,
        context,
        cache_tokens,
        quantize,
        gpu_memory=cap,
        config=config,
        speculation=check_speculation(speculate, drafts, draft_model),
        draft=draft_model and open_checkpoint(draft_model),
    )
    return Engine(core, checkpoint.tokenizer)


def load_on_cpu(folder, *, ahead=False, **options):
    return load_engine(folder, "cpu", ahead=ahead, **options)


def shrink_cache(engine, max_idle=99, **counts):
    """Lets the scheduler use only so many `slots` or `window_pages`."""
    scheduler = engine.core.scheduler
    size, window = (
        scheduler.cache.size._replace(**counts),
        max(spec.window for spec in engine.core.runner.decoder.cache_specs),
    )
    scheduler.cache = CacheManager(size, type(size)(max_idle, max_idle, max_idle), window)


def record_steps(engine, monkeypatch):
    """A list that gets each step as it is launched."""
    steps, run = [], engine.core.runner.run
    monkeypatch.setattr(engine.core.runner, "run", lambda step: steps.append(step) or run(step))
    return steps


def spans_of(steps):
    return [span for step in steps for _, span in step.prefills]


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def random_traffic(engine, generator, count, samplings, lengths, longest_prompt=95):
    """Add, abort and step at random. Most prompts start as an earlier request did, or go on from its answer."""
    requests, reported = {}, {}
    while len(requests) < count or not all(done.finish_reason for done in requests):
        roll = generator.random()
        if roll < 0.15 and len(requests) < count:
            histories = [prompt + done.token_ids for done, (prompt, _) in requests.items()] or prompts_of(40)
            kept = generator.choice(histories[-2:])[: generator.choice([0, 20, 32, 33, 45, 64, None, None])]
            [new] = prompts_of(generator.choice([0, 0, 1, 2, 9, 12, 31, 32, 95]), seed=roll)
            prompt = (kept + new)[:longest_prompt] or [3]
            options = generator.choice(samplings) | {
                "max_tokens": generator.choice(lengths),
                "ignore_eos": generator.random() < 0.7,
                "seed": len(requests),
            }
            requests[engine.add(prompt, **options)] = prompt, options
        elif roll > 0.98 and (live := [done for done in requests if not done.finish_reason]):
            engine.abort(generator.choice(live))
        else:
            for done in engine.step():
                reported.setdefault(done, []).append(done.token_ids[-1])
        assert_accounted_for(engine)
    assert_idle(engine)
    assert all(reported.get(done, []) == done.token_ids for done in requests)
    return requests


def assert_idle(engine):
    assert engine.core.stats()[:3] == (0, 0, 0)
    assert_accounted_for(engine)


def assert_accounted_for(engine):
    """Every page and slot is blank, idle or held, and none that a sequence will still write can be read by another."""
    cache, running = engine.core.scheduler.cache, engine.core.scheduler.running
    if states := cache.states:
        slots = [sequence.slot for sequence in running]
        assert sorted([*slots, *states.blank, *states.idle.values()]) == list(range(states.size))
    for table, pool in enumerate([cache.pool, cache.windows.pool] if cache.windows else [cache.pool]):
        tables = [(sequence.pages, sequence.window_pages)[table] for sequence in running]
        held = Counter(page for pages in tables for page in pages if page != NO_PAGE)
        assert sorted([*held, *pool.blank, *pool.idle]) == list(range(pool.size))
        assert pool.ref_counts == [held[page] for page in range(pool.size)]
        for sequence, pages in zip(running, tables, strict=True):
            for page in pages[sequence.cached // PAGE_TOKENS :]:
                assert held[page] == 1
                assert table or page not in cache.tree
