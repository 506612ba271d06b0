import random
from types import SimpleNamespace

from tests.checkpoints import VOCABULARY
from warpsmith.engine import load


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


def assert_idle(engine):
    scheduler = engine._scheduler
    assert not engine._live
    assert not scheduler.running
    assert not scheduler.waiting
    assert sorted(scheduler.pool._free) == list(range(scheduler.pool.size))
