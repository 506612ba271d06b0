"""The two kernels for many queries. Each form of call is a build of its own, so the tests share a few."""

import functools
import random

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from tests.ops.attention.calls import BF16, FP8, FP16, Sequences, exact
from tests.ops.compare import misaligned, row_errors
from warpsmith.ops.attention import dispatch

SINKS = torch.tensor([-1.0, 5.0, -torch.inf, 0.5])
MASKS = [{}, {"causal": True, "sinks": SINKS}, {"causal": True, "window": 37, "scale": 0.3}]
SLOW = pytest.mark.slow

both_kernels = pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("prefill_attention", marks=pytest.mark.restricted),
        pytest.param("hopper_attention", marks=pytest.mark.hopper),
    ],
)


@pytest.fixture
def make(device, kernel):
    return functools.partial(Sequences.random, device=device)


def switch(monkeypatch, **changes):
    rule = dispatch.select
    monkeypatch.setattr(dispatch, "select", lambda *arguments: rule(*arguments)._replace(**changes))


@both_kernels
@pytest.mark.parametrize("options", MASKS, ids=["all", "causal", "window"])
def test_padded_sequences(make, options):
    """More keys than queries, fewer, and none. The slots around them hold NaN."""
    batch = make([(100, 400), (100, 30), (100, 0)])
    batch.check(batch.stacked_queries() | batch.padded_keys([5, 130, 2]), **options)


@both_kernels
def test_packed_sequences(make):
    batch = make([(97, 290), (0, 5), (1, 140), (3, 0), (64, 64)])
    batch.check(batch.packed_queries() | batch.packed_keys(), causal=True, sinks=SINKS)


@both_kernels
def test_tokens_outside_every_sequence_give_zeros(make, device):
    q, k, v = (x.to(device).transpose(0, 1) for x in make([(150, 150)]).each[0])
    output = ws.attention(q, k, v, q_starts=torch.tensor([3, 20], device=device))
    assert output[3:20].equal(ws.attention(*(x[3:20] for x in (q, k, v)), q_starts=torch.tensor([0, 17]).to(device)))
    assert not output[:3].any()
    assert not output[20:].any()


@both_kernels
def test_views_give_the_bits_of_their_copies(make, device):
    q, k, v = (x.to(device)[None] for x in make([(20, 140)]).each[0])
    expected = ws.attention(q, k, v, causal=True)
    for view in (
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x, x], 3)[..., 64:],
        lambda x: x.mT.contiguous().mT,
        misaligned,
    ):
        assert ws.attention(view(q), view(k), view(v), causal=True).equal(expected)
    shared = ws.attention(*(x.expand(2, -1, -1, -1) for x in (q, k, v)), causal=True)
    assert shared.equal(expected.expand_as(shared))


@both_kernels
def test_extreme_scores(make):
    make([(9, 200)], deviation=8).check(causal=True, roundings=2)
    make([(9, 200)]).check(causal=True, scale=0)
    make([(9, 20)]).check(sinks=torch.tensor([60.0, -300.0, 1.0, 0.0]))


@both_kernels
def test_a_nan_reaches_only_the_rows_that_see_it(make):
    batch = make([(9, 9)])
    batch.each[0][1][1, 5, 0] = torch.nan
    [(output, _)] = batch.attend(batch.stacked_queries() | batch.stacked_keys(), causal=True)
    assert output[2:, 5:].isnan().all()
    assert output.isnan().sum() == output[2:, 5:].numel()


@both_kernels
@pytest.mark.parametrize("bad", [-1.0, torch.nan])
def test_a_bad_scale_in_a_tensor_gives_nan_in_its_heads(make, bad):
    batch = make([(9, 9)])
    layout = batch.stacked_queries() | batch.stacked_keys()
    [(expected, _)] = batch.attend(layout, causal=True)
    for name, scales, heads in ("q_scale", [1, 1, 1, bad], 3), ("k_scale", [1, bad], 2):
        [(output, _)] = batch.attend(layout, causal=True, **{name: torch.tensor(scales)})
        assert output[:heads].equal(expected[:heads])
        assert output[heads:].isnan().all()


@both_kernels
@pytest.mark.parametrize("deviation", [1, 2])
def test_its_error_is_that_of_pytorchs_flash_attention(make, device, deviation):
    batch = make([(64, 700)], deviation=deviation)
    [(ours, _)] = batch.attend(batch.stacked_queries() | batch.stacked_keys())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        theirs = F.scaled_dot_product_attention(*(x.to(device)[None] for x in batch.each[0]), enable_gqa=True)[0]
    ours, theirs = (row_errors(x, exact(*batch.each[0])[0]).square().mean().sqrt() for x in (ours, theirs))
    assert ours <= 1.1 * theirs


@both_kernels
@pytest.mark.parametrize("options", MASKS[1:], ids=["causal", "window"])
def test_an_fp8_cache_on_pages(make, options):
    batch = make([(45, 300), (2, 33), (0, 0)], heads=(6, 2), widths=(128, 128), dtypes=(BF16, FP8))
    options = options | {"k_scale": torch.tensor([0.5, 1.5]), "v_scale": torch.tensor([3.0, 0.01]), "sinks": None}
    batch.check(batch.packed_queries() | batch.paged_keys(32, [0, 40, 0], options.get("window")), **options)


