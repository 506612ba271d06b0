"""Attention for a last token and its drafts."""

from dataclasses import replace

import pytest
import torch

from tests.ops.attention.latents import LatentScene, latent_layer
from tests.ops.attention.scenes import LATER_LAYERS, LAYERS, Scene, layer
from tests.ops.attention.test_decode import tiled
from warpsmith.ops.batch import ForwardBatch

SPANS = [(0, 8), (13, 5), (0, 0), (30, 1), (59, 8)]  # they cross a tile and a page


def slow(name):
    return pytest.param(name, marks=pytest.mark.slow)


def test_the_reference():
    Scene.verify(layer("cpu", (4, 2, 64), window=5), SPANS, 8).check()
    LatentScene.of(latent_layer("cpu", 4, 64, 16, 32, 48), SPANS, width=8).check()


@pytest.mark.parametrize(
    "name", ["all at once", *map(slow, ["qwen3-next", "gemma 4", "group of 19, narrow heads", "olmoe"])]
)
def test_layers(device, launches, name):
    attention = layer(device, **(LAYERS | LATER_LAYERS)[name])
    Scene.verify(attention, SPANS, 8).check()
    assert launches in (["decode_attention"], ["decode_attention", "merge_splits"])  # wide heads, where SMs are many
    if device.type == "cuda" or name == "qwen3-next":
        Scene.verify(attention, [(398, 3)], 4).in_fp8().check()


@pytest.mark.parametrize("window", [None, 3])
def test_a_draft_has_the_bits_of_a_step_of_its_own(device, window):
    """Given the same config. The context starts to be split in the middle of the drafts."""
    scene, op = Scene.verify(layer(device, (4, 2, 64), norm="head", window=window), [(61, 6)], 6), tiled(device)
    alone = replace(scene, keys=scene.keys.clone(), values=scene.values.clone())
    for row, output in enumerate(scene.check(op)):
        batch = ForwardBatch(scene.batch.positions[row : row + 1], scene.batch.page_table)
        assert torch.equal(replace(alone, qkv=scene.qkv[row : row + 1], batch=batch).run(op)[0], output)


def test_latents(device):
    LatentScene.of(latent_layer(device, 4, 64, 16, 32, 48), [(30, 4), (0, 0), (0, 2)], width=4).check()
