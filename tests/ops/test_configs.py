"""A kernel's config changes how long it takes, and never what it computes."""

import pytest

from tests.ops.compare import assert_rows_close
from tests.ops.mainloops import with_config
from tests.ops.test_quantized_weights import quantised_layer
from warpsmith.ops.gemm.config import GemvConfig, SkinnyConfig


@pytest.mark.parametrize(
    ("tokens", "config"),
    [
        (2, GemvConfig(1, 1, 2, 2, smem_input=True, groups_per_warp=4)),
        (2, GemvConfig(3, 1, 3, 3, smem_input=True, groups_per_warp=2)),
        (2, GemvConfig(2, 3, 6, 1)),
        (40, SkinnyConfig(4, 1, 3, 2, token_tiles=1, prefetch_next=True)),
        (40, SkinnyConfig(8, 1, 2, 1, token_tiles=2, prefetch_next=True)),
        (40, SkinnyConfig(16, 1, 5, 3, token_tiles=1)),
    ],
    ids=str,
)
def test_any_config_gives_the_layer(device, tokens, config):
    layer, exact = quantised_layer(device, tokens, ["IQ4_NL", "IQ4_NL", "BF16"], (8, 2, 1376, 48))
    layer.ids[:, 0] = 7
    with with_config(device, lambda rule, knobs: config):
        assert_rows_close(layer.run(), exact.exact(), roundings=2)
