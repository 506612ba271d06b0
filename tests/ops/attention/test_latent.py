import pytest
import torch

from tests.ops.attention.latents import LatentScene, latent_layer
from tests.ops.attention.scenes import FP8

SMALL = 4, 64, 16, 32, 48  # heads, rank, rotated, plain and value widths
SPANS = [(0, 35), (7, 0), (58, 9), (64, 1), (0, 1)]


@pytest.mark.parametrize("cache_dtype", [None, FP8])
@pytest.mark.parametrize(("dtype", "interleaved"), [(torch.float32, True), (torch.bfloat16, False)])
def test_the_reference(dtype, interleaved, cache_dtype):
    attention = latent_layer("cpu", *SMALL, interleaved=interleaved, dtype=dtype)
    for step in [0, 31, -1, 32, 100], SPANS:
        LatentScene.of(attention, step, cache_dtype).check()
