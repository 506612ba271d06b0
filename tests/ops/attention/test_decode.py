import mmap
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.ops.attention.scenes import LATER_LAYERS, LAYERS, Scene, layer
from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.ops.attention import decode
from warpsmith.ops.attention.select import DecodeConfig
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch

SMALL = 4, 2, 64


def tiled(device, **changes):
    """The op with tiles so small that a few hundred keys take many rounds and many splits."""
    config = DecodeConfig(heads=2, warps=2, keys_per_warp=16, min_blocks_per_sm=1, max_splits=11, split_kv_threshold=64)
    return partial(decode.launch_with_rope, jit.gpu_for(device), config._replace(**changes))


@pytest.mark.parametrize("name", LAYERS)
def test_layers(device, name):
    Scene.decode(layer(device, **LAYERS[name]), [0, 150, -1, 800]).check()


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", ["gemma 4", "all at once", *slow("gpt-oss", "qwen3-next")])
def test_later_layers(device, name):
    Scene.decode(layer(device, **LATER_LAYERS[name]), [0, 800] if name != "gemma 4" else [300]).check()
    Scene.decode(layer(device, **LATER_LAYERS[name]), [-1, 37]).check()


@pytest.mark.parametrize("name", ["all at once", *slow("gpt-oss", "gemma 4")])
def test_an_fp8_cache(device, name):
    Scene.decode(layer(device, **LATER_LAYERS[name]), [500]).in_fp8().check()
    Scene.decode(layer(device, **LATER_LAYERS[name]), [0, -1, 47]).in_fp8().check()


def test_fp16(device):
    Scene.decode(layer(device, **LAYERS["qwen3"]), [17, 400], torch.float16).check()


@pytest.mark.parametrize("keys_per_warp", [16, 32])
def test_lengths_around_every_edge(device, keys_per_warp):
    positions = [0, 1, 14, 15, 16, 31, 32, 63, 64, 65, 95, 96, 255, 256, 351, 352, 1500]
    Scene.decode(layer(device, SMALL), positions).check(tiled(device, keys_per_warp=keys_per_warp))


@pytest.mark.parametrize("window", [1, 16, 17, 100])
def test_a_window_holds_exactly_that_many_keys(device, window):
    """Every older key is NaN. With queries of zero, the weights are equal and count the keys."""
    scene = Scene.decode(layer(device, SMALL, window=window), [0, 15, 16, 99, 100, 111, 500])
    scene.check(tiled(device))
    scene.qkv.zero_()
    scene.values.copy_(scene.values.isfinite())
    keys = (scene.batch.positions + 1).clamp(max=window)
    expected = ((keys - 1) / keys).to(torch.bfloat16)[:, None].expand(-1, 256)
    assert torch.equal(scene.run(tiled(device)), expected)


def test_scores_far_apart(device):
    scene = Scene.decode(layer(device, SMALL), [40, 700])
    scene.qkv[:, :256] *= 64
    scene.check(tiled(device))


def test_a_row_with_no_visible_key_gives_zeros_and_writes_nothing(device):
    scene = Scene.decode(layer(device, SMALL), [5, 200, 9])
    scene.batch.positions.copy_(torch.tensor([-1, 2048, 2**31 - 1]))
    scene.qkv.fill_(torch.nan)
    before = torch.stack([scene.keys, scene.values])
    assert not scene.run(tiled(device)).any()
    torch.testing.assert_close(torch.stack([scene.keys, scene.values]), before, rtol=0, atol=0, equal_nan=True)


def test_steps_follow_each_other_and_repeat_bit_for_bit(device):
    """The number of splits changes on the way, and no counter may be left behind."""
    scene = Scene.decode(layer(device, SMALL), [66, 98])
    last = scene.batch.positions.clone()
    for back in range(3, -1, -1):
        scene.batch.positions.copy_(last - back)
        scene.spans = [span._replace(start=int(p)) for span, p in zip(scene.spans, last - back, strict=True)]
        assert torch.equal(scene.check(tiled(device)), scene.run(tiled(device)))


@pytest.mark.slow
def test_more_blocks_than_split_counters(device):
    scene = Scene.decode(layer(device, (2, 1, 64), context=96), [70] * 257)
    scene.check(tiled(device, heads=1, warps=1))


def test_views_change_nothing(device):
    scene = Scene.decode(layer(device, SMALL), [3, 70])
    expected = scene.check()
    scene.qkv = torch.nn.functional.pad(scene.qkv, (1, 0))[:, 1:]
    scene.batch = ForwardBatch(scene.batch.positions, scene.batch.page_table[:, :3])
    assert torch.equal(scene.run(), expected)


def test_pages_past_two_to_the_31_elements(device):
    scene = Scene.decode(layer(device, SMALL), [PAGE_TOKENS + 8])
    small = scene.keys.clone(), scene.values.clone()
    expected = scene.check()
    page, pages = scene.keys[0], len(scene.keys)
    skipped = 2**31 // page.numel()
    size = (skipped + 2 * pages) * page.numel()
    if device.type == "cuda":
        memory = page.new_empty(size)
    else:  # only the pages that are touched take memory
        memory = torch.frombuffer(mmap.mmap(-1, size * page.itemsize), dtype=page.dtype)
    memory = memory.view(-1, *page.shape)
    memory[skipped:] = torch.cat(small)
    far = replace(scene, keys=memory[:-pages], values=memory[pages:])
    far.batch.page_table.add_(skipped)
    assert torch.equal(far.run(), expected)
    assert torch.equal(far.keys[skipped:].nan_to_num(), scene.keys.nan_to_num())


def test_what_the_kernels_cannot_take(device):
    Scene.decode(layer(device, SMALL), [3]).check()
    assert Scene.decode(layer(device, SMALL), []).run().shape == (0, 256)
    for width in 20, 520:
        with pytest.raises(ArgumentError, match=f"heads are {width} wide"):
            Scene.decode(layer(device, (2, 1, width)), [3]).run()


@pytest.mark.gpu
def test_one_graph_serves_every_length(device):
    scene = Scene.decode(layer(device, **LAYERS["qwen3"]), [2000, 900])
    scene.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = scene.run()
    for positions in [1999, 899], [10, 500], [-1, 383], [1200, 384]:
        scene.batch.positions.copy_(torch.tensor(positions))
        graph.replay()
        assert torch.equal(output, scene.run())
