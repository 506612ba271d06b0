"""Qwen from 1.5 to 3, dense and MoE."""

from dataclasses import replace

from warpsmith.checkpoint.families import base
from warpsmith.checkpoint.families.base import Family, GgufArchitecture, attention, dense, dimension, routed
from warpsmith.checkpoint.families.tensor_names import SAFETENSORS_NAMES, Names, mlp
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec, MlpSpec, MoeSpec


def _qwen3(config: Settings, index: int) -> LayerSpec:
    window = _window(config, index, slides=index >= config.integer("max_window_layers", least=0))
    return LayerSpec(replace(attention(config), qk_norm="head", window=window), dense(config))


def _qwen3_moe(config: Settings, index: int) -> LayerSpec:
    window = base.window(config) if config.flag("use_sliding_window") else None
    mixer = replace(attention(config), qk_norm="head", window=window)
    if is_dense(config, index):
        return LayerSpec(mixer, dense(config))
    return LayerSpec(mixer, routed(config, "moe_intermediate_size", config.flag("norm_topk_prob")))


def _qwen2_moe(config: Settings, index: int) -> LayerSpec:
    slides = index % 2 == 0 and index < config.integer("max_window_layers", least=0)
    window = _window(config, index, slides=slides)
    mixer = replace(attention(config), qkv_bias=config.flag("qkv_bias"), output_bias=False, window=window)
    if is_dense(config, index):
        return LayerSpec(mixer, dense(config))
    return LayerSpec(mixer, with_shared_expert(config, config.flag("norm_topk_prob")))


def with_shared_expert(config: Settings, renormalize: bool) -> MoeSpec:
    shared = MlpSpec(dimension(config, "shared_expert_intermediate_size"))
    return replace(routed(config, "moe_intermediate_size", renormalize), shared=shared, shared_gate=True)


def _window(config: Settings, index: int, *, slides: bool) -> int | None:
    enabled = config.flag("use_sliding_window")
    if base.is_full(config, index, "sliding_attention", by_rule=not (enabled and slides)):
        return None
    if not enabled:
        raise config.error("use_sliding_window", "true, since layer_types has sliding_attention")
    return config.integer("sliding_window") if "layer_types" in config else base.window(config)


def is_dense(config: Settings, index: int) -> bool:
    return (
        index in config.integers("mlp_only_layers")
        or (index + 1) % config.integer("decoder_sparse_step", 1) != 0
        or base.expert_count(config, least=0) == 0
    )


_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2_MOE = _DEFAULTS | {"num_key_value_heads": 16, "num_experts_per_tok": 4, "qkv_bias": True}

NAMES: Names = {
    **SAFETENSORS_NAMES,
    **mlp("shared", "mlp.shared_expert.{}_proj"),
    "shared.router": ["mlp.shared_expert_gate.weight"],
}

# Qwen's advice on sampling, for models that reason before they answer and for those that do not.
_REASONING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
_DIRECT = {"temperature": 0.7, "top_p": 0.8, "top_k": 20}


def sampling(metadata: Settings) -> dict[str, float]:
    """Both kinds share an architecture. The template of one that reasons ends by opening or closing its reasoning."""
    prompt = str(metadata.get("tokenizer.chat_template", "")).rpartition("add_generation_prompt")[2]
    return _REASONING if not prompt or "<think>" in prompt else _DIRECT


FAMILIES = [
    Family("qwen2_moe", _qwen2_moe, _QWEN2_MOE, tensor_names=NAMES),
    Family("qwen3", _qwen3, _DEFAULTS | {"num_key_value_heads": 32, "head_dim": 128}),
    Family("qwen3_moe", _qwen3_moe, _DEFAULTS | {"num_key_value_heads": 4, "num_experts_per_tok": 8}),
]
GGUF_ARCHITECTURES = [
    GgufArchitecture("qwen2moe", "qwen2_moe", sampling=sampling),
    GgufArchitecture("qwen3", "qwen3", sampling=sampling),
    GgufArchitecture(
        "qwen3moe", "qwen3_moe", derive=lambda config, metadata, tensors: {"norm_topk_prob": True}, sampling=sampling
    ),
]
