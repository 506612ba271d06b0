"""Tests from elsewhere, again with no tensor cores. Without a GPU they run `amd.cuh`."""

import pytest
import torch

from tests.checkpoints import write_checkpoint
from tests.emulator import EmulatedGpu
from tests.emulator.test_primitives import *  # noqa: F403
from tests.engine.helpers import prompts_of
from tests.engine.test_on_device import assert_greedy
from tests.formats import test_quantized
from tests.formats.blocks import GGUF_TYPES
from tests.ops import test_quantized_weights
from tests.ops.attention import test_decode
from tests.ops.attention.scenes import LAYERS, Scene, layer
from tests.ops.moe import test_feed_forward
from warpsmith.chat import load
from warpsmith.jit.devices import PORTABLE_SWITCH, apply_switches
from warpsmith.ops.attention import reference

pytestmark = pytest.mark.portable


def test_the_switch_takes_away_what_amd_lacks(monkeypatch):
    monkeypatch.setenv(PORTABLE_SWITCH, "1")
    gpu = apply_switches(EmulatedGpu())
    assert (gpu.has_tensor_cores, gpu.has_pdl, gpu.shared_bytes) == (False, False, 64 * 1024)


@pytest.mark.parametrize("window", [None, 1, 20])
def test_prefill_attention_in_bands(device, monkeypatch, window):
    monkeypatch.setattr(reference, "MAX_SCORES", 4 * 100 * 3)
    Scene.prefill(layer(device, (4, 2, 64), window=window), [(0, 21), (90, 10)], torch.float16).check()


@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"window": 20}], ids=str)
def test_prefill_attention_widens_a_long_context_in_splits(device, monkeypatch, options):
    lengths, attend = [], reference.one_sequence

    def noted(q, k, *others, **options):
        lengths.append(k.shape[1])
        return attend(q, k, *others, **options)

    monkeypatch.setattr(reference, "MAX_WIDENED", 24 * 2 * 64)
    monkeypatch.setattr(reference, "MAX_SCORES", 1)
    monkeypatch.setattr(reference, "one_sequence", noted)
    Scene.prefill(layer(device, (4, 2, 64), **options), [(0, 21), (90, 10), (48, 3)], torch.float16).check()
    assert max(lengths) < 24 + 10


def test_decode_attention(device):
    test_decode.test_fp16(device)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_decode_attention_of_every_family(device, name):
    test_decode.test_layers(device, name)


@pytest.mark.slow
@pytest.mark.parametrize("format", GGUF_TYPES)
def test_every_reader(device, format):
    test_quantized.test_the_reader_equals_the_gguf_package(device, format)
    test_quantized_weights.test_linear(device, format, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", test_feed_forward.RULES)
@pytest.mark.parametrize("tokens", [1, 19])
def test_the_feed_forward_sublayer(device, tokens, kind):
    test_feed_forward.test_kernels(device, tokens, kind)


@pytest.mark.slow
def test_the_engine(device, launches, tmp_path):
    folder = write_checkpoint(tmp_path, num_experts=2, dtype=torch.bfloat16)  # so no rounding can change the routing
    prompts = prompts_of(30, 3)
    engine = load(folder, device=device, context=96, cache_tokens=1024)
    for prompt, done in zip(prompts, engine.generate(prompts, max_tokens=4, ignore_eos=True), strict=True):
        assert_greedy(folder, prompt, done.token_ids)
    assert {"simt_gate_up", "simt_linear", "gemv_gate_up", "gemv_linear", "decode_attention"} <= set(launches)
    assert not [name for name in launches if name.startswith("tile_")]
