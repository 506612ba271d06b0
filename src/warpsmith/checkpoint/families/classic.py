"""Llama, and the families that differ from it in little but their experts."""

from dataclasses import replace

from warpsmith.checkpoint.families.parts import Family, attention, dense, routed, window
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _llama(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(attention(config), (replace(dense(config), bias=config.flag("mlp_bias")),))


def _mixtral(config: Settings, index: int) -> LayerSpec:
    own = replace(attention(config), qkv_bias=False, output_bias=False, window=window(config))
    return LayerSpec(own, (routed(config, "intermediate_size", renormalize=True),))


def _olmoe(config: Settings, index: int) -> LayerSpec:
    clip = config.number("clip_qkv") if "clip_qkv" in config else None
    own = replace(attention(config), qk_norm="projection", clip=clip)
    return LayerSpec(own, (routed(config, "intermediate_size", config.flag("norm_topk_prob")),))


def _granite_moe(config: Settings, index: int) -> LayerSpec:
    own = replace(attention(config), scale=config.number("attention_multiplier", 1.0))
    return LayerSpec(own, (routed(config, "intermediate_size", renormalize=True),))


def _granite_scales(config: Settings) -> dict[str, float]:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1.0 / config.number("logits_scaling", 1.0),
    }


_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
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
    "granitemoe": Family(_granite_moe, {**_LLAMA, "num_experts_per_tok": 2}, fields=_granite_scales),
    "llama": Family(_llama, _LLAMA),
    "mixtral": Family(_mixtral, _MIXTRAL),
    "olmoe": Family(_olmoe, _OLMOE),
}
