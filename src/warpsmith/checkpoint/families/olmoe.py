"""OLMoE: norms over all heads of the queries and of the keys, and a limit on their values."""

from dataclasses import replace

from warpsmith.checkpoint.families.base import Family, GgufArchitecture, attention, routed
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _layer(config: Settings, index: int) -> LayerSpec:
    clip = config.number("clip_qkv") if "clip_qkv" in config else None
    mixer = replace(attention(config), qk_norm="projection", clip=clip)
    return LayerSpec(mixer, routed(config, "intermediate_size", config.flag("norm_topk_prob")))


_DEFAULTS = {"max_position_embeddings": 4096, "eos_token_id": 50279, "num_experts_per_tok": 8, "rms_norm_eps": 1e-5}

FAMILIES = [Family("olmoe", _layer, _DEFAULTS)]
GGUF_ARCHITECTURES = [GgufArchitecture("olmoe", "olmoe", {"clip_qkv": "attention.clamp_kqv"})]
