"""Gemma 4, dense and MoE: a norm after every block too, and wider heads in the few layers that have no window."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.families.base import (
    MAX_LAYERS,
    Family,
    GgufArchitecture,
    attention,
    dense,
    each_layer,
    head_dim,
    is_full,
    routed,
)
from warpsmith.checkpoint.families.tensor_names import (
    GGUF_NAMES,
    SAFETENSORS_NAMES,
    Names,
    any_of,
    experts,
    fused_experts,
    mlp,
)
from warpsmith.checkpoint.file_weights import FileTensor
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec, MlpSpec, MoeSpec, RopeSpec

_HEAD_KEYS = ("head_dim", "num_key_value_heads")
_OF_SMALL_MODELS = {
    "hidden_size_per_layer_input": "per-layer embeddings",
    "num_kv_shared_layers": "layers that share a KV cache",
}

# ---- config.json


def _layer(config: Settings, index: int) -> LayerSpec:
    for key, feature in _OF_SMALL_MODELS.items():
        if config.integer(key, 0, least=0):
            raise config.error(key, f"0: Warpsmith does not run Gemma 4 E2B or E4B, which have {feature}")
    if config.get("use_bidirectional_attention") == "all":
        raise config.error("use_bidirectional_attention", "vision or null: text must be causal")
    full = _is_full(config, index)
    mixer = replace(
        attention(_with_heads_of(config, index)),
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        keys_as_values=full and config.flag("attention_k_eq_v"),
        window=None if full else config.integer("sliding_window"),
    )
    ffn = _moe(config) if config.flag("enable_moe_block") else dense(config)
    return LayerSpec(mixer, ffn, post_norms=True, stream_scale=True)


def _moe(config: Settings) -> MoeSpec:
    return replace(
        routed(config, "moe_intermediate_size", renormalize=True, top_key="top_k_experts"),
        router_norm=True,
        expert_scales=True,
        shared=dense(config),
        branch_norms=True,
    )


def _is_full(config: Settings, index: int) -> bool:
    last = index + 1 == config.integer("num_hidden_layers")
    return is_full(config, index, "sliding_attention", by_rule=(index + 1) % 6 == 0) or last


def _with_heads_of(config: Settings, index: int) -> Settings:
    """Return the config with one layer's heads, from the keys for full layers or from transformers' own section."""
    if "per_layer_config" not in config:
        names = {"head_dim": "global_head_dim"}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            names["num_key_value_heads"] = "num_global_key_value_heads"
        return config.overlaid(config, names) if _is_full(config, index) else config
    layers = config.section("per_layer_config")
    layer = layers.section(next((key for key in layers.values if key.lstrip("0") == str(index).lstrip("0")), ""))
    if unknown := layer.values.keys() - _HEAD_KEYS:
        raise layer.error(min(unknown), f"absent: layers may differ only in {' and '.join(_HEAD_KEYS)}")
    return config.overlaid(layer, {key: key for key in layer.values})


def _rope(config: Settings, full: bool = True) -> tuple[RopeSpec, int]:
    layers = [index for index in range(config.integer("num_hidden_layers")) if _is_full(config, index) == full]
    widths = {head_dim(_with_heads_of(config, index)) for index in layers} or {head_dim(config)}
    if len(widths) > 1:
        raise config.error("per_layer_config", "such that the layers of one type have one head_dim")
    rope = config.section("rope_parameters").section("full_attention" if full else "sliding_attention")
    return read_rope(config, widths.pop(), rope=rope)


def _fields(config: Settings) -> dict[str, Any]:
    return {
        "embedding_scale": config.integer("hidden_size") ** 0.5,
        "logit_cap": config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        "window_rope": _rope(config, full=False)[0],
        "overflows_fp16": True,
    }


_DEFAULTS = {
    "max_position_embeddings": 131072,
    "eos_token_id": 1,
    "tie_word_embeddings": True,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 256,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
# The 12B model has a type of its own, for the way in which it takes images and sound.
_UNIFIED_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 262144,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
}

# ---- Tensor names. The dense MLP beside the routed experts is the shared expert, and keeps its norm's name.

_NAMES: Names = {
    **SAFETENSORS_NAMES,
    "mixer.post_norm": ["post_attention_layernorm.weight"],
    "ffn.pre_norm": [
        FileTensor("pre_feedforward_layernorm.weight", ffn=MlpSpec),
        FileTensor("pre_feedforward_layernorm_2.weight", ffn=MoeSpec),
    ],
    "ffn.post_norm": ["post_feedforward_layernorm.weight"],
    "ffn.stream_scale": ["layer_scalar"],
    "moe.router": ["router.proj.weight"],
    "moe.router_norm": ["router.scale"],
    "moe.expert_scales": ["router.per_expert_scale"],
    "moe.post_norm": ["post_feedforward_layernorm_2.weight"],
    **any_of(
        fused_experts("experts.gate_up_proj", "experts.down_proj"),
        *(
            experts(*(f"{module}.{{expert}}.{matrix}_proj.weight" for matrix in ("gate", "up", "down")))
            for module in ("experts", "moe.experts")  # the second is in some NVFP4 files
        ),
    ),
    "shared.pre_norm": ["pre_feedforward_layernorm.weight"],
    "shared.post_norm": ["post_feedforward_layernorm_1.weight"],
    **mlp("shared", "mlp.{}_proj"),
}
_GGUF_NAMES: Names = {
    **GGUF_NAMES,
    "mixer.post_norm": ["post_attention_norm.weight"],
    "ffn.pre_norm": [FileTensor("ffn_norm.weight", ffn=MlpSpec), FileTensor("pre_ffw_norm_2.weight", ffn=MoeSpec)],
    "ffn.post_norm": ["post_ffw_norm.weight"],
    "ffn.stream_scale": ["layer_output_scale.weight"],
    "moe.router_norm": ["ffn_gate_inp.scale"],
    "moe.expert_scales": ["ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"],  # the second is Ollama's
    "moe.post_norm": ["post_ffw_norm_2.weight"],
    "shared.pre_norm": ["ffn_norm.weight"],
    "shared.post_norm": ["post_ffw_norm_1.weight"],
    **mlp("shared", "ffn_{}"),
}

# ---- GGUF metadata


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """Partial RoPE needs no setting here: rope_freqs has a huge divisor for each pair that a full layer leaves."""
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    slides, heads = (
        each_layer(metadata, key, count) for key in ("attention.sliding_window_pattern", "attention.head_count_kv")
    )
    if slides[-1]:
        raise metadata.error("attention.sliding_window_pattern", "false for the last layer")
    widths = metadata.integer("attention.key_length"), metadata.integer("attention.key_length_swa")
    return {
        "enable_moe_block": any(name.endswith(".ffn_gate_inp.weight") for name in tensors),
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": metadata.number("final_logit_softcapping", 30.0, zero=True) or None,
        "attention_k_eq_v": not any(f"blk.{count - 1}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
        "layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides],
        "per_layer_config": {
            str(index): {"head_dim": widths[bool(slides[index])], "num_key_value_heads": heads[index]}
            for index in range(count)
        },
        "rope_parameters": {
            "full_attention": {"rope_theta": config.number("rope_theta"), **config.get("rope_scaling", {})},
            "sliding_attention": {"rope_theta": metadata.number("rope.freq_base_swa", 1e4)},
        },
    }


_GGUF_KEYS = {
    "sliding_window": "attention.sliding_window",
    "top_k_experts": "expert_used_count",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}

FAMILIES = [
    Family("gemma4_text", _layer, _DEFAULTS, _rope, _fields, "hidden_activation", _NAMES),
    Family("gemma4_unified_text", _layer, _UNIFIED_DEFAULTS, _rope, _fields, "hidden_activation", _NAMES),
]
GGUF_ARCHITECTURES = [
    GgufArchitecture(
        "gemma4",
        "gemma4_text",
        _GGUF_KEYS,
        _from_gguf,
        whole_heads=False,
        tensor_names=_GGUF_NAMES,
        sampling=lambda metadata: {"temperature": 1.0, "top_p": 0.95, "top_k": 64},
    )
]
