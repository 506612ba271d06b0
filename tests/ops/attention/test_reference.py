from dataclasses import replace

import pytest
import torch

from tests.ops.attention.scenes import LATER_LAYERS, LAYERS, Scene, layer
from warpsmith.errors import ArgumentError
from warpsmith.ops.attention import Heads, Rope
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.norm import Norm


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LAYERS | LATER_LAYERS)
def test_decode_and_prefill(name, dtype):
    attention = layer("cpu", **(LAYERS | LATER_LAYERS)[name])
    Scene.decode(attention, [0, 31, -1, 32, 100], dtype).check()
    Scene.prefill(attention, [(0, 40), (7, 0), (50, 17), (64, 1), (0, 1)], dtype).check()


@pytest.mark.parametrize("name", LATER_LAYERS)
def test_an_fp8_cache(name):
    attention = layer("cpu", **LATER_LAYERS[name])
    Scene.decode(attention, [0, -1, 100]).in_fp8().check()
    Scene.prefill(attention, [(0, 40), (50, 17)], torch.float32).in_fp8().check()


def test_qkv_is_left_alone():
    scene = Scene.decode(layer("cpu", **LAYERS["olmoe"]), [5], torch.float32)
    before = scene.qkv.clone()
    scene.run()
    assert torch.equal(scene.qkv, before)


def test_autocast_changes_nothing():
    scene = Scene.prefill(layer("cpu", (4, 2, 16)), [(3, 9)], torch.float32)
    with torch.autocast("cpu"):
        output = scene.run()
    assert torch.equal(output, scene.run())


def test_no_tokens():
    assert Scene.decode(layer("cpu", (4, 2, 16)), []).run().shape == (0, 64)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("qkv has", lambda s: {"qkv": s.qkv[:, 1:]}),
        ("keys is", lambda s: {"keys": s.keys.float()}),
        ("values has", lambda s: {"values": s.values[1:]}),
        ("contiguous", lambda s: {"keys": s.keys.mT.contiguous().mT}),
        ("positions is", lambda s: {"batch": ForwardBatch(s.batch.positions.long(), s.batch.page_table)}),
        ("page_table has", lambda s: {"batch": ForwardBatch(s.batch.positions, s.batch.page_table[:1])}),
        ("2048 positions", lambda s: {"batch": replace(s.batch, spans=(Span(3, 1), Span(2048, 1)))}),
        ("window is 0", lambda s: {"attention": replace(s.attention, window=0)}),
        ("key_norm has", lambda s: {"attention": replace(s.attention, key_norm=Norm(torch.ones(64), 1e-6))}),
        ("rope rotates 18", lambda s: {"attention": replace(s.attention, rope=Rope(torch.ones(9, 9, 2)))}),
        ("RoPE table is", lambda s: {"attention": replace(s.attention, rope=Rope(torch.ones(9, 8)))}),
        ("sinks has shape", lambda s: {"attention": replace(s.attention, sinks=torch.ones(2))}),
        ("values is torch.bfloat16", lambda s: {"keys": s.in_fp8().keys}),
        ("whole groups", lambda s: {"attention": replace(s.attention, heads=Heads(5, 2, 16))}),
    ],
)
def test_a_bad_argument_is_named(message, change):
    scene = Scene.decode(layer("cpu", (4, 2, 16)), [3, 9])
    with pytest.raises(ArgumentError, match=message):
        replace(scene, **change(scene)).run()
