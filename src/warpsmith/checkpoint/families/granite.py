"""Granite's MoE: a multiplier on the embedding, the attention scores, each block's output and the logits."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.families.base import Family, GgufArchitecture, attention, routed
from warpsmith.checkpoint.families.tensor_names import SAFETENSORS_NAMES, any_of, fused_experts, moe
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _layer(config: Settings, index: int) -> LayerSpec:
    mixer = replace(attention(config), scale=config.number("attention_multiplier", 1.0))
    return LayerSpec(mixer, routed(config, "intermediate_size", renormalize=True))


def _fields(config: Settings) -> dict[str, float]:
    return {
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1.0 / config.number("logits_scaling", 1.0),
    }


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    if not metadata.flag("rope.scaling.finetuned", True):
        raise metadata.error("rope.scaling.finetuned", "true: false marks a Granite without RoPE")
    return {"attention_multiplier": config.get("attention_multiplier", config.integer("head_dim") ** -0.5)}


_DEFAULTS = {"max_position_embeddings": 2048, "eos_token_id": 2, "num_experts_per_tok": 2}
_NAMES = SAFETENSORS_NAMES | any_of(
    {"moe.router": ["block_sparse_moe.router.layer.weight", "block_sparse_moe.router.weight"]},
    fused_experts("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    moe("block_sparse_moe"),
)
_GGUF_KEYS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}

FAMILIES = [Family("granitemoe", _layer, _DEFAULTS, fields=_fields, tensor_names=_NAMES)]
GGUF_ARCHITECTURES = [GgufArchitecture("granitemoe", "granitemoe", _GGUF_KEYS, _from_gguf, interleaved=True)]
