"""Checkpoints as their authors publish them: quantised, multimodal, or with layers that decoding has no use for."""

import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

import warpsmith as ws
from tests.checkpoint.test_weights import assert_same_weights, read_all
from tests.checkpoints import (
    COMMON,
    SETTINGS,
    edit_json,
    edit_tensors,
    reference_logits,
    reference_model,
    write_checkpoint,
)
from tests.emulator import EMULATOR
from tests.ggufs import convert
from tests.loading import load_in, planned
from tests.model.test_decoder import CPU, random_tokens, run
from tests.model.test_gguf import in_fp32
from tests.model.test_quantized import CONFIGS, as_fp8, as_mxfp4
from warpsmith.checkpoint import codecs, open_checkpoint
from warpsmith.errors import FileError
from warpsmith.jit.devices import standing_in

NEWER = ["gpt_oss", "deepseek_v3", "qwen3_next", "qwen3_5_moe_text", "gemma4_text"]
VISION = {"hidden_size": 16, "intermediate_size": 16}
TOWERS = {
    "qwen3_5_moe": VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 128, "num_position_embeddings": 4},
    "gemma4": VISION | {"num_hidden_layers": 1, "head_dim": 8, "position_embedding_size": 4},
    "gemma4_unified": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
}
TOWERS["qwen3_5"] = TOWERS["qwen3_5_moe"]


def quantized_pair(root, family, format, encode):
    """`encode` gives a tensor's replacements and the values that they stand for, or None to leave it."""
    torch.manual_seed(0)
    packed = write_checkpoint(root / "packed", family, tokenizer=False)
    exact, values = shutil.copytree(packed, root / "exact"), {}

    def replace_tensors(tensors):
        for name in list(tensors):
            if encoded := encode(name, tensors[name]):
                del tensors[name]
                tensors |= encoded[0]
                values[name] = encoded[1].contiguous()

    edit_tensors(packed, replace_tensors)
    edit_tensors(exact, lambda tensors: tensors.update(values))
    edit_json(packed / "config.json", quantization_config=CONFIGS[format])
    return packed, exact


def assert_packed_logits_equal(packed, exact):
    decoder, tokens = load_in(torch.float32, planned(packed)), random_tokens(9)
    torch.testing.assert_close(run(decoder, tokens, prefill=7), reference_logits(exact, tokens), rtol=0, atol=5e-5)
    return decoder


def test_gpt_oss_keeps_its_mxfp4_experts_which_are_not_transposed(tmp_path, monkeypatch):
    def encode(name, weight):
        if not name.endswith("_proj"):
            return None
        parts, values = as_mxfp4(name, weight.mT.contiguous())
        return parts, values.mT

    monkeypatch.setattr(codecs, "PIECE_VALUES", 1000)
    packed, exact = quantized_pair(tmp_path, "gpt_oss", "MXFP4", encode)
    moe = assert_packed_logits_equal(packed, exact).layers[0].ffn.body
    assert [weight.format for weight in moe.routed.experts[:3]] == ["MXFP4"] * 3
    assert_same_weights(packed, exact)


def test_gpt_oss_in_fp8_is_refused(tmp_path):
    packed, _ = quantized_pair(
        tmp_path, "gpt_oss", "FP8_BLOCK", lambda name, w: name[-5:] == "_proj" and as_fp8(name, w)
    )
    with pytest.raises(FileError, match="gate_up_proj is FP8_BLOCK, but should be MXFP4 or unquantised"):
        planned(packed)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next", "qwen3_5_moe_text"])
def test_fp8_stays_packed_though_its_rows_are_regrouped(family, tmp_path):
    packed, exact = quantized_pair(tmp_path, family, "FP8_BLOCK", lambda name, w: "_proj" in name and as_fp8(name, w))
    qkv = assert_packed_logits_equal(packed, exact).layers[0].mixer.body.qkv
    assert (qkv[0] if isinstance(qkv, tuple) else qkv).format == "FP8_BLOCK"
    assert_same_weights(packed, exact)