@both_kernels
def test_wrong_indices_touch_nothing_outside_the_tensors(make):
    """The emulator checks every address."""
    batch = make([(5, 140), (2, 33)], heads=(6, 2), widths=(128, 128), dtypes=(BF16, FP8))
    layout = batch.packed_queries() | batch.paged_keys(32)
    layout |= {"page_table": layout["page_table"] * 10**3, "kv_lengths": torch.tensor([2**31 - 1, -(2**31)])}
    for starts in [0, 5, 7], [-9, 10**9, 3], [7, 0, 7]:
        arguments = {name: x.to(batch.device) for name, x in (layout | {"q_starts": torch.tensor(starts)}).items()}
        assert ws.attention(**arguments).shape == (7, 6, 128)


def fp8_allowance(kernel):
    """Hopper's kernel rounds the weights to E4M3, whose rounding is 16 times that of BF16."""
    return 16 if kernel == "hopper_attention" else 1.5


@both_kernels
def test_fp8_throughout(make, kernel):
    batch = make([(70, 400), (70, 20)], widths=(128, 128), dtypes=(FP8, FP8))
    scales = {"q_scale": torch.tensor([0.5, 1.0, 2.0, 0.1]), "k_scale": 0.7, "v_scale": 3.0}
    layout = batch.stacked_queries() | batch.padded_keys([3, 0])
    batch.check(layout, fp8_allowance(kernel), causal=True, sinks=SINKS, **scales)


@both_kernels
@pytest.mark.parametrize(
    ("heads", "widths", "dtypes", "page_size"),
    [
        ((2, 2), (192, 128), (BF16, BF16), 0),
        pytest.param((2, 1), (256, 256), (FP16, FP16), 256, marks=SLOW),
        ((2, 1), (512, 512), (BF16, BF16), 32),
        pytest.param((2, 1), (328, 264), (FP16, FP16), 0, marks=SLOW),
        pytest.param((2, 1), (320, 272), (BF16, FP8), 32, marks=SLOW),
        pytest.param((2, 1), (64, 400), (FP8, FP8), 0, marks=SLOW),
        pytest.param((7, 1), (72, 40), (FP16, FP16), 3, marks=SLOW),
        pytest.param((2, 1), (80, 48), (FP16, FP8), 1, marks=SLOW),
        pytest.param((2, 1), (64, 64), (FP8, FP8), 48, marks=SLOW),
        pytest.param((1, 1), (256, 256), (FP8, FP8), 0, marks=SLOW),
    ],
    ids=str,
)
def test_other_heads_and_pages(make, kernel, heads, widths, dtypes, page_size):
    batch = make([(40, 290), (40, 17)], heads, widths, dtypes)
    keys = batch.paged_keys(page_size) if page_size else batch.padded_keys()
    batch.check(batch.stacked_queries() | keys, fp8_allowance(kernel) if dtypes[0] == FP8 else 1.5, causal=True)


@SLOW
@pytest.mark.parametrize("query_type", [FP16, FP8])
def test_the_widest_heads_in_fp8(device, query_type):
    batch = Sequences.random([(40, 90), (3, 17)], (2, 1), (512, 512), (query_type, FP8), device)
    batch.check(batch.packed_queries() | batch.paged_keys(32), causal=True, k_scale=0.5, v_scale=2.0)


@both_kernels
def test_the_polynomial_and_the_skipped_rescale(make, monkeypatch):
    """The scores climb with the keys: in some rows by less than the rescale threshold, and in others by far more."""
    batch = make([(40, 390)])
    q, k, _ = batch.each[0]
    q[..., 0], k[..., 0] = torch.linspace(-4, 40, 40), torch.linspace(0, 8, 390)
    layout = batch.stacked_queries() | batch.stacked_keys()
    [(usual, _)] = batch.attend(layout, causal=True)
    switch(monkeypatch, polynomial=5, rescale_threshold=8, overlap=False)
    batch.check(layout, causal=True)
    assert not batch.attend(layout, causal=True)[0][0].equal(usual)


@SLOW
@both_kernels
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(make, seed):
    choose = random.Random(seed)
    lengths = [0, 1, 31, 32, 33, 63, 64, 65, 95, 96, 97, 127, 128, 129, 256, 257]
    batch = make([(choose.choice(lengths[:11]), choose.choice(lengths)) for _ in range(3)] + [(1, 1)])
    options = choose.choice([{}, {"causal": True}, {"causal": True, "window": choose.choice(lengths[1:])}])
    keys = batch.padded_keys([choose.choice(lengths) for _ in batch.each]) if seed % 2 else batch.packed_keys()
    batch.check(batch.packed_queries() | keys, **options)


@pytest.mark.portable
def test_without_matrix_units_it_says_what_it_does(device):
    ws.route(torch.zeros(1, 8, device=device), 2)
    with pytest.warns(UserWarning, match="no tensor cores"):
        Sequences.random([(9, 20)], device=device).check(causal=True)
