import functools
import os

import pytest

from tests.selfcheck.cards import card


@pytest.fixture
def unverified(tmp_path, monkeypatch):
    """Makes cards as `cards.card` does. They have no verdicts yet, but share the kernels that other tests compiled."""
    kernels = os.environ["WARPSMITH_CACHE"]
    monkeypatch.setenv("WARPSMITH_CACHE", str(tmp_path / "cache"))
    return functools.partial(card, tmp_path / "sources", kernels)
