"""Llama, and Mixtral, whose GGUF files have Llama's architecture."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.families.base import Family, GgufArchitecture, attention, dense, routed, window
from warpsmith.checkpoint.families.tensor_names import SAFETENSORS_NAMES, any_of, experts, moe
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _llama(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(attention(config), replace(dense(config), bias=config.flag("mlp_bias")))


def _mixtral(config: Settings, index: int) -> LayerSpec:
    mixer = replace(attention(config), qkv_bias=False, output_bias=False, window=window(config))
    return LayerSpec(mixer, routed(config, "intermediate_size", renormalize=True))


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    return {"model_type": "mixtral"} if "num_experts" in config else {}


_LLAMA = {"max_position_embeddings": 2048, "eos_token_id": 2}
_MIXTRAL = {
    "max_position_embeddings": 131072,
    "eos_token_id": 2,
    "num_key_value_heads": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
_MIXTRAL_NAMES = SAFETENSORS_NAMES | any_of(
    experts(*(f"block_sparse_moe.experts.{{expert}}.{matrix}.weight" for matrix in ("w1", "w3", "w2"))),
    moe("block_sparse_moe"),
    moe("mlp"),
)

FAMILIES = [Family("llama", _llama, _LLAMA), Family("mixtral", _mixtral, _MIXTRAL, tensor_names=_MIXTRAL_NAMES)]
GGUF_ARCHITECTURES = [GgufArchitecture("llama", "llama", derive=_from_gguf, interleaved=True)]
