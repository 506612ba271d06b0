"""What each GGUF architecture says, or leaves unsaid, that its family's config.json would have."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.checkpoint.families.parts import MAX_LAYERS
from warpsmith.checkpoint.settings import Settings

_SOFTMAX, _SIGMOID = 1, 2  # expert_gating_func


@dataclass(frozen=True)
class Architecture:
    """`keys` has config.json's keys, each with the one that follows the architecture's name in GGUF.

    `derive` gives the settings that are no mere renaming: from the renamed ones, the file's own, and its tensors.
    """

    family: str
    interleaved: bool = False  # its files have the rows of Q and K so that RoPE pairs neighbours
    keys: Mapping[str, str] = field(default_factory=dict)
    derive: Callable[[Settings, Settings, Collection[str]], Mapping[str, Any]] = lambda config, own, tensors: {}
    tiled: bool = False  # as DeltaSpec has it
    whole_heads: bool = True  # keys, values and RoPE have one width, in all layers


def _llama(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    return {"model_type": "mixtral"} if "num_experts" in config else {}


def _granite(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    if not own.flag("rope.scaling.finetuned", True):
        raise own.error("rope.scaling.finetuned", "true: false marks a Granite without RoPE")
    return {}


def _gpt_oss(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """GGUF has no key for `truncate`, so llama.cpp rounds the ends of YaRN's ramp. gpt-oss was trained without."""
    if own.integer("attention.sliding_window_pattern", 2) != 2:
        raise own.error("attention.sliding_window_pattern", "2")
    return _with_scaling(config, truncate=False)


def _deepseek(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """Early files give a head's widths. Later ones put the latent's there, and the head's under `_mla`."""
    if own.get("attention.temperature_scale"):
        raise own.error("attention.temperature_scale", "absent, as it is for DeepSeek's models")
    key, value = (own.spelling(f"attention.{part}_length_mla", f"attention.{part}_length") for part in ("key", "value"))
    rotated = own.integer("rope.dimension_count")
    is_v3 = own.integer("expert_gating_func", _SOFTMAX, least=0, most=_SIGMOID) == _SIGMOID
    if not is_v3 and own.flag("expert_weights_norm"):
        raise own.error("expert_weights_norm", "false where the scores are a softmax, as in DeepSeek-V2")
    groups, sharpening = config.integer("n_group", 1), 10 * own.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    return _with_scaling(config, mscale=sharpening, mscale_all_dim=sharpening) | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "qk_nope_head_dim": own.integer(key, least=rotated + 1) - rotated,
        "v_head_dim": own.integer(value),
        "q_lora_rank": config.get("q_lora_rank"),
        "first_k_dense_replace": config.get("first_k_dense_replace", 0),
        "n_shared_experts": config.get("n_shared_experts", 0),
        "routed_scaling_factor": config.get("routed_scaling_factor", 1.0),
        "norm_topk_prob": own.flag("expert_weights_norm"),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": config.get("topk_group", groups),
    }


def _hybrid(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    width = config.integer("head_dim")
    return {
        "partial_rotary_factor": own.integer("rope.dimension_count", width, most=width) / width,
        "linear_value_head_dim": own.integer("ssm.inner_size") // config.integer("linear_num_value_heads"),
    }


def _gemma(config: Settings, own: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """The pairs that a full layer does not rotate have a huge divisor, in the file's tensor of those."""
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    slides, heads = (
        _each_layer(own, key, count) for key in ("attention.sliding_window_pattern", "attention.head_count_kv")
    )
    if slides[-1]:
        raise own.error("attention.sliding_window_pattern", "false for the last layer")
    widths = own.integer("attention.key_length"), own.integer("attention.key_length_swa")
    return {
        "enable_moe_block": "num_experts" in config,
        "hidden_size_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": own.number("final_logit_softcapping", 30.0, zero=True) or None,
        "attention_k_eq_v": f"blk.{count - 1}.attn_v.weight" not in tensors,
        "layer_types": ["sliding_attention" if slide else "full_attention" for slide in slides],
        "per_layer_config": {
            str(index): {"head_dim": widths[bool(slides[index])], "num_key_value_heads": heads[index]}
            for index in range(count)
        },
        "rope_parameters": {
            "full_attention": {"rope_theta": config.number("rope_theta"), **config.get("rope_scaling", {})},
            "sliding_attention": {"rope_theta": own.number("rope.freq_base_swa", 1e4)},
        },
    }


def _with_scaling(config: Settings, **more: object) -> dict[str, Any]:
    return {"rope_scaling": {**config.get("rope_scaling"), **more}} if "rope_scaling" in config else {}


def _each_layer(own: Settings, key: str, count: int) -> list[Any]:
    value = own.get(key)
    if value is None or (isinstance(value, list) and len(value) != count):
        raise own.error(key, f"one value, or a list of {count}")
    return value if isinstance(value, list) else [value] * count


_WINDOW_KEYS = {"sliding_window": "attention.sliding_window"}
_GPT_OSS_KEYS = {**_WINDOW_KEYS, "intermediate_size": "expert_feed_forward_length"}
_DEEPSEEK_KEYS = {
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}
_HYBRID_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_GEMMA_KEYS = {
    **_WINDOW_KEYS,
    "top_k_experts": "expert_used_count",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_kv_shared_layers": "attention.shared_kv_layers",
}
_QWEN3_NEXT = Architecture("qwen3_next", keys=_HYBRID_KEYS, derive=_hybrid, whole_heads=False)

ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v2", True, _DEEPSEEK_KEYS, _deepseek, whole_heads=False),
    "gemma4": Architecture("gemma4_text", keys=_GEMMA_KEYS, derive=_gemma, whole_heads=False),
    "gpt-oss": Architecture("gpt_oss", keys=_GPT_OSS_KEYS, derive=_gpt_oss),
    "granitemoe": Architecture("granitemoe", interleaved=True, derive=_granite),
    "llama": Architecture("llama", interleaved=True, derive=_llama),  # Mixtral too
    "olmoe": Architecture("olmoe"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3": Architecture("qwen3"),
    "qwen35moe": replace(_QWEN3_NEXT, family="qwen3_5_moe_text", tiled=True),
    "qwen3moe": Architecture("qwen3_moe", derive=lambda config, own, tensors: {"norm_topk_prob": True}),
    "qwen3next": _QWEN3_NEXT,
}
