import random
from collections import Counter
from types import SimpleNamespace

from tests.checkpoints import VOCABULARY
from warpsmith.engine import load
from warpsmith.engine.chains import Chains
from warpsmith.ops.attention import PAGE_TOKENS


class EagerGraphs:
    """Graphs' interface, with its trial run, for the CPU."""

    def __init__(self):
        self.captured = {}

    def capture(self, key, work):
        work()
        self.captured[key] = SimpleNamespace(replay=work)


def load_on_cpu(folder, *, ahead=False, **options):
    """With `ahead`, it pads its batches, captures them and launches each step early, as on a GPU."""
    engine = load(folder, device="cpu", **options)
    if ahead:
        engine._runs_ahead, engine._runner.buckets = True, (1, 2, 4, 8, 128)
        engine._runner._graphs = EagerGraphs()
    return engine


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def chain_prefills(engine):
    """Send short chunks through graphs, as a warm-up on a GPU does."""
    runner = engine._runner
    runner._chains = Chains(
        runner._decoder, runner._cache, runner._graphs or EagerGraphs(), runner._page_table.shape[1]
    )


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
        elif roll > 0.98 and engine._live:
            engine.abort(generator.choice(list(engine._live.values())))
        else:
            for done in engine.step():
                reported.setdefault(done, []).append(done.token_ids[-1])
        assert_accounted_for(engine)
    assert_idle(engine)
    assert all(reported.get(done, []) == done.token_ids for done in requests)
    return requests


def assert_idle(engine):
    scheduler = engine._scheduler
    assert engine._usage() == (0, 0, 0, scheduler.pool.size)
    assert not engine._live
    assert_accounted_for(engine)


def assert_accounted_for(engine):
    """Every page and slot is blank, idle or held, and none that a sequence will still write can be read by another."""
    pool, states = engine._scheduler.pool, engine._scheduler.states
    if states:
        slots = [sequence.slot for sequence in engine._scheduler.running]
        assert sorted([*slots, *states._blank, *states._idle.values()]) == list(range(states.size))
    held = Counter(page for sequence in engine._live for page in sequence.pages)
    assert sorted([*held, *pool._blank, *pool._idle]) == list(range(pool.size))
    assert pool._holders == [held[page] for page in range(pool.size)]
    for sequence in engine._live:
        assert all(
            held[page] == 1 and page not in pool._tree for page in sequence.pages[sequence.cached // PAGE_TOKENS :]
        )
