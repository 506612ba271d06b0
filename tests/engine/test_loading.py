import psutil
import pytest

from tests.checkpoints import edit_json, write_checkpoint
from warpsmith.engine import capacity, load, loading
from warpsmith.errors import ArgumentError, CapacityError
from warpsmith.ops.attention import PAGE_TOKENS

PAGE = 10**6


def plan(context=None, cache_tokens=None, *, room):
    free = 10**10 + 10**9 + room * PAGE
    return capacity.plan(
        context, cache_tokens, longest=100 * PAGE_TOKENS, weights=10**10, working=10**9, page=PAGE, free=free
    )


def test_defaults_are_what_fits():
    assert plan(room=1000) == (100 * PAGE_TOKENS, 900)
    assert plan(room=50) == (45 * PAGE_TOKENS, 45)
    assert plan(50 * PAGE_TOKENS, room=50) == (50 * PAGE_TOKENS, 50)
    assert plan(PAGE_TOKENS, room=1000) == (PAGE_TOKENS, 128)
    assert plan(None, PAGE_TOKENS + 1, room=1000) == (PAGE_TOKENS + 1, 2)


@pytest.mark.parametrize("name", ["context", "cache_tokens"])
def test_a_cache_that_cannot_fit_is_told_the_most_that_does(name):
    with pytest.raises(CapacityError, match=f"{name} is 3000, .* at most {50 * PAGE_TOKENS}"):
        plan(**{name: 3000}, room=50)


def test_a_model_that_cannot_fit_is_refused_before_it_loads(tmp_path, monkeypatch):
    edit_json(write_checkpoint(tmp_path) / "config.json", vocab_size=2**30, hidden_size=4096)
    monkeypatch.delattr(loading, "load_decoder")
    with pytest.raises(CapacityError, match=r"needs \d+\.\d\d GB for its weights .* GB is free"):
        load(tmp_path, random_weights=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 0}, "context is 0"),
        ({"cache_tokens": 1.5}, "cache_tokens is 1.5"),
        ({"context": 513}, "context is 513; it should be at most the model's own, 512"),
        ({"context": 64, "cache_tokens": 63}, "cache_tokens is 63; it should be at least the context, 64"),
    ],
)
def test_bad_sizes_are_named(folder, options, message):
    with pytest.raises(ArgumentError, match=message):
        load(folder, **options)


def test_the_cpu_commits_only_the_cache_that_it_uses(folder):
    load(folder, device="cpu", cache_tokens=64).generate(["warm"], max_tokens=2)
    before = psutil.Process().memory_info().rss
    engine = load(folder, device="cpu", cache_tokens=500_000)  # 1 GB
    engine.generate(["Hello"], max_tokens=40)
    assert psutil.Process().memory_info().rss - before < 100e6
