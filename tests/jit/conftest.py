import pytest


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty kernel cache."""
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
