"""Gemma 4's MoE: a norm after every sublayer too, and wider heads in the few layers that have no window."""

from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.families.parts import Family, attention, dense, head_width, is_full, routed
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec, RopeSpec

_HEAD_KEYS = ("head_dim", "num_key_value_heads")


def _layer(config: Settings, index: int) -> LayerSpec:
    if not config.flag("enable_moe_block"):
        raise config.error("enable_moe_block", "true: of Gemma 4, Warpsmith runs only the MoE")
    for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
        if config.integer(key, 0, least=0):
            raise config.error(key, "0, as in Gemma 4's MoE")
    if config.get("use_bidirectional_attention") == "all":
        raise config.error("use_bidirectional_attention", "vision or null: text must be causal")
    full = _is_full(config, index)
    own = replace(
        attention(_with_heads_of(config, index)),
        scale=1.0,
        qk_norm="head",
        value_norm=True,
        keys_as_values=full and config.flag("attention_k_eq_v"),
        window=None if full else config.integer("sliding_window"),
    )
    experts = routed(config, "moe_intermediate_size", renormalize=True, top_key="top_k_experts")
    return LayerSpec(own, (experts, dense(config)), sandwiched=True)


def _is_full(config: Settings, index: int) -> bool:
    last = index + 1 == config.integer("num_hidden_layers")
    return is_full(config, index, "sliding_attention", by_rule=(index + 1) % 6 == 0) or last


def _with_heads_of(config: Settings, index: int) -> Settings:
    """Published configs have keys for the full layers' heads. transformers saves them layer by layer."""
    if "per_layer_config" not in config:
        names = {"head_dim": "global_head_dim"}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            names["num_key_value_heads"] = "num_global_key_value_heads"
        return config.overlaid(config, names) if _is_full(config, index) else config
    layers = config.section("per_layer_config")
    own = layers.section(next((key for key in layers.values if key.lstrip("0") == str(index).lstrip("0")), ""))
    if unknown := own.values.keys() - _HEAD_KEYS:
        raise own.error(min(unknown), f"absent: layers may differ only in {' and '.join(_HEAD_KEYS)}")
    return config.overlaid(own, {key: key for key in own.values})


def _rope(config: Settings, full: bool = True) -> tuple[RopeSpec, int]:
    layers = [index for index in range(config.integer("num_hidden_layers")) if _is_full(config, index) == full]
    widths = {head_width(_with_heads_of(config, index)) for index in layers} or {head_width(config)}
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

FAMILIES = {"gemma4_text": Family(_layer, _DEFAULTS, _rope, _fields, "hidden_activation")}
