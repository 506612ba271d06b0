import pytest

from warpsmith.optimizer import job, worker_pool


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    for module, name in ((job, "_TICK_SECONDS"), (worker_pool, "_IDLE_SECONDS"), (worker_pool, "_FIRST_PAUSE")):
        monkeypatch.setattr(module, name, 0.01)
