"""What the emulator cannot show: real sizes, graphs and streams."""

import pytest
import torch

from tests.ops.compare import assert_rows_close
from tests.ops.moe.layers import random_layer

pytestmark = pytest.mark.gpu
QWEN = 128, 8, 2048, 768


@pytest.mark.parametrize("shape", [QWEN, (32, 4, 2880, 2880), (8, 2, 4096, 14336), (512, 10, 4096, 1024)])
def test_real_layers(device, shape):
    for tokens in (1, 4, 64, 150):
        layer = random_layer(device, tokens, shape)
        layer.ids[0, 0] = shape[0] - 1
        assert_rows_close(layer.run(), layer.exact())


def test_many_tokens_use_the_grouped_product(device, launches):
    layer = random_layer(device, 1500, QWEN, biased=True)
    layer.ids[3], layer.weights[3] = -1, torch.nan
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = layer.run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_rows_close(y, layer.exact(), roundings=2)
    random_layer(device, 1).run()


@pytest.mark.parametrize("tokens", [2, 40])
def test_a_graph_replays_with_new_routing(device, tokens):
    layer = random_layer(device, tokens, QWEN)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.run()
    for shift in (1, 50):
        layer.ids.copy_((layer.ids * 3 + shift) % 128)
        graph.replay()
        assert torch.equal(y, layer.run())


@pytest.mark.parametrize("tokens", [2, 40])
def test_two_streams_at_once(device, tokens):
    layers = [random_layer(device, tokens, QWEN, seed=seed) for seed in (1, 2)]
    expected = [layer.run() for layer in layers]
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(40):
        with torch.cuda.stream(streams[turn % 2]):
            results.append(layers[turn % 2].run())
    torch.cuda.synchronize()
    assert all(torch.equal(y, expected[turn % 2]) for turn, y in enumerate(results))
