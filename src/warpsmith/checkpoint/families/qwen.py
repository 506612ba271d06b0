"""Qwen, from 1.5 to the hybrids in which most layers are Gated DeltaNet."""

from dataclasses import replace

from warpsmith.checkpoint.families import parts
from warpsmith.checkpoint.families.parts import WIDEST_HEAD, Family, attention, dense, dimension, routed
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, DeltaSpec, LayerSpec, MixtureSpec, RopeSpec


def _qwen3(config: Settings, index: int) -> LayerSpec:
    window = _window(config, index, slides=index >= config.integer("max_window_layers", least=0))
    return LayerSpec(replace(attention(config), qk_norm="head", window=window), (dense(config),))


def _qwen3_moe(config: Settings, index: int) -> LayerSpec:
    window = parts.window(config) if config.flag("use_sliding_window") else None
    own = replace(attention(config), qk_norm="head", window=window)
    if _is_dense(config, index):
        return LayerSpec(own, (dense(config),))
    return LayerSpec(own, (routed(config, "moe_intermediate_size", config.flag("norm_topk_prob")),))


def _qwen2_moe(config: Settings, index: int) -> LayerSpec:
    slides = index % 2 == 0 and index < config.integer("max_window_layers", least=0)
    window = _window(config, index, slides=slides)
    own = replace(attention(config), qkv_bias=config.flag("qkv_bias"), output_bias=False, window=window)
    if _is_dense(config, index):
        return LayerSpec(own, (dense(config),))
    return LayerSpec(own, _with_shared(config, config.flag("norm_topk_prob")))


def _qwen3_next(config: Settings, index: int) -> LayerSpec:
    if _is_dense(config, index):
        return LayerSpec(_hybrid(config, index), (dense(config),))
    return LayerSpec(_hybrid(config, index), _with_shared(config, config.flag("norm_topk_prob")))


def _qwen3_5_moe(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(_hybrid(config, index), _with_shared(config, renormalize=True))


def _hybrid(config: Settings, index: int) -> AttentionSpec | DeltaSpec:
    by_rule = (index + 1) % config.integer("full_attention_interval", 4) == 0
    if parts.is_full(config, index, "linear_attention", by_rule=by_rule):
        return replace(attention(config), qk_norm="head", gated=True)
    config.choice("hidden_act", {"silu": None, "swish": None})  # it also follows the convolution
    return DeltaSpec(
        key_heads=parts.divisor(config, "linear_num_key_heads", "linear_num_value_heads"),
        value_heads=config.integer("linear_num_value_heads"),
        key_width=dimension(config, "linear_key_head_dim", WIDEST_HEAD),
        value_width=dimension(config, "linear_value_head_dim", WIDEST_HEAD),
        taps=config.integer("linear_conv_kernel_dim", least=2),
    )


def _partial_rope(config: Settings) -> tuple[RopeSpec, int]:
    """For text, the three axes of Qwen3.5's multimodal RoPE have one position, which makes it the plain one."""
    return read_rope(config, parts.head_width(config), partial=True)


def _with_shared(config: Settings, renormalize: bool) -> tuple[MixtureSpec, ...]:
    shared = MixtureSpec(dimension(config, "shared_expert_intermediate_size"), scoring="sigmoid")
    return routed(config, "moe_intermediate_size", renormalize), shared


def _window(config: Settings, index: int, *, slides: bool) -> int | None:
    enabled = config.flag("use_sliding_window")
    if parts.is_full(config, index, "sliding_attention", by_rule=not (enabled and slides)):
        return None
    if not enabled:
        raise config.error("use_sliding_window", "true, since layer_types has sliding_attention")
    return config.integer("sliding_window") if "layer_types" in config else parts.window(config)


def _is_dense(config: Settings, index: int) -> bool:
    return (
        index in config.integers("mlp_only_layers")
        or (index + 1) % config.integer("decoder_sparse_step", 1) != 0
        or parts.expert_count(config, least=0) == 0
    )


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_HYBRID = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

FAMILIES = {
    "qwen2_moe": Family(_qwen2_moe, {**_QWEN, "num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}),
    "qwen3": Family(_qwen3, {**_QWEN, "num_key_value_heads": 32, "head_dim": 128}),
    "qwen3_moe": Family(_qwen3_moe, {**_QWEN, "num_key_value_heads": 4, "num_experts_per_tok": 8}),
    "qwen3_next": Family(_qwen3_next, {**_HYBRID, "num_experts_per_tok": 10, "norm_topk_prob": True}, _partial_rope),
    "qwen3_5_moe_text": Family(_qwen3_5_moe, {**_HYBRID, "num_experts_per_tok": 8}, _partial_rope),
}
