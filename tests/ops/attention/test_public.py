"""`ws.attention` on the CPU: its meaning, its checks, and tracing."""

import pytest
import torch
import torch.nn.functional as F

import warpsmith as ws
from tests.ops.attention.calls import BF16, FP8, Sequences
from tests.ops.compare import normal
from warpsmith.ops.attention import reference

SINKS = torch.tensor([-1.0, 4.0, -torch.inf, 0.5])
MASKS = [{}, {"causal": True}, {"causal": True, "window": 4, "sinks": SINKS}, {"sinks": SINKS, "scale": 0.3}]
RAGGED = [(5, 19), (0, 4), (9, 3), (2, 0), (1, 30)]


def inputs(dtype=torch.float32):
    return {"q": normal(2, 4, 5, 16, dtype=dtype)} | {
        name: normal(2, 2, 7, 16, dtype=dtype, seed=seed) for seed, name in enumerate("kv")
    }


def indices(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("causal", [False, True])
def test_it_is_pytorchs_attention(causal):
    q, k, v = (normal(2, heads, 9, 12, dtype=torch.float64, seed=seed) for seed, heads in enumerate((6, 2, 2)))
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    torch.testing.assert_close(ws.attention(q, k, v, causal=causal), expected, atol=1e-12, rtol=0)


@pytest.mark.parametrize("options", MASKS, ids=lambda options: "-".join(options))
def test_every_layout_in_bands_of_queries(options, monkeypatch):
    monkeypatch.setattr(reference, "MAX_SCORES", 160)
    batch = Sequences.random([(6, 11), (6, 2), (6, 0)], widths=(24, 16))
    batch.check(batch.stacked_queries() | batch.padded_keys([3, 0, 2]), 1, **options)
    batch = Sequences.random(RAGGED, widths=(24, 16))
    for keys in batch.padded_keys(), batch.packed_keys(), batch.paged_keys(3, [0, 1, 7, 0, 4], options.get("window")):
        batch.check(batch.packed_queries() | keys, 1, **options)


@pytest.mark.parametrize("options", MASKS[:3], ids=lambda options: "-".join(options))
def test_the_output_is_the_same_without_the_lse_and_on_strided_pages(options):
    batch = Sequences.random(RAGGED, dtypes=(torch.float32, torch.float32))
    options = options | {"sinks": None}
    layout = batch.packed_queries() | batch.paged_keys(3, window=options.get("window"))
    expected, _ = ws.attention(**layout, **options, return_lse=True)
    torch.testing.assert_close(ws.attention(**layout, **options), expected)
    strided = {name: layout[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "kv"}
    torch.testing.assert_close(ws.attention(**layout | strided, **options), expected)


def test_packed_keys_share_the_starts_of_the_queries_unless_they_have_their_own():
    batch = Sequences.random([(3, 3), (8, 8)])
    batch.check(batch.packed_queries() | batch.packed_keys() | {"kv_starts": None}, 1, causal=True)


@pytest.mark.parametrize("q_type", [BF16, FP8])
def test_fp8_with_scales_of_each_form(q_type):
    batch = Sequences.random(RAGGED, dtypes=(q_type, FP8))
    layout = batch.packed_queries() | batch.paged_keys(4)
    batch.check(layout, 1, q_scale=0.5, k_scale=3, v_scale=0.25)
    batch.check(layout, 1, q_scale=torch.rand(4), k_scale=torch.tensor(2.0), v_scale=torch.tensor([0.1, 7.0]))


def test_a_window_has_exactly_its_keys_and_the_last_query_sees_the_last_key():
    q, k, v = torch.zeros(1, 1, 2, 8), torch.zeros(1, 1, 8, 8), torch.eye(8)[None, None]
    seen = ws.attention(q, k, v, causal=True, window=3, kv_lengths=indices(7))[0, 0]
    assert [row.nonzero().flatten().tolist() for row in seen] == [[3, 4, 5], [4, 5, 6]]


def test_lengths_are_kept_within_the_slots():
    beyond = {"kv_starts": torch.tensor([-5, -(2**40)]), "kv_lengths": torch.tensor([8, 2**32 + 1])}
    assert ws.attention(**inputs(), causal=True, **beyond).equal(ws.attention(**inputs(), causal=True))


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        results = ws.attention(**inputs(), return_lse=True)
    torch.testing.assert_close(results, ws.attention(**inputs(), return_lse=True), atol=0, rtol=0)


def test_empty_inputs():
    q, k, v = inputs().values()
    assert ws.attention(q[:0], k[:0], v[:0]).shape == (0, 4, 5, 16)
    assert ws.attention(q[:, :, :0], k, v).shape == (2, 4, 0, 16)
    assert ws.attention(q, k[:, :, :0], v[:, :, :0]).equal(torch.zeros_like(q))


def test_the_output_has_the_order_of_q_in_memory():
    q, k, v = inputs().values()
    assert ws.attention(q, k, v).is_contiguous()
    assert ws.attention(q.transpose(1, 2).contiguous().transpose(1, 2), k, v).transpose(1, 2).is_contiguous()


PACKED = {"q": torch.zeros(7, 4, 16), "q_starts": indices(0, 3, 7)}
PACKED_KEYS = PACKED | {"k": torch.zeros(7, 2, 16), "v": torch.zeros(7, 2, 16)}


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("q", {"q": [1.0]}),
        ("q", {"q": torch.zeros(4, 5, 16)}),
        ("q", {"q": torch.zeros(2, 4, 5, 16, dtype=torch.int32)}),
        ("q", {"q": torch.zeros(2, 0, 5, 16)}),
        ("q", {"q_starts": indices(0, 1, 2)}),
        ("k", {"k": torch.zeros(2, 2, 7, 8)}),
        ("k", {"k": torch.zeros(1, 2, 7, 16)}),
        ("k", {"k": torch.zeros(2, 2, 7, 16, dtype=BF16)}),
        ("k", {"k": torch.zeros(2, 2, 7, 16, device="meta")}),
        ("k", {"k": torch.zeros(2, 3, 7, 16), "v": torch.zeros(2, 3, 7, 16)}),
        ("v", {"v": torch.zeros(2, 2, 6, 16)}),
        ("v", {"v": torch.zeros(2, 2, 7, 16).to(FP8)}),
        ("causal", {"causal": 1}),
        ("scale", {"scale": float("nan")}),
        ("scale", {"scale": -1.0}),
        ("window", {"window": 0, "causal": True}),
        ("window", {"window": 3}),
        ("sinks", {"sinks": torch.zeros(2)}),
        ("kv_starts", {"kv_starts": [0, 0]}),
        ("kv_lengths", {"kv_lengths": torch.ones(2)}),
        ("kv_lengths", PACKED_KEYS | {"kv_lengths": indices(1, 1)}),
        ("kv_starts", PACKED_KEYS | {"kv_starts": indices(0, 3)}),
        ("page_table", {"page_table": indices(0, 1)}),
        ("page_table", {"page_table": indices([0], [2])}),
        ("q_starts", PACKED | {"q_starts": indices(0, 5, 4)}),
        ("q_starts", PACKED | {"q_starts": indices(0, 5, 8)}),
        ("q_starts", PACKED | {"q_starts": indices()}),
        ("k_scale", {"k_scale": torch.ones(4)}),
        ("v_scale", {"v_scale": "1"}),
    ],
)
def test_bad_input_is_named(name, wrong):
    with pytest.raises(ws.WarpsmithError, match=f"^{name} "):
        ws.attention(**inputs() | wrong)


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "v_scale"])
def test_an_input_that_needs_a_gradient_is_refused(name):
    arguments = inputs() | {"sinks": torch.zeros(4, dtype=BF16), "v_scale": torch.ones(())}
    arguments[name].requires_grad_()
    with pytest.raises(ws.WarpsmithError, match=f"^{name} requires a gradient"):
        ws.attention(**arguments)
    with torch.no_grad():
        assert not ws.attention(**arguments).requires_grad


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, True])
def test_it_compiles_as_one_graph(packed):
    def attend(layout):
        return ws.attention(**layout, causal=True, window=5, sinks=SINKS, v_scale=2.0, return_lse=True)

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for queries in 3, 6, 7:
        batch = Sequences.random([(queries, 9), (queries, 2 * queries)])
        layout = (
            batch.packed_queries() | batch.packed_keys() if packed else batch.stacked_queries() | batch.paged_keys(4)
        )
        torch.testing.assert_close(compiled(layout), attend(layout), atol=0, rtol=0)
