"""`ws.attention` with one query a sequence, which the decode kernel computes."""

import random

import pytest
import torch

import warpsmith as ws
from tests.ops.attention.calls import BF16, FP8, FP16, Sequences
from tests.ops.compare import misaligned
from warpsmith.ops.attention import decode, dispatch
from warpsmith.ops.attention.select import DecodeConfig

LENGTHS = [0, 1, 15, 16, 17, 64, 65, 97, 352, 700]
SMALL_CONFIG = DecodeConfig(
    heads=2, warps=2, keys_per_warp=32, min_blocks_per_sm=1, max_splits=19, split_kv_threshold=64
)


@pytest.fixture
def make(device, monkeypatch):
    """Sequences for tiles so small that a few hundred keys take many rounds and many splits."""
    monkeypatch.setattr(dispatch, "select", lambda *_: SMALL_CONFIG)
    return lambda lengths, **sizes: Sequences.random([(1, keys) for keys in lengths], device=device, **sizes)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "window": 100}, {"sinks": torch.tensor([5.0, -torch.inf, 0, 30])}], ids=str
)
def test_padded_and_paged_sequences(make, options):
    """With sinks, the splits must count each once. Pages of 5 cut across the tiles."""
    each, starts = make(LENGTHS), [3, 0, 1, 16, 40, 0, 0, 31, 5, 0]
    for keys in each.padded_keys(starts), each.paged_keys(5, starts, options.get("window")):
        each.check(each.stacked_queries() | keys, **options)


def test_nothing_past_the_last_slot_is_read(make):
    make([77]).check()
    make([0, 0]).check()


def test_wrong_indices_touch_nothing_outside_the_tensors(make):
    each = make([70, 70])
    layout = each.stacked_queries() | each.paged_keys(5)
    expected = each.attend(layout)[0]
    layout["page_table"][1, :3] = torch.tensor([-1, 2**31 - 1, len(layout["k"])])
    layout["kv_lengths"][1] = 2**31 - 1
    layout["kv_starts"] = torch.tensor([-(2**31), 0], dtype=torch.int32)
    assert all(map(torch.equal, each.attend(layout)[0], expected))


def test_views_give_the_bits_of_their_copies(make, device):
    each = make([130, 130])
    q, k, v = (x.to(device) for x in (each.stacked_queries() | each.stacked_keys()).values())
    expected = ws.attention(q, k, v)
    fused = torch.cat([k, v], 3).transpose(1, 2).contiguous().transpose(1, 2)  # slots first, and keys beside values
    assert torch.equal(ws.attention(q.transpose(0, 1).contiguous().transpose(0, 1), *fused.chunk(2, 3)), expected)
    assert torch.equal(ws.attention(*map(misaligned, (q, k, v))), expected)
    assert torch.equal(ws.attention(q[:1].expand_as(q), k[:1].expand_as(k), v[:1].expand_as(v))[1], expected[0])


def test_more_sequences_than_a_grid_has_rows(make, monkeypatch):
    monkeypatch.setattr(decode, "MAX_SEQUENCES", 2)
    each = make([3, 90, 0, 17, 40])
    for keys in each.padded_keys([1, 0, 2, 0, 9]), each.paged_keys(5):
        each.check(each.stacked_queries() | keys)


def test_fp8_with_a_scale_for_each_head(make):
    each = make([5, 200], heads=(6, 2), widths=(80, 48), dtypes=(FP8, FP8))
    scales = {
        "q_scale": torch.linspace(0.5, 2, 6),
        "k_scale": torch.tensor([0.3, 1.1]),
        "v_scale": torch.tensor([7, 0.1]),
    }
    each.check(each.stacked_queries() | each.paged_keys(16), sinks=torch.arange(6.0), **scales)


@pytest.mark.parametrize(
    ("heads", "widths", "dtypes"),
    [
        ((8, 1), (128, 128), (BF16, BF16)),
        pytest.param((2, 2), (192, 128), (FP16, FP16), marks=pytest.mark.slow),
        pytest.param((8, 1), (512, 512), (BF16, BF16), marks=pytest.mark.slow),
        pytest.param((2, 1), (336, 64), (FP16, FP8), marks=pytest.mark.slow),
        pytest.param((2, 1), (64, 400), (FP16, FP16), marks=pytest.mark.slow),
        pytest.param((11, 1), (64, 256), (BF16, FP8), marks=pytest.mark.slow),
    ],
)
def test_the_tiles_that_the_rule_chooses(device, heads, widths, dtypes):
    Sequences.random([(1, 900)], heads, widths, dtypes, device).check()


@pytest.mark.parametrize("seed", range(4))
def test_random_calls(make, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(dispatch, "select", lambda *_: SMALL_CONFIG._replace(max_splits=1 + seed))
    each, window = make([draw.randrange(300) for _ in range(4)], deviation=2.0), draw.choice([None, 1, 33, 150])
    starts = [draw.randrange(40) for _ in range(4)]
    keys = each.paged_keys(5, starts, window) if seed % 2 else each.padded_keys(starts)
    each.check(each.stacked_queries() | keys, causal=True, window=window, scale=draw.random())
