import psutil
import pytest
import torch

from tests.checkpoints import edit_json, write_checkpoint
from tests.ops.compare import row_errors
from warpsmith.chat import load
from warpsmith.engine import loading
from warpsmith.engine.memory_plan import CacheCosts, Needs
from warpsmith.errors import ArgumentError, CapacityError
from warpsmith.ops.batch import PAGE_TOKENS

PAGE = 10**6


def plan(context=None, cache_tokens=None, *, room):
    free = 10**10 + 10**9 + room * PAGE
    made = Needs(context, cache_tokens, 100 * PAGE_TOKENS, 10**10, 10**9, free, CacheCosts(PAGE)).fit()
    return made.context, made.cache.pages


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


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_an_fp8_cache_takes_a_byte_a_value_and_barely_moves_the_logits(family, tmp_path):
    every_expert = {"num_experts_per_tok": 6, "topk_group": 3}  # so that rounding cannot change the routing
    folder = write_checkpoint(tmp_path, family, **every_expert)
    exact, rounded = (load(folder, device="cpu", context=64, kv_cache=kind) for kind in ("auto", "FP8"))
    assert {tensor.itemsize for layer in rounded.core.runner.cache for tensor in layer} == {1}
    prompt = list(range(40))
    assert 0 < row_errors(rounded.logits(prompt), exact.logits(prompt)).max() < torch.finfo(torch.float8_e4m3fn).eps
    first, again = (rounded.generate([prompt], max_tokens=4)[0] for _ in range(2))
    assert (again.token_ids, again.sequence.reused > PAGE_TOKENS) == (first.token_ids, True)


@pytest.mark.parametrize("kv_cache", ["q8_0", 8, ""])
def test_an_unknown_kind_of_cache_is_refused_before_the_model_is_sought(kv_cache):
    with pytest.raises(ArgumentError, match=f"kv_cache is {kv_cache!r}; it should be one of auto, fp8"):
        load("no/such/folder", kv_cache=kv_cache)
