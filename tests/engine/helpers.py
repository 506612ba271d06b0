import random

from tests.checkpoints import VOCABULARY
from warpsmith.engine import load


def load_on_cpu(folder, *, ahead=False, **options):
    """With `ahead`, it launches each decode step early and pads its batches, as it does on a GPU."""
    engine = load(folder, device="cpu", **options)
    if ahead:
        engine._runs_ahead, engine._runner.buckets = True, (1, 2, 4, 8, 128)
    return engine


def prompts_of(*lengths, seed=0):
    generator = random.Random(seed)
    return [[generator.randrange(3, VOCABULARY) for _ in range(length)] for length in lengths]


def assert_idle(engine):
    scheduler = engine._scheduler
    assert not engine._live
    assert not scheduler.running
    assert not scheduler.waiting
    assert sorted(scheduler.pool._free) == list(range(scheduler.pool.size))