@pytest.mark.parametrize(("family", "early"), [("deepseek_v2", True), ("deepseek_v3", False), ("qwen3_next", True)])
def test_a_quantised_gguf_has_its_values_whether_a_weight_stays_packed_or_not(family, early, tmp_path):
    model = convert(write_checkpoint(tmp_path, family, tokenizer=False), early=early)
    fits = {name for name, tensor in model.tensors.items() if tensor.ndim > 1 and tensor.shape[-1] % 32 == 0}
    models = model.quantized(lambda name: name in fits and "Q8_0")
    packed, exact = (each.write(tmp_path / f"{index}.gguf") for index, each in enumerate(models))
    actual = run(load_in(torch.float32, planned(packed)), random_tokens(9), prefill=7)
    torch.testing.assert_close(actual, in_fp32(exact, random_tokens(9)), rtol=0, atol=5e-5)


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_gives_its_language_model(family, tmp_path):
    text = write_checkpoint(tmp_path / "text", f"{family}_text", tokenizer=False)
    published = json.loads(json.dumps(COMMON | SETTINGS[f"{family}_text"] | {"pad_token_id": 2}))
    config = transformers.AutoConfig.for_model(family, text_config=dict(published), vision_config=TOWERS[family])
    model = transformers.AutoModelForImageTextToText.from_config(config)
    source = transformers.AutoModelForCausalLM.from_pretrained(text)
    model.model.language_model.load_state_dict(source.model.state_dict())
    model.lm_head.load_state_dict(source.lm_head.state_dict())
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", text_config=published, eos_token_id=[3, 4])
    edit_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(2, 2)}))

    tokens = random_tokens(9)
    expected = model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0].detach()
    torch.testing.assert_close(in_fp32(tmp_path, tokens), expected, rtol=0, atol=5e-5)
    assert open_checkpoint(tmp_path).spec.end_tokens >= {3, 4}


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        (
            "qwen3_5_moe_text",
            r"^(model\.language_model|model|lm_head)",
            lambda m: f"language_model.{m[0].split('.')[0]}",
        ),
        ("gemma4_text", r"\.experts\.", ".moe.experts."),
    ],
    ids=["language_model first", "moe.experts"],
)
def test_the_names_of_community_quantisations(tmp_path, family, pattern, replacement):
    folder = write_checkpoint(tmp_path, family, tokenizer=False)
    expected = read_all(folder)

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
            stem = name.removesuffix("gate_up_proj")
            stacks = *tensors.pop(name).chunk(2, 1), tensors.pop(f"{stem}down_proj")
            for matrix, stack in zip(("gate", "up", "down"), stacks, strict=True):
                tensors |= {f"{stem}{at}.{matrix}_proj.weight": one.clone() for at, one in enumerate(stack)}
        for name in list(tensors):
            tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)

    edit_tensors(folder, rename)
    torch.testing.assert_close(read_all(folder), expected, rtol=0, atol=0)


def test_suppressed_tokens_are_never_generated(tmp_path):
    folder, prompt = write_checkpoint(tmp_path, "gemma4_unified_text", tokenizer=False), random_tokens(5)
    usual = reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=6)[0, 5:].tolist()
    edit_json(folder / "generation_config.json", suppress_tokens=usual)
    expected = reference_model(folder).generate(torch.tensor([prompt]), max_new_tokens=6)[0, 5:].tolist()
    model = convert(folder)
    model.metadata["tokenizer.ggml.suppress_tokens"] = [*usual, 10**6]
    assert open_checkpoint(model.write(tmp_path / "model.gguf")).spec.suppressed_tokens == {*usual, 10**6}
    [done] = ws.load(folder, device="cpu").generate([prompt], max_tokens=6, temperature=0)
    assert done.token_ids == expected
    assert not set(expected) & set(usual)


def test_only_some_tensors_may_be_under_language_model(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5_moe_text", tokenizer=False)
    expected = read_all(folder)

    def mix_roots(tensors):
        for index, name in enumerate(sorted(tensors)):
            root = "model." + "language_model." * (index % 3)
            tensors[name.replace("language_model.", "").replace("model.", root, 1)] = tensors.pop(name)
        tensors["model.language_model.visual.norm.weight"] = torch.ones(4)

    edit_tensors(folder, mix_roots)
    torch.testing.assert_close(read_all(folder), expected, rtol=0, atol=0)
    twice = {f"model.{root}norm.weight": torch.ones(128) for root in ("", "language_model.")}
    edit_tensors(folder, lambda tensors: tensors.update(twice))
    with pytest.raises(FileError, match=r"holds both .*norm\.weight and .*, which are names of one weight"):
        planned(folder)


def test_a_dense_gemma_may_have_the_moes_model_type(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma4_text", tokenizer=False, enable_moe_block=False)
    model, tokens = convert(folder), random_tokens(9)
    model.metadata["gemma4.expert_used_count"] = 2  # the converter copies what a config has, used or not
    edit_json(folder / "config.json", num_experts=None, top_k_experts=None)
    for path in (folder, model.write(tmp_path / "model.gguf")):
        torch.testing.assert_close(in_fp32(path, tokens), reference_logits(folder, tokens), rtol=0, atol=5e-5)


def test_gemmas_moe_does_not_take_the_dense_models_norm_for_a_missing_one(tmp_path):
    folder = write_checkpoint(tmp_path, "gemma4_text", tokenizer=False)
    edit_tensors(folder, lambda tensors: tensors.pop("model.layers.1.pre_feedforward_layernorm_2.weight"))
    with pytest.raises(FileError, match=r"lacks model\.layers\.1\.pre_feedforward_layernorm_2"):
        planned(folder)


def test_deepseeks_prediction_layer_is_skipped_but_no_other(tmp_path):
    folder = write_checkpoint(tmp_path, "deepseek_v3", tokenizer=False)
    expected = read_all(folder)

    def repeat_last_layer(tensors):
        tensors |= {name.replace("layers.1", "layers.2"): tensor.clone() for name, tensor in tensors.items()}

    edit_tensors(folder, repeat_last_layer)
    with pytest.raises(FileError, match=r"holds model\.layers\.2\."):
        planned(folder)
    edit_tensors(folder, lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(128, 256)}))
    torch.testing.assert_close(read_all(folder), expected, rtol=0, atol=0)


