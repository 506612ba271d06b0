"""Tiles change how long a product takes, and never what it computes."""

import functools

import pytest

from tests.ops.compare import assert_rows_close
from tests.ops.test_quantized_weights import quantised_layer
from warpsmith import jit
from warpsmith.ops.moe import plan, public
from warpsmith.ops.tiles import Tiles


@pytest.fixture
def force(monkeypatch):
    monkeypatch.setattr(plan, "_halves", functools.cache(plan._halves.__wrapped__))
    monkeypatch.setattr(public, "_plans", {})
    return lambda tiles: monkeypatch.setattr(jit, "tuned", lambda *case: tiles)


@pytest.mark.parametrize(
    ("tokens", "tiles"),
    [
        (2, Tiles(1, 1, 2, 2, smem_input=True, groups_per_warp=4)),
        (2, Tiles(3, 1, 3, 3, smem_input=True, groups_per_warp=2)),
        (2, Tiles(2, 3, 6, 1)),
        (40, Tiles(4, 1, 3, 2, token_tiles=1, prefetch_next=True)),
        (40, Tiles(8, 1, 2, 1, token_tiles=2, prefetch_next=True)),
        (40, Tiles(16, 1, 5, 3, token_tiles=1)),
    ],
    ids=str,
)
def test_any_tiles_give_the_layer(device, force, tokens, tiles):
    force(tiles)
    layer, exact = quantised_layer(device, tokens, ["IQ4_NL", "IQ4_NL", "BF16"], (8, 2, 1376, 48))
    layer.ids[:, 0] = 7
    assert_rows_close(layer.run(), exact.exact(), roundings=2)
