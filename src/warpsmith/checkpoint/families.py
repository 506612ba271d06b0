"""How each family's config.json describes a layer, and what it means by leaving a key out.

The defaults are those of transformers. Sizes have none: a guessed size can only fail later, less clearly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, LayerSpec, MixtureSpec

# Far past any real model. They keep a mistyped size from exhausting memory before it is reported.
MOST_LAYERS = 1024
WIDEST_HEAD = 4096
MOST_EXPERTS = 65536


def _unscaled(config: Settings) -> tuple[float, float, float]:
    return 1.0, 1.0, 1.0


@dataclass(frozen=True)
class Family:
    layer: Callable[[Settings, int], LayerSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    scales: Callable[[Settings], tuple[float, float, float]] = _unscaled  # embedding, residual, logits


def _llama(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(_attention(config), (replace(_dense(config), bias=config.flag("mlp_bias")),))


def _qwen3(config: Settings, index: int) -> LayerSpec:
    window = _qwen_window(config, index, slides=index >= config.integer("max_window_layers", least=0))
    return LayerSpec(replace(_attention(config), qk_norm="head", window=window), (_dense(config),))


def _qwen3_moe(config: Settings, index: int) -> LayerSpec:
    window = _window(config) if config.flag("use_sliding_window") else None
    attention = replace(_attention(config), qk_norm="head", window=window)
    if _qwen_is_dense(config, index):
        return LayerSpec(attention, (_dense(config),))
    return LayerSpec(attention, (_routed(config, "moe_intermediate_size", config.flag("norm_topk_prob")),))


def _qwen2_moe(config: Settings, index: int) -> LayerSpec:
    slides = index % 2 == 0 and index < config.integer("max_window_layers", least=0)
    window = _qwen_window(config, index, slides=slides)
    attention = replace(_attention(config), qkv_bias=config.flag("qkv_bias"), output_bias=False, window=window)
    if _qwen_is_dense(config, index):
        return LayerSpec(attention, (_dense(config),))
    routed = _routed(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    shared = MixtureSpec(dimension(config, "shared_expert_intermediate_size"), scoring="sigmoid")
    return LayerSpec(attention, (routed, shared))


def _mixtral(config: Settings, index: int) -> LayerSpec:
    attention = replace(_attention(config), qkv_bias=False, output_bias=False, window=_window(config))
    return LayerSpec(attention, (_routed(config, "intermediate_size", renormalize=True),))


def _olmoe(config: Settings, index: int) -> LayerSpec:
    clip = config.number("clip_qkv") if "clip_qkv" in config else None
    attention = replace(_attention(config), qk_norm="projection", clip=clip)
    return LayerSpec(attention, (_routed(config, "intermediate_size", config.flag("norm_topk_prob")),))


def _granite_moe(config: Settings, index: int) -> LayerSpec:
    attention = replace(_attention(config), scale=config.number("attention_multiplier", 1.0))
    return LayerSpec(attention, (_routed(config, "intermediate_size", renormalize=True),))


def _granite_scales(config: Settings) -> tuple[float, float, float]:
    return (
        config.number("embedding_multiplier", 1.0),
        config.number("residual_multiplier", 1.0),
        1.0 / config.number("logits_scaling", 1.0),
    )


COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_MIXTRAL = {
    "max_position_embeddings": 131072,
    "eos_token_id": 2,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_OLMOE = {
    "max_position_embeddings": 4096,
    "eos_token_id": 50279,
    "num_experts_per_tok": 8,
    "rms_norm_eps": 1e-5,
}

FAMILIES = {
    "granitemoe": Family(_granite_moe, {**_LLAMA, "num_experts_per_tok": 2}, _granite_scales),
    "llama": Family(_llama, _LLAMA),
    "mixtral": Family(_mixtral, _MIXTRAL),
    "olmoe": Family(_olmoe, _OLMOE),
    "qwen2_moe": Family(_qwen2_moe, {**_QWEN, "num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}),
    "qwen3": Family(_qwen3, {**_QWEN, "num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_moe": Family(_qwen3_moe, {**_QWEN, "num_key_value_heads": 4, "num_experts_per_tok": 8}),
}


def dimension(config: Settings, key: str) -> int:
    size = config.integer(key)
    if size % 8:
        raise config.error(key, "a multiple of 8, so that rows can be read 16 bytes at a time")
    return size


def _attention(config: Settings) -> AttentionSpec:
    heads = config.integer("num_attention_heads")
    key_value_heads = config.integer("num_key_value_heads", heads)
    if heads % key_value_heads:
        raise config.error("num_key_value_heads", f"a divisor of num_attention_heads, {heads}")
    width = config.integer("head_dim") if "head_dim" in config else config.integer("hidden_size") // heads
    if width % 8 or not 0 < width <= WIDEST_HEAD:
        key = config.spelling("head_dim", "num_attention_heads")
        raise config.error(key, f"such that a head's width, now {width}, is one of 8, 16, ... {WIDEST_HEAD}")
    bias = config.flag("attention_bias")
    return AttentionSpec(heads, key_value_heads, width, width**-0.5, qkv_bias=bias, output_bias=bias)


def _window(config: Settings) -> int | None:
    return config.integer("sliding_window") if "sliding_window" in config else None


def _qwen_window(config: Settings, index: int, *, slides: bool) -> int | None:
    """The window of a layer that slides by its family's rule, unless `layer_types` lists them."""
    enabled = config.flag("use_sliding_window")
    if "layer_types" not in config:
        return _window(config) if enabled and slides else None
    kinds, count = config.get("layer_types"), config.integer("num_hidden_layers")
    known = ("full_attention", "sliding_attention")
    if not isinstance(kinds, list) or len(kinds) != count or kinds[index] not in known:
        raise config.error("layer_types", f"a list of {count}, each {' or '.join(known)}")
    if kinds[index] == "full_attention":
        return None
    if not enabled:
        raise config.error("use_sliding_window", "true, since layer_types has sliding_attention")
    return config.integer("sliding_window")


def _qwen_is_dense(config: Settings, index: int) -> bool:
    return (
        index in config.integers("mlp_only_layers")
        or (index + 1) % config.integer("decoder_sparse_step", 1) != 0
        or _expert_count(config, least=0) == 0
    )


def _dense(config: Settings) -> MixtureSpec:
    return MixtureSpec(dimension(config, "intermediate_size"))


def _routed(config: Settings, inner_key: str, renormalize: bool) -> MixtureSpec:
    experts = _expert_count(config, least=1)
    top_k = config.integer("num_experts_per_tok", most=experts)
    return MixtureSpec(dimension(config, inner_key), experts, top_k, "softmax", renormalize)


def _expert_count(config: Settings, least: int) -> int:
    return config.integer(config.spelling("num_local_experts", "num_experts"), least=least, most=MOST_EXPERTS)
