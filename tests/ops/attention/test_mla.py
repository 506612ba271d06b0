import pytest
import torch

import warpsmith as ws
from tests.ops.attention.calls import BF16, FP8, FP16, Sequences, exact
from tests.ops.compare import assert_rows_close, misaligned

SCALE = 0.07


def arguments(lengths, heads=16, page_size=64, dtypes=(BF16, BF16), device="cpu"):
    """And the exact result. Slots past a sequence's end hold NaN."""
    each = Sequences.random([(1, keys) for keys in lengths], (heads, 1), (576, 8), dtypes)
    paged = each.paged_keys(page_size)
    inputs = {"q": each.stacked_queries()["q"][:, :, 0], "cache": paged["k"][:, 0]}
    inputs |= {name: paged[name] for name in ("page_table", "kv_lengths")}
    expected = torch.stack([exact(q, k, k[..., :512], scale=SCALE)[0][:, 0] for q, k, _ in each.each])
    return {name: x.to(device) for name, x in inputs.items()} | {"scale": SCALE}, expected


@pytest.mark.parametrize("dtypes", [(torch.float32, torch.float32), (BF16, FP8)])
def test_the_reference(dtypes):
    inputs, expected = arguments([0, 1, 70], 3, 7, dtypes)
    assert_rows_close(ws.mla_decode(**inputs), expected)


both_buffers = pytest.mark.parametrize(
    "buffer",
    [pytest.param("registers", marks=pytest.mark.restricted), pytest.param("shared memory", marks=pytest.mark.hopper)],
)


@both_buffers
def test_the_kernel(device, buffer):
    for lengths in [0, 1, 16, 49], [450]:
        inputs, expected = arguments(lengths, device=device)
        assert_rows_close(output := ws.mla_decode(**inputs), expected, 1.5)

    views = {name: misaligned(inputs[name]) for name in ("q", "cache")}
    views |= {name: inputs[name].long() for name in ("page_table", "kv_lengths")}
    assert torch.equal(ws.mla_decode(**inputs | views), output)
    empty = {name: inputs[name][:0] for name in ("q", "page_table", "kv_lengths")}
    assert ws.mla_decode(**inputs | empty).shape == (0, 16, 512)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "page_size", "dtypes"), [(128, 1, (FP16, FP16)), (20, 16, (BF16, FP8))])
@both_buffers
def test_other_heads_pages_and_types(device, buffer, heads, page_size, dtypes):
    inputs, expected = arguments([210], heads, page_size, dtypes, device)
    assert_rows_close(ws.mla_decode(**inputs), expected, 1.5)


@pytest.mark.slow
@pytest.mark.portable
def test_without_matrix_units(device):
    inputs, expected = arguments([35], 2, device=device)
    assert_rows_close(ws.mla_decode(**inputs), expected, 1.5)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("q", lambda q: q[..., :512]),
        ("q", lambda q: q[:, :0]),
        ("q", lambda q: q.requires_grad_()),
        ("cache", lambda cache: cache.half()),
        ("cache", lambda cache: cache[:, None]),
        ("cache", lambda cache: cache[:0]),
        ("page_table", lambda table: table[1:]),
        ("page_table", lambda table: table + 100),
        ("kv_lengths", lambda lengths: lengths.float()),
        ("kv_lengths", lambda _: None),
        ("scale", lambda _: None),
        ("scale", lambda _: -1.0),
    ],
)
def test_bad_input_is_named(name, spoil):
    inputs, _ = arguments([3, 9], 2)
    with pytest.raises(ws.WarpsmithError, match=f"^{name} "):
        ws.mla_decode(**inputs | {name: spoil(inputs[name])})


def test_it_compiles_as_one_graph():
    compiled = torch.compile(ws.mla_decode, fullgraph=True, backend="aot_eager", dynamic=True)
    for lengths in [3, 9], [70, 1, 5]:
        inputs, _ = arguments(lengths, 2)
        assert torch.equal(compiled(**inputs), ws.mla_decode(**inputs))


@pytest.mark.gpu
def test_one_graph_serves_every_length(device):
    inputs, _ = arguments([2000, 900], device=device)
    ws.mla_decode(**inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = ws.mla_decode(**inputs)
    for lengths in [2000, 900], [10, 500], [0, 193]:
        inputs["kv_lengths"].copy_(torch.tensor(lengths))
        graph.replay()
        assert torch.equal(output, ws.mla_decode(**inputs))
