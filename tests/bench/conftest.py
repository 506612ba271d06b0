import pytest

from warpsmith import measure
from warpsmith.bench import dequant
from warpsmith.measure import cache, ceilings


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Outgrowing a real cache takes seconds, and these tests assert nothing about speed."""
    for module in (cache, ceilings, measure):
        monkeypatch.setattr(module, "cache_bytes", lambda device: 1 << 16)
    yield
    ceilings.read_bandwidth.cache_clear()
    dequant.copy_bandwidth.cache_clear()
