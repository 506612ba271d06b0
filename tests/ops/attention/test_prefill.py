import pytest
import torch

from tests.ops.attention.scenes import LATER_LAYERS, LAYERS, Scene, layer

QUICK = "qwen3", "olmoe", "group of 7, ragged lines, window"


@pytest.mark.restricted
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in LAYERS]
)
def test_packed_prompts_and_later_chunks(device, name):
    """A later chunk has fewer queries than keys, and its last query sees the last key."""
    Scene.prefill(layer(device, **LAYERS[name]), [(0, 35), (7, 0), (58, 9), (64, 1), (0, 1)]).check()


@pytest.mark.restricted
@pytest.mark.parametrize(("name", "fp8"), [("all at once", False), ("all at once", True), ("gemma 4", False)])
def test_later_layers(device, name, fp8):
    scene = Scene.prefill(layer(device, **LATER_LAYERS[name]), [(0, 5), (7, 0), (58, 9)])
    (scene.in_fp8() if fp8 else scene).check()


@pytest.mark.portable
def test_sinks_and_an_fp8_cache_without_matrix_units(device):
    Scene.prefill(layer(device, **LATER_LAYERS["all at once"]), [(0, 5), (58, 9)]).in_fp8().check()


@pytest.mark.hopper
def test_hopper_reads_the_pages_in_place(device):
    spans = [(3, 0), (0, 35), (7, 0), (258, 9), (64, 1)]
    Scene.prefill(layer(device, (4, 2, 64), window=200), spans).check()


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("name", LAYERS | LATER_LAYERS)
def test_every_layer_on_hopper(device, name, fp8):
    options = (LAYERS | LATER_LAYERS)[name]
    if fp8:  # whose widths are multiples of 16
        heads, cache_heads, width, *rest = options["heads"]
        options = options | {"heads": (heads, cache_heads, width + -width % 16, *rest)}
    scene = Scene.prefill(layer(device, **options), [(0, 35), (7, 0), (58, 9), (64, 1), (0, 1)])
    (scene.in_fp8() if fp8 else scene).check()


@pytest.mark.parametrize("window", [1, 2, 20])
def test_windows_in_fp16(device, window):
    Scene.prefill(layer(device, (4, 2, 64), window=window), [(0, 21), (90, 10)], torch.float16).check()
