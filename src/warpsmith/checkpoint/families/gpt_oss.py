"""gpt-oss: sinks, a window on every other layer, and a bias on everything."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.families.base import Family, GgufArchitecture, attention, is_full, routed, with_rope_scaling
from warpsmith.checkpoint.families.tensor_names import GGUF_NAMES, SAFETENSORS_NAMES, Names, linear
from warpsmith.checkpoint.file_weights import Computed, FileTensor, Rows, TransformFor
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _layer(config: Settings, index: int) -> LayerSpec:
    full = is_full(config, index, "sliding_attention", by_rule=index % 2 == 1)
    mixer = replace(attention(config), sinks=True, window=None if full else config.integer("sliding_window"))
    experts = routed(config, "intermediate_size", renormalize=True)
    return LayerSpec(mixer, replace(experts, bias=True, router_bias=True))


def _fields(config: Settings) -> dict[str, Any]:
    return {"activation": "swiglu_oai", "overflows_fp16": True}


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """GGUF has no key for `truncate`, so llama.cpp rounds the ends of YaRN's ramp. gpt-oss was trained without."""
    if metadata.integer("attention.sliding_window_pattern", 2) != 2:
        raise metadata.error("attention.sliding_window_pattern", "2")
    return with_rope_scaling(config, truncate=False)


def _alternate_rows(place: int) -> TransformFor:
    """The rows of gate and up alternate, and so do their biases."""
    return lambda shape, mixer: Rows.of(shape, (1, 1), place)


def _alternate_biases(place: int) -> TransformFor:
    return lambda shape, mixer: Computed((shape[0], 2 * shape[1]), lambda both: both[:, place::2])


_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "sliding_window": 128,
    "num_experts_per_tok": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096},
}
_NAMES: Names = {
    **SAFETENSORS_NAMES,
    "attention.sinks": ["self_attn.sinks"],
    **linear("moe.router", "mlp.router"),
    "moe.gate": [FileTensor("mlp.experts.gate_up_proj", _alternate_rows(0), transposed=True)],
    "moe.up": [FileTensor("mlp.experts.gate_up_proj", _alternate_rows(1), transposed=True)],
    "moe.down": [FileTensor("mlp.experts.down_proj", transposed=True)],
    "moe.gate_bias": [FileTensor("mlp.experts.gate_up_proj_bias", _alternate_biases(0))],
    "moe.up_bias": [FileTensor("mlp.experts.gate_up_proj_bias", _alternate_biases(1))],
    "moe.down_bias": ["mlp.experts.down_proj_bias"],
}
_GGUF_NAMES: Names = {**GGUF_NAMES, "attention.sinks": ["attn_sinks.weight"]}
_GGUF_KEYS = {"sliding_window": "attention.sliding_window", "intermediate_size": "expert_feed_forward_length"}

FAMILIES = [Family("gpt_oss", _layer, _DEFAULTS, fields=_fields, tensor_names=_NAMES)]
GGUF_ARCHITECTURES = [GgufArchitecture("gpt-oss", "gpt_oss", _GGUF_KEYS, _from_gguf, tensor_names=_GGUF_NAMES)]
