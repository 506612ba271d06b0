"""NVFP4, FP8 with a scale a tensor or row, and INT4, in the files of each tool that writes them."""

import json
import re
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from tests.checkpoint.encodings import awq, compressed_tensors, gptq, modelopt_fp8, modelopt_nvfp4, write_encoded
from tests.checkpoint.test_weights import read_all
from tests.checkpoints import edit_json, edit_tensors, reference_logits, write_checkpoint
from tests.loading import load_in, planned
from tests.model.test_decoder import random_tokens, run
from tests.ops.compare import row_errors
from warpsmith.checkpoint import WeightName, codecs, open_checkpoint
from warpsmith.checkpoint.quant_config import read_quant_config
from warpsmith.checkpoint.settings import Settings
from warpsmith.errors import FileError
from warpsmith.formats import empty

SIZES = {"hidden_size": 256, "moe_intermediate_size": 128, "num_experts": 2, "num_hidden_layers": 1}
KEY = "model.layers.0.self_attn.k_proj"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
GPTQ, AWQ = {"quant_method": "gptq", "bits": 4}, {"quant_method": "awq", "bits": 4, "version": "gemm"}
ENCODINGS = {
    "modelopt nvfp4": (modelopt_nvfp4, MODELOPT, "NVFP4"),
    "modelopt fp8": (modelopt_fp8, MODELOPT, "FP8_BLOCK"),
    "modelopt fp8 rows": (partial(modelopt_fp8, by_row=True), MODELOPT, "FP8_BLOCK"),
    "gptq": (gptq, GPTQ, "INT4_G128"),
    "gptq v2": (partial(gptq, group=32, version=2), GPTQ | {"checkpoint_format": "gptq_v2"}, "INT4_G32"),
    "gptq rows": (partial(gptq, group=None), GPTQ | {"group_size": -1, "desc_act": True}, "INT4_G128"),
    "awq": (partial(awq, group=64), AWQ, "INT4_G64"),
    "auto-round": (gptq, {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}, "INT4_G128"),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("plain"), tokenizer=False, **SIZES)


def projections(encoding):
    return lambda module: module.endswith("_proj") and encoding


def check_values(packed, exact, format, tolerance=0.0):
    """Every weight has its values when expanded, and when packed from a row that is in the middle of a word."""
    expected, plan = read_all(exact), planned(packed)
    torch.testing.assert_close(read_all(packed), expected, rtol=tolerance, atol=0)
    assert set(plan.quant.formats.values()) == {format}
    up = WeightName("moe.up", 0)
    plan.sources[up].read_into(experts := empty(expected[up].shape, format, torch.device("cpu")))
    torch.testing.assert_close(experts.dequantize(), expected[up], rtol=tolerance, atol=0)
    key = WeightName("attention.key", 0)
    [codec], band = plan.sources[key].tensors, empty((21, 256), format, torch.device("cpu"))
    codec.read_into(band, first_row=13)
    torch.testing.assert_close(band.dequantize(), expected[key][13:34], rtol=tolerance, atol=0)
    held = sum(plan.definitions[name].nbytes(plan.dtype, format) for name in plan.quant.formats if "att" in name.role)
    stored = load_file(packed / "model.safetensors")
    assert held <= 1.1 * sum(tensor.nbytes for name, tensor in stored.items() if "self_attn" in name)


@pytest.mark.parametrize("name", ENCODINGS)
def test_an_encoding_has_its_values_and_its_size(plain, tmp_path, monkeypatch, name):
    encoding, config, format = ENCODINGS[name]
    monkeypatch.setattr(codecs, "CACHED_VALUES", 1000)
    check_values(*write_encoded(plain, tmp_path, projections(encoding), config), format)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "changes", "format"),
    [
        ("NVFP4A16", {}, "NVFP4"),
        ("MXFP4A16", {}, "MXFP4"),
        ("FP8", {}, "FP8_BLOCK"),
        ("FP8_DYNAMIC", {}, "FP8_BLOCK"),
        ("FP8_BLOCK", {}, "FP8_BLOCK"),
        ("W4A16", {}, "INT4_G128"),
        ("W4A16", {"group_size": 32}, "Q4_0"),
        ("W4A16", {"group_size": None, "strategy": "channel"}, "INT4_G128"),
        ("W4A16_ASYM", {"group_size": 32}, "INT4_G32"),
    ],
    ids=str,
)
def test_what_compressed_tensors_packs_has_the_values_that_it_unpacks(plain, tmp_path, preset, changes, format):
    encoding, config = compressed_tensors(preset, **changes)
    in_bf16 = torch.finfo(torch.bfloat16).eps / 2 * (format == "NVFP4")  # the only type that it unpacks NVFP4 to
    check_values(*write_encoded(plain, tmp_path, projections(encoding), config), format, in_bf16)


def as_nvidia(module):
    if re.search(r"(experts\.\d+|shared_expert)\.|lm_head", module):
        return modelopt_nvfp4
    return re.search(r"self_attn\..*_proj|in_proj_qkv|in_proj_z|out_proj", module) and modelopt_fp8


