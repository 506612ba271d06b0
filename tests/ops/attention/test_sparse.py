"""The kernels of sparse attention, against its reference. tests/model/test_qwen4.py holds that to transformers."""

from dataclasses import replace

import pytest
import torch

from tests.ops.compare import assert_rows_close, normal
from tests.ops.delta.layers import integers
from warpsmith import jit
from warpsmith.ops.attention import Heads, Rope, SelfAttention, sparse
from warpsmith.ops.attention.sparse import Indexer, IndexShape, SparseCache, attend_sparse, launch, reference
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span, pages_for
from warpsmith.ops.norm import Norm

BF16, F32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn
HEADS, INDEX = Heads(4, 2, 64, gated=True), IndexShape(heads=8, head_dim=32, group_size=4, top_groups=3)
FULL_SIZE = Heads(24, 2, 256, gated=True), IndexShape(4, 128, 4, 512)
slow, gpu = pytest.mark.slow, pytest.mark.gpu


def random_layer(heads, shape, context, device):
    def norm(width, seed):
        return Norm(1 + normal(width, deviation=0.2, dtype=F32, seed=seed).to(device), 0.1)

    angles = normal(context, heads.head_dim // 8, deviation=3, dtype=F32)
    rope, scales = Rope(torch.stack([angles.cos(), angles.sin()], 2).to(device)), torch.tensor([[0.5], [2.0]])
    norms = norm(heads.head_dim, 0), norm(heads.head_dim, 1)
    scales = (scales * torch.arange(1, heads.key_value + 1)).to(device)
    layer = SelfAttention(heads, heads.head_dim**-0.5, rope, *norms, cache_scales=scales)
    return layer, Indexer(shape, norm(shape.head_dim, 2), norm(shape.head_dim, 3))


def random_cache(heads, shape, pages, kv_dtype=BF16):
    """The groups' keys are small integers, so that scores can be exact, and are often equal."""
    kv = (normal(pages, heads.key_value, PAGE_TOKENS, heads.head_dim, seed=seed).to(kv_dtype) for seed in (0, 1))
    return SparseCache(*kv, *(normal(pages, *page).round() for page in shape.page_shapes))


def batches(spans, width, device):
    """The same batch on the CPU and on the device: with a `width`, of decode rows; and otherwise a padded prefill."""
    pages = pages_for(max(span.stop for span in spans))
    table = torch.randperm(len(spans) * pages, generator=torch.Generator().manual_seed(0)).int().view(-1, pages)
    for each in "cpu", device:
        if width:
            positions = [at if at < span.stop else -1 for span in spans for at in range(span.start, span.start + width)]
            yield ForwardBatch(integers(positions, each), table.to(each), width=width, first_key=int(width == 1))
        else:
            batch = ForwardBatch.of_spans(spans, table.to(each))
            yield replace(batch, positions=torch.cat([batch.positions, integers([-1, -1], each)]), spans=None)


DECODE = (Span(1298, 1), Span(14, 1), Span(15, 1), Span(0, 0), Span(2, 1)), 1
DRAFTS = (Span(30, 4), Span(13, 3), Span(0, 0)), 4
PREFILL = (Span(601, 37), Span(0, 0), Span(0, 35), Span(70, 1)), None
LONG = (Span(131070, 4), Span(2049, 4), Span(4100, 2)), 4


@pytest.mark.parametrize(
    ("heads", "shape", "kv_dtype", "rows"),
    [
        *((HEADS, INDEX, BF16, rows) for rows in (DECODE, DRAFTS, PREFILL)),
        pytest.param(Heads(3, 1, 64), IndexShape(3, 136, 2, 300), FP8, DECODE, marks=slow),
        pytest.param(HEADS, INDEX._replace(top_groups=5, group_size=1), BF16, ((Span(20000, 2),), None), marks=slow),
        pytest.param(HEADS, INDEX, BF16, DRAFTS, marks=[slow, pytest.mark.portable]),
        *(pytest.param(*FULL_SIZE, kv_dtype, LONG, marks=gpu) for kv_dtype in (BF16, FP8)),
        pytest.param(*FULL_SIZE, BF16, ((Span(9000, 70), Span(2040, 20)), None), marks=gpu),
    ],
)
def test_each_stage(device, heads, shape, kv_dtype, rows):
    (ours, theirs), kernels = reversed(list(batches(*rows, device))), jit.gpu_for(device)
    layers = [random_layer(heads, shape, ours.context, each) for each in (device, "cpu")]
    expected_cache = random_cache(heads, shape, ours.page_table.numel(), kv_dtype)
    cache, real = SparseCache(*(x.to(device, copy=True) for x in expected_cache)), theirs.positions >= 0
    projected, every_row = normal(len(real), heads.total * heads.head_dim + shape.columns), range(len(real))

    whole = normal(len(real), shape.heads, shape.head_dim).round()
    chosen = launch.choose(kernels, whole.to(device), shape, cache, ours, every_row)
    expected_chosen = reference.choose(whole, shape, expected_cache, theirs, every_row)
    torch.testing.assert_close(chosen, expected_chosen, check_device=False)

    queries = launch.index_and_append(kernels, projected.to(device), *layers[0], cache, ours)
    expected_queries = reference.index_and_append(projected, *layers[1], expected_cache, theirs)
    for actual, expected in zip(queries, expected_queries, strict=True):
        assert_rows_close(actual.cpu()[real], expected[real])
    for actual, expected in zip(cache, expected_cache, strict=True):
        assert_rows_close(actual.float(), expected.float(), 16 if actual.dtype == FP8 else 1, BF16)

    output = launch.attend_chosen(kernels, queries[0], projected.to(device), layers[0][0], shape, cache, chosen)
    on_cpu = SparseCache(*(x.cpu() for x in cache))
    expected = reference.attend_chosen(queries[0].cpu(), projected, layers[1][0], shape, on_cpu, expected_chosen)
    assert_rows_close(output, expected, roundings=2)


def test_of_equal_scores_the_earliest_groups_win(device):
    table = integers(range(40), device)[None]
    batch, cache = ForwardBatch(integers([1201], device), table), random_cache(HEADS, INDEX, 40)
    cache.group_keys.zero_()[20, 3] = 1
    queries, cache = torch.ones(1, 8, 32, dtype=BF16, device=device), SparseCache(*(x.to(device) for x in cache))
    chosen = launch.choose(jit.gpu_for(device), queries, INDEX, cache, batch, range(1))
    assert (chosen.table.tolist(), chosen.lengths.tolist()) == ([[0, 1, 20 * 16 + 3, 37 * 16 + 4]], [14])


@pytest.mark.parametrize("rows", [DRAFTS, PREFILL])
def test_rounds_that_bound_the_scores_change_no_bit(device, launches, monkeypatch, rows):
    _, batch = batches(*rows, device)
    projected = normal(len(batch.positions), HEADS.total * HEADS.head_dim + INDEX.columns).to(device)
    cache = SparseCache(*(x.to(device) for x in random_cache(HEADS, INDEX, batch.page_table.numel())))
    arguments = projected, *random_layer(HEADS, INDEX, batch.context, device), cache, batch
    whole = attend_sparse(*arguments)
    assert launches == ["index_and_append", "index_scores", "top_groups", "decode_attention"]
    monkeypatch.setattr(sparse, "MAX_SCORES", (5 if batch.width > 1 else 27) * batch.context // INDEX.group_size)
    assert torch.equal(attend_sparse(*arguments), whole)
    assert launches.count("top_groups") == 4
