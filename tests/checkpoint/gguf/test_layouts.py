"""One model as different converters and their options write it. Each layout must give the same weights."""

import numpy as np
import pytest
import torch

from tests import llama_cpp
from tests.checkpoint.test_weights import read_all
from tests.checkpoints import VOCABULARY, write_checkpoint
from tests.ggufs import convert
from tests.model.test_decoder import random_tokens
from tests.model.test_gguf import in_fp32
from warpsmith.checkpoint import open_checkpoint
from warpsmith.errors import FileError


def join(model, joined, *parts):
    """Join the rows of tensors, in every layer that has them all."""
    for block in {name.split(".")[1] for name in model.tensors if name.startswith("blk.")}:
        for kind in ("weight", "bias"):
            names = [f"blk.{block}.{part}.{kind}" for part in parts]
            if all(name in model.tensors for name in names):
                model.tensors[f"blk.{block}.{joined}.{kind}"] = np.concatenate([*map(model.tensors.pop, names)])


def rename(model, old, new):
    model.tensors = {name.replace(old, new): tensor for name, tensor in model.tensors.items()}


def fuse_qkv(model):
    join(model, "attn_qkv", "attn_q", "attn_k", "attn_v")


def join_delta_inputs(model):
    join(model, "attn_qkv_gate", "attn_qkv", "attn_gate")
    join(model, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")


def list_recurrent_layers(model):
    """The converter still writes an interval, and counts the prediction layer."""
    keys = {"attention.recurrent_layers": [True, False, False], "block_count": 3, "nextn_predict_layers": 1}
    model.metadata |= {f"qwen35.{key}": value for key, value in (keys | {"full_attention_interval": 4}).items()}


def ollamas_qwen(model):
    del model.metadata[f"{model.architecture}.full_attention_interval"]
    model.metadata[f"{model.architecture}.attention.head_count_kv"] = [0, 2]
    rename(model, "ssm_dt.bias", "ssm_dt")
    model.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones((8, 64), np.float32))


def ollamas_gemma(model):
    rename(model, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    model.tensors |= dict.fromkeys(("a.blk.0.norm.weight", "mm.input_projection.weight"), np.ones(8, np.float32))


def ollamas_glm(model):
    model.architecture = "glm4moelite"
    model.metadata = {key.replace("deepseek2", "glm4moelite"): value for key, value in model.metadata.items()}
    for key in (f"glm4moelite.attention.{part}_length" for part in ("key", "value")):
        model.metadata |= {key: model.metadata[f"{key}_mla"], f"{key}_mla": model.metadata[key]}


def name_no_gating_function(model):
    del model.metadata["deepseek2.expert_gating_func"]


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        *((family, fuse_qkv) for family in ("llama", "gpt_oss", "qwen3_5_text", "gemma4_text")),
        ("qwen3_5_text", join_delta_inputs),
        ("qwen3_5_text", list_recurrent_layers),
        *((family, ollamas_qwen) for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")),
        ("gemma4_text", ollamas_gemma),
        ("glm4_moe_lite", ollamas_glm),
        ("glm4_moe_lite", name_no_gating_function),
    ],
)
def test_a_layout_is_the_same_model(family, edit, pristine, path):
    model = convert(pristine(family))
    usual = model.write(path.with_stem("usual"))
    edit(model)
    assert model.write(path).read_bytes() != usual.read_bytes()
    assert open_checkpoint(path).spec == open_checkpoint(usual).spec
    torch.testing.assert_close(read_all(path), read_all(usual), rtol=0, atol=0)


def test_fused_values_in_gemmas_last_layer_are_not_taken_for_its_keys(tmp_path, path):
    model = convert(write_checkpoint(tmp_path, "gemma4_unified_text", tokenizer=False, attention_k_eq_v=False))
    usual = model.write(path.with_stem("usual"))
    fuse_qkv(model)
    torch.testing.assert_close(read_all(model.write(path)), read_all(usual), rtol=0, atol=0)


@pytest.mark.slow
def test_a_fused_qkv_has_llama_cpps_logits(pristine, path):
    fuse_qkv(model := convert(pristine("llama")))
    tokens = random_tokens(9)
    with llama_cpp.server(model.write(path)) as post:
        theirs = llama_cpp.log_probabilities(post, tokens, VOCABULARY)
    torch.testing.assert_close(in_fp32(path, tokens)[-1].log_softmax(0), theirs, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("key", "value", "expected"),
    [
        ("attention.head_count_kv", [1, 2], "the same number for every layer"),
        ("attention.head_count_kv", [0, 0], "the same number for every layer"),
        ("attention.recurrent_layers", [True], "one value, or a list of 2"),
        ("attention.recurrent_layers", [True, True], "such that one of the 2 layers has full attention"),
    ],
)
def test_a_bad_list_of_layers_is_named(key, value, expected, pristine, path):
    model = convert(pristine("qwen3_5_text"))
    model.metadata[f"qwen35.{key}"] = value
    with pytest.raises(FileError, match=f"qwen35.{key} is .*, but should be {expected}"):
        open_checkpoint(model.write(path))


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("qwen3_5_text", {"chat_template": "{% if add_generation_prompt %}<think>{% endif %}"}, (0.6, 0.95, 20)),
        ("qwen3_moe", {"chat_template": "<think>{% if add_generation_prompt %}{% endif %}"}, (0.7, 0.8, 20)),
        ("gemma4_text", {}, (1.0, 0.95, 64)),
        ("glm4_moe_lite", {}, (0.6, 0.95)),  # with another vocabulary, it is DeepSeek-V3
        ("glm4_moe_lite", {"ggml.pre": "glm4"}, (1.0, 0.95)),
        ("gpt_oss", {}, ()),
    ],
)
def test_a_file_with_no_sampling_settings_gets_its_familys(family, keys, expected, pristine, path):
    model = convert(pristine(family))
    model.metadata |= {f"tokenizer.{key}": value for key, value in keys.items()}
    sampling = dict(zip(("temperature", "top_p", "top_k"), expected, strict=False))
    assert open_checkpoint(model.write(path)).sampling == sampling
