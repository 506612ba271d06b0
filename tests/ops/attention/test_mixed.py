"""Decode rows, prefill rows and padding in one batch, of which the host knows only the shape."""

import pytest

from tests.ops.attention.scenes import Scene, layer


@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=getattr(pytest.mark, kind)) for kind in ("hopper", "restricted", "portable")]
)
def test_a_mixed_batch_attends_and_caches_as_its_parts_do(device, kind, window):
    attention = layer(device, (4, 2, 64, True), norm="head", window=window)
    Scene.prefill(attention, [(500, 1), (0, 1), (27, 9), (0, 3)]).as_in_a_graph(decodes=2).check()