def test_a_ggufs_prediction_layers_are_skipped(tmp_path):
    model = convert(write_checkpoint(tmp_path, "qwen3_5_moe_text", tokenizer=False))
    expected = read_all(model.write(tmp_path / "without.gguf"))
    model.tensors["blk.2.nextn.enorm.weight"] = model.tensors["blk.2.attn_norm.weight"] = torch.ones(128).numpy()
    model.metadata |= {"qwen35moe.block_count": 3, "qwen35moe.nextn_predict_layers": 1}
    torch.testing.assert_close(read_all(model.write(tmp_path / "with.gguf")), expected, rtol=0, atol=0)


def config_only(folder, family, **changes):
    edit_json(folder / "config.json", model_type=family, **COMMON | SETTINGS[family] | changes)
    return folder


@pytest.mark.parametrize("family", NEWER)
@pytest.mark.parametrize("quantize", [None, "Q8_0"])
def test_random_weights_give_finite_logits_that_follow_the_context(family, quantize, tmp_path):
    engine = ws.load(config_only(tmp_path, family), device="cpu", context=128, random_weights=True, quantize=quantize)
    logits = engine.logits([*random_tokens(60), 7, *random_tokens(60, 1), 7])
    assert logits.isfinite().all()
    assert not torch.equal(logits[60], logits[-1])


@pytest.mark.parametrize(
    ("family", "roles"),
    [
        ("deepseek_v3", "mla.query_down mla.query_up mla.latent mla.output mlp.gate mlp.up mlp.down"),
        ("qwen3_next", "delta.query delta.key delta.value delta.gate delta.output"),
    ],
)
def test_only_the_large_projections_are_quantised(family, roles, tmp_path):
    plan = planned(config_only(tmp_path, family), "Q8_0", random_weights=True)
    packed = {name.role for name in plan.quant.formats if not name.role.startswith("attention.")}
    experts = {f"{scope}.{matrix}" for scope in ("moe", "shared") for matrix in ("gate", "up", "down")}
    assert packed == {"embedding", "head", *experts, *roles.split()}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"n_group": 4}, "n_group is 4, but should be a divisor"),
        ("deepseek_v3", {"num_experts_per_tok": 5}, "topk_group is 2, but should be a whole number, at least 3"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method is .* group_limited_greedy"),
        ("deepseek_v2", {"kv_lora_rank": 60}, "kv_lora_rank is 60, but should be a multiple of 8"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 2}, "layer_types .* each full_attention or sliding"),
        ("qwen3_next", {"full_attention_interval": 3}, "full_attention_interval is 3, .* has full attention"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3, but should be a divisor"),
        ("qwen3_next", {"partial_rotary_factor": 0.05}, "partial_rotary_factor is 0.05, .* whole pairs"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, 'output_gate_type is "sigmoid", .* silu, swish'),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types .* a list of 2, each dense or sparse"),
        ("gemma4_text", {"hidden_size_per_layer_input": 8}, "hidden_size_per_layer_input is 8, .*E4B.* per-layer emb"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1, .*E2B or E4B.* share a KV cache"),
        ("gemma4_text", {"global_head_dim": 12}, "global_head_dim is 12"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, r"per_layer_config\.1\.sliding_window"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_setting_is_named(family, changes, message, tmp_path):
    with pytest.raises(FileError, match=rf"config\.json: {message}"):
        planned(config_only(tmp_path, family, **changes), random_weights=True)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_text", {"global_head_dim": 1024}, "heads are 1024 wide"),
        ("gpt_oss", {"head_dim": 24}, "heads are 24 wide; .* with an FP8 cache"),
        ("deepseek_v2", {"kv_lora_rank": 1024}, r"latents are 1024 \+ 16 wide"),
        ("deepseek_v3", {"n_routed_experts": 128, "n_group": 64}, "experts are in 64 groups"),
        ("qwen3_next", {"linear_key_head_dim": 24}, "head_dim_k=24"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_sizes_that_the_kernels_cannot_take_are_refused_before_any_weight(family, changes, message, tmp_path):
    plan = planned(config_only(tmp_path, family, **changes), random_weights=True)
    unreadable = replace(plan, sources=dict.fromkeys(plan.sources))
    with standing_in(EMULATOR, CPU), pytest.raises(FileError, match=f"{message}.*, so use the CPU$"):
        load_in(torch.bfloat16, unreadable, cache_dtype=torch.float8_e4m3fn)