@pytest.mark.slow
def test_a_hybrid_in_nvidias_mix_runs_through_the_kernels(tmp_path, device):
    sizes = {"num_experts": 2, "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_checkpoint(tmp_path / "plain", "qwen3_5_moe_text", tokenizer=False, **sizes)
    packed, exact = write_encoded(folder, tmp_path, as_nvidia, MODELOPT)
    edit_tensors(packed, lambda t: t.update({"model.layers.1.self_attn.k_proj.k_scale": torch.tensor(1.0)}))
    plan, tokens = planned(packed, device=device), random_tokens(6)
    assert set(plan.quant.formats.values()) == {"NVFP4", "FP8_BLOCK"}
    actual = run(load_in(torch.bfloat16, plan, device), tokens, prefill=5)
    assert row_errors(actual, reference_logits(exact, tokens)).max() < 4 * torch.finfo(torch.bfloat16).eps


def test_the_experts_of_a_layer_may_differ_in_their_groups(plain, tmp_path):
    def encoding_of(module):
        return ".experts." in module and partial(awq, group=256 if module.endswith("1.up_proj") else 128)

    packed, exact = write_encoded(plain, tmp_path, encoding_of, AWQ)
    torch.testing.assert_close(read_all(packed), read_all(exact), rtol=0, atol=0)


def test_a_quantised_head_unties_the_embedding(plain, tmp_path):
    packed, exact = write_encoded(plain, tmp_path, lambda module: module == "lm_head" and gptq, GPTQ)
    edit_json(packed / "config.json", tie_word_embeddings=True)
    assert torch.equal(*(read_all(folder)[WeightName("head")] for folder in (packed, exact)))


def group_of(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantised \(bitsandbytes\)"),
        ({"bits": 4, "group_size": 64}, "by an unnamed method"),
        (GPTQ | {"desc_act": True, "group_size": 128}, "desc_act is true, .*act-order"),
        (GPTQ | {"bits": 8}, "bits is 8, but should be 4"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ({"quant_method": "auto-round", "packing_format": "mlx"}, 'packing_format is "mlx"'),
        ({"quant_method": "auto-round", "rotation_config": {"block_size": 32}}, "does not rotate activations"),
        (AWQ | {"version": "gemv"}, 'version is "gemv"'),
        ({"quant_algo": "NVFP4_AWQ"}, 'quant_algo is "NVFP4_AWQ"'),
        (MODELOPT | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, 'lm_head.quant_algo is "MXFP8"'),
        (group_of(type="int", num_bits=8), "num_bits is 8"),
        (group_of(type="int", num_bits=4, actorder="group"), 'actorder is "group", .*act-order'),
        (group_of(type="float", num_bits=8, strategy="group"), 'strategy is "group"'),
        (group_of(type="float", num_bits=8, strategy="block", block_structure=[64, 64]), "block_structure is"),
        (group_of() | {"format": "marlin-24"}, 'format is "marlin-24"'),
        (group_of() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format is"),
        (
            group_of() | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "does not rotate activations",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_unknown_encoding_is_refused_by_name_before_the_weights_are_needed(plain, tmp_path, config, message):
    shutil.copy(plain / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(FileError, match=message):
        open_checkpoint(tmp_path)


KEYS = ["quant_method", "config_groups", "weights", "type", "num_bits", "bits", "format", "quantized_layers"]
KEYS += ["quant_algo", "strategy", "transform_config", "apply", "location", "packing_format", "desc_act", "actorder"]
WORDS = st.sampled_from([*KEYS, "int", "float", "block", "gptq"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.sampled_from(["gptq", "awq", "fp8", "modelopt", "compressed-tensors", "auto-round"]), WORDS, JSON)
def test_any_config_is_read_or_a_file_error(method, key, value):
    section = {"quant_method": method, "config_groups": {"group_0": {"weights": {key: value}}}, key: value}
    with suppress(FileError):
        config = read_quant_config(Settings(Path("a"), {"quantization_config": section}), Settings(Path("b"), {}))
        assert config.method
        assert config.zero_offset in (0, 1)


def test_modelopts_own_file_is_checked_too(plain, tmp_path):
    shutil.copy(plain / "config.json", tmp_path)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A16_AWQ"}}))
    with pytest.raises(FileError, match=r'hf_quant_config\.json: quantization\.quant_algo is "W4A16_AWQ"'):
        open_checkpoint(tmp_path)


def changed(suffix, change):
    return lambda tensors: tensors.update({f"{KEY}.{suffix}": change(tensors.get(f"{KEY}.{suffix}")).contiguous()})


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("modelopt nvfp4", lambda t: t.pop(f"{KEY}.weight_scale_2"), "weight_scale_2, are missing"),
        ("modelopt nvfp4", changed("weight_scale", lambda t: t[:, ::2]), r"should be .*e4m3fn \[128, 16\]"),
        ("modelopt nvfp4", changed("pre_quant_scale", lambda _: torch.ones(256)), "pre_quant_scale, for which"),
        ("modelopt fp8", changed("weight_scale", lambda _: torch.ones(128, 8)), r"weight_scale is .*\[128, 8\]"),
        ("modelopt fp8", changed("weight", lambda t: t.view(torch.float8_e5m2)), "weight is torch.float8_e5m2"),
        ("gptq", changed("g_idx", lambda t: t.flip(0)), r"cannot read .*k_proj.*act-order"),
        ("gptq", changed("qzeros", lambda t: t.repeat(1, 2)), r"qzeros is .*\[2, 32\], but should be .*\[2, 16\]"),
        ("gptq", changed("qweight", lambda t: t[:24]), "has 2 groups in a row of 192"),
        ("awq", changed("qweight", lambda t: t.T), r"qweight is .*, but should be torch.int32 \[K, 16\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_do_not_fit_their_encoding_are_named(plain, tmp_path, name, edit, message):
    encoding, config, _ = ENCODINGS[name]
    packed, _ = write_encoded(plain, tmp_path, lambda module: module == KEY and encoding, config)
    edit_tensors(packed, edit)
    with pytest.raises(FileError, match=message):
        read_all(packed)


@pytest.mark.parametrize("config", [None, AWQ])
def test_gptq_is_never_read_as_another_method(plain, tmp_path, config):
    packed, _ = write_encoded(plain, tmp_path, projections(gptq), config)
    with pytest.raises(FileError, match="qweight"):
        planned(packed)
