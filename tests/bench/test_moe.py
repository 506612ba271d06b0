import re
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

import warpsmith as ws
from warpsmith import jit
from warpsmith.bench import moe, moe_peers
from warpsmith.bench.shapes import LAYERS, LayerShape
from warpsmith.errors import FileError

CPU = torch.device("cpu")
SHAPE = LayerShape("tiny", experts=8, top_k=2, hidden=128, inner=64)

PEER = """
import warpsmith as ws

def tile_choices(tokens, experts, hidden, inner, top_k):
    assert (experts, hidden, inner, top_k) == (8, 128, 64, 2)
    return [{"scale": 1.01}, {"scale": 1.01}]

def experts(x, gate_up, down, ids, weights, tiles):
    return ws.moe(x, gate_up, down, ids, weights) * tiles["scale"]
"""


def offering(*layers):
    return lambda shape, tokens: list(layers)


def broken(*inputs):
    raise RuntimeError("out of shared memory\nand a second line")


def test_ours_and_transformers_are_timed_and_checked():
    device = jit.resolve_device()
    report = moe.run(SHAPE, [1, 16], moe_peers.gather([], device, installed=True), device)
    assert [row.size for row in report.rows] == [1, 16]
    assert report.rows[0].distinct_experts == 2 < report.rows[1].distinct_experts <= 8
    for row in report.rows:
        assert 0.001 < row.scores["warpsmith"].error < 0.006
        assert (row.host_microseconds is None) == (device.type == "cpu")
        if not report.notes:  # on some GPUs its grouped product cannot be captured
            assert 0.001 < row.scores["transformers"].error < 0.01
    assert device.type == "cuda" or not report.notes


def test_the_floor_is_the_routed_bytes_over_the_bandwidth():
    report = moe.run(SHAPE, [1], {}, CPU)
    moved = 2 * (2 * 3 * 128 * 64 + 2 * 128)
    assert report.rows[0].limit == pytest.approx(1e6 * moved / report.machine.bytes_a_second)


@pytest.mark.parametrize(("format", "size"), [("IQ4_XS", 136 / 256), ("Q6_K", 210 / 256), ("FP8_BLOCK", 1 + 4 / 16384)])
def test_a_packed_layer_has_the_floor_of_its_file_and_no_peers(format, size):
    report = moe.run(LayerShape("tiny", 4, 2, 256, 256), [1], {"peer": offering(broken)}, CPU, format)
    [row], [note] = report.rows, report.notes
    assert row.limit == pytest.approx(1e6 * (2 * 3 * 256 * 256 * size + 4 * 256) / report.machine.bytes_a_second)
    assert 0.001 < row.scores["warpsmith"].error < 0.01
    assert note.startswith("Left out: peer.")


@pytest.mark.parametrize("dropped", [None, "activation", "gate_up_bias", "down_bias"])
def test_gpt_oss_runs_with_its_own_activation_and_biases(monkeypatch, dropped):
    def layer(*inputs, **options):
        return ws.moe(*inputs, **{name: value for name, value in options.items() if name != dropped})

    monkeypatch.setattr(moe, "moe", layer)
    shape = replace(LAYERS["gpt-oss-20b"], experts=8, hidden=96, inner=96)
    with pytest.raises(ws.WarpsmithError, match="is wrong") if dropped else nullcontext():
        assert moe.run(shape, [3], {}, CPU, "MXFP4").rows[0].scores["warpsmith"].error < 0.01


def test_contenders_get_the_same_random_inputs_and_rotate_over_weights():
    seen = {"a": [], "b": []}

    def noting(name):
        return offering(lambda *inputs: seen[name].append(inputs) or ws.moe(*inputs))

    moe.run(SHAPE, [2], {name: noting(name) for name in seen}, CPU)
    addresses = {name: [[tensor.data_ptr() for tensor in call] for call in seen[name]] for name in seen}
    assert addresses["a"] == addresses["b"]
    assert len({call[1] for call in addresses["a"]}) == 3  # 96 KiB a call, for thrice a cache of 64 KiB
    assert all(tensor.float().std() > 0 for call in seen["a"] for tensor in call)


def test_a_peers_fastest_working_choice_counts():
    def slow(*inputs):
        time.sleep(0.01)
        return ws.moe(*inputs)

    def fast(*inputs):
        return ws.moe(*inputs) * 1.02

    report = moe.run(SHAPE, [1], {"peer": offering(slow, broken, fast)}, CPU)
    assert report.rows[0].scores["peer"].error == pytest.approx(0.02, abs=0.004)
    assert not report.notes


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ([broken], "RuntimeError: out of shared memory$"),
        ([lambda x, *rest: torch.zeros_like(x)], "its answer is wrong"),
        ([lambda x, *rest: x * torch.nan], "its answer is wrong"),
        ([], "no tile choice"),
    ],
)
def test_a_peer_that_fails_is_left_out_with_its_reason(layers, reason):
    report = moe.run(SHAPE, [1, 2], {"peer": offering(*layers)}, CPU)
    assert report.contenders == ["warpsmith"]
    [note] = report.notes
    assert re.search(reason, note)


def test_our_own_wrong_answer_gets_no_time(monkeypatch):
    monkeypatch.setattr(moe, "moe", lambda x, *rest: x)
    with pytest.raises(ws.WarpsmithError, match="at 1 tokens is wrong"):
        moe.run(SHAPE, [1], {}, CPU)


def test_a_peer_from_a_file(tmp_path):
    (tmp_path / "mine.py").write_text(PEER)
    peers = moe_peers.gather([tmp_path / "mine.py"], CPU, installed=False)
    assert len(peers["mine.py"](SHAPE, 1)) == 1
    assert moe.run(SHAPE, [4], peers, CPU).rows[0].scores["mine.py"].error == pytest.approx(0.01, abs=0.003)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "existing .py file"),
        ("def (", "SyntaxError"),
        ("import no_such_package", "no_such_package"),
        ("def tile_choices(): ...", "define the function experts"),
    ],
)
def test_a_bad_peer_file_is_named(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(FileError, match=f"mine.py .*{message}"):
        moe_peers.gather([tmp_path / "mine.py"], CPU, installed=False)


@pytest.mark.gpu
def test_a_peer_that_waits_for_the_gpu_does_not_spoil_the_run():
    def waiting(*inputs):
        return ws.moe(*inputs) + 0 * inputs[0].sum().item()

    report = moe.run(SHAPE, [1], {"peer": offering(waiting)}, jit.resolve_device("cuda"))
    assert report.contenders == ["warpsmith"]
    assert "synchroniz" in report.notes[0]
