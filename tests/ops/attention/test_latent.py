from dataclasses import replace

import pytest
import torch

from tests.ops.attention.latents import LatentScene, latent_layer
from tests.ops.attention.scenes import FP8
from warpsmith.errors import ArgumentError
from warpsmith.ops.attention import mla

SMALL = 4, 64, 16, 32, 48  # heads, kv_lora_rank, rope_dim, qk_nope_dim and head_dim_v
SPANS = [(0, 35), (7, 0), (58, 9), (64, 1), (0, 1)]


@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize(("dtype", "interleaved"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_reference(dtype, interleaved, cache_dtype):
    attention = latent_layer("cpu", *SMALL, interleaved=interleaved, dtype=dtype)
    for step in [0, 31, -1, 32, 100], SPANS:
        LatentScene.of(attention, step, cache_dtype).check()


def test_a_decode_step(device):
    LatentScene.of(latent_layer(device, *SMALL), [0, 31, -1, 32, 100]).check()
    LatentScene.of(latent_layer(device, *SMALL), [900]).check()


def test_a_prefill_a_few_heads_at_a_time(device, monkeypatch):
    monkeypatch.setattr(mla, "MAX_EXPANDED", 2 * 67 * 48)
    LatentScene.of(latent_layer(device, *SMALL), SPANS).check()


def test_autocast_to_another_type_changes_nothing(device):
    with torch.autocast(device.type, torch.float16):
        LatentScene.of(latent_layer(device, *SMALL), SPANS).check()


def test_a_prefill_needs_no_spans_on_the_host(device):
    scene = LatentScene.of(latent_layer(device, *SMALL), [(29, 5), (0, 3)])
    scene.layout.batch = replace(scene.layout.batch, spans=None)
    scene.check()


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", [None, FP8])
def test_deepseeks_sizes(device, cache_dtype):
    attention = latent_layer(device, 16, 512, 64, 128, 128, interleaved=False)
    for step in [300, -1], [(30, 4)]:
        scene = LatentScene.of(attention, step, cache_dtype)
        scene.latent = scene.latent.float()
        scene.check()


def test_what_the_kernels_cannot_take(device):
    LatentScene.of(latent_layer(device, *SMALL), [3]).check()
    for rank in 20, 1024:
        with pytest.raises(ArgumentError, match=rf"latents are {rank} \+ 16 wide"):
            LatentScene.of(latent_layer(device, 2, rank, 16, 8, 8), [3]).check()
