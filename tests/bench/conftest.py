import pytest

from warpsmith.measure import cache, ceilings


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    """Outgrowing a real cache takes seconds, and these tests assert nothing about speed."""
    for module in (cache, ceilings):
        monkeypatch.setattr(module, "cache_bytes", lambda device: 1 << 16)
    yield
    ceilings.read_bandwidth.cache_clear()
