"""gpt-oss: sinks, a window on every other layer, and a bias on everything."""

from dataclasses import replace

from warpsmith.checkpoint.families.parts import Family, attention, is_full, routed
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec


def _layer(config: Settings, index: int) -> LayerSpec:
    full = is_full(config, index, "sliding_attention", by_rule=index % 2 == 1)
    own = replace(attention(config), sinks=True, window=None if full else config.integer("sliding_window"))
    experts = routed(config, "intermediate_size", renormalize=True)
    return LayerSpec(own, (replace(experts, bias=True, router_bias=True),))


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

FAMILIES = {
    "gpt_oss": Family(_layer, _DEFAULTS, fields=lambda config: {"activation": "swiglu_oai", "overflows_fp16": True})
}
