"""GGUF's NVFP4 and FP8, whose tensors have a scale beside them, and its ternary types."""

from dataclasses import replace
from enum import IntEnum

import gguf
import numpy as np
import pytest
import torch

from tests.checkpoint.test_weights import read_all
from tests.checkpoints import write_checkpoint
from tests.formats.blocks import decoded, random_bytes
from tests.ggufs import convert
from tests.loading import planned
from warpsmith.checkpoint import WeightName
from warpsmith.errors import FileError

SIZES = {"hidden_size": 256, "moe_intermediate_size": 64, "num_hidden_layers": 2}
MATRICES = "blk.0.attn_q", "blk.0.ffn_down_exps", "blk.1.ffn_down_exps"


@pytest.fixture(autouse=True)
def knows_fp8(monkeypatch):
    """The package's writer is older than the type."""
    kinds = IntEnum("Kinds", {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"F8_E4M3": 43})
    monkeypatch.setattr(gguf, "GGMLQuantizationType", kinds)
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 43, (1, 1))


def scaled(model, format):
    """Two models of the same values, as llama.cpp's converter writes ModelOpt's MATRICES, and in F32."""
    packed, exact, rng = dict(model.tensors), dict(model.tensors), np.random.default_rng(0)
    for name in MATRICES:
        shape = packed[f"{name}.weight"].shape
        if format == "NVFP4":
            blocks = random_bytes(format, shape)
            blocks[..., :4] &= 0x7F
            data, values = decoded(format, blocks)
        else:
            values = torch.from_numpy(rng.standard_normal(shape)).to(torch.float8_e4m3fn)
            data = values.view(torch.uint8)
        scale = 2.0 ** rng.integers(-12, -6, shape[:-2] or 1).astype(np.float32)
        packed |= {f"{name}.weight": (data.numpy(), format), f"{name}.scale": scale, f"{name}.input_scale": scale}
        exact[f"{name}.weight"] = values.float().numpy() * scale.reshape(*shape[:-2], 1, 1)
        if f"{name}.scale" in exact:  # Gemma 4's own scales are in that one
            exact[f"{name}.scale"] = np.ones_like(scale)
    return replace(model, tensors=packed), replace(model, tensors=exact)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text"])
@pytest.mark.parametrize(("format", "held"), [("NVFP4", "NVFP4"), ("F8_E4M3", "FP8_BLOCK")])
def test_each_matrix_is_multiplied_by_its_scale(tmp_path, family, format, held):
    sizes = SIZES | ({"layer_types": ["sliding_attention", "full_attention"]} if "gemma" in family else {})
    models = scaled(convert(write_checkpoint(tmp_path, family, tokenizer=False, **sizes)), format)
    packed, exact = (model.write(tmp_path / f"{at}.gguf") for at, model in enumerate(models))
    torch.testing.assert_close(read_all(packed), read_all(exact), rtol=0, atol=0)
    assert planned(packed).quant.formats[WeightName("moe.down", 1)] == held

    models[0].tensors["blk.0.ffn_down_exps.scale"] = np.ones(1, np.float32)
    with pytest.raises(FileError, match=r"ffn_down_exps\.scale should be F32 with one value for each matrix"):
        planned(models[0].write(tmp_path / "wrong.gguf"))


def test_ternary_types_are_held_in_two_bits(tmp_path):
    model = convert(write_checkpoint(tmp_path, tokenizer=False, **SIZES))
    models = model.quantized({"blk.0.attn_q.weight": "TQ1_0", "blk.0.ffn_up_exps.weight": "TQ2_0"}.get)
    packed, exact = (model.write(tmp_path / f"{at}.gguf") for at, model in enumerate(models))
    torch.testing.assert_close(read_all(packed), read_all(exact), rtol=0, atol=0)
    assert set(planned(packed).quant.formats.values()) == {"Q2_0", "F32"}
