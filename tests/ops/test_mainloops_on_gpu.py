"""What the emulator cannot show of the GEMM's mainloops: real sizes, real timing between warps, and graphs."""

import pytest
import torch

import warpsmith as ws
from tests.ops.compare import assert_rows_close, normal
from tests.ops.mainloops import both_mainloops
from tests.ops.moe.layers import random_layer
from tests.ops.moe.test_backward import check, exact, ours
from tests.ops.moe.test_on_gpu import QWEN

pytestmark = [pytest.mark.gpu, both_mainloops]


@pytest.mark.parametrize(("tokens", "height", "width"), [(4096, 4096, 4096), (64, 5120, 2048), (1111, 2881, 2880)])
def test_dense_products(device, mainloop, tokens, height, width):
    x, weight = normal(tokens, width, device=device), normal(height, width, device=device)
    y = ws.linear(x, weight)
    assert_rows_close(y, x.double() @ weight.double().T)
    assert all(torch.equal(ws.linear(x, weight), y) for _ in range(20))


@pytest.mark.parametrize("shape", [QWEN, (32, 4, 2880, 2880)])
@pytest.mark.parametrize("tokens", [300, 4096])
def test_layers_and_their_gradients(device, mainloop, shape, tokens):
    layer = random_layer(device, tokens, shape)
    assert_rows_close(layer.run(), layer.exact())
    found = ours(layer)
    check(found, exact(layer), torch.bfloat16)
    torch.testing.assert_close(ours(layer), found, rtol=0, atol=0)


def test_a_graph_replays_with_new_routing(device, mainloop):
    layer, graph = random_layer(device, 2048, QWEN), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer.run()
    for experts in (128, 3):
        layer.ids.copy_((layer.ids * 3 + 1) % experts)
        graph.replay()
        assert torch.equal(y, layer.run())
