"""GGUF metadata as a ModelSpec. It is renamed into a config.json, so each family is described only once."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from warpsmith.checkpoint import config
from warpsmith.checkpoint.families.parts import MAX_LAYERS
from warpsmith.checkpoint.gguf.architectures import ARCHITECTURES, Architecture
from warpsmith.checkpoint.gguf.names import EMBEDDING, HEAD, ROPE_DIVISORS
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, DeltaSpec, LayerSpec, ModelSpec, RopeSpec
from warpsmith.checkpoint.stored import Stored
from warpsmith.errors import FileError

# config.json's key, and the one that follows the architecture's name in GGUF.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "clip_qkv": "attention.clamp_kqv",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_ROPE_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_SAMPLING_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}
_SAMPLING_KEYS |= {key: key for key in ("top_k", "top_p", "min_p")}


def architecture_of(metadata: Settings) -> Architecture:
    return metadata.choice("general.architecture", ARCHITECTURES)


def read_spec(metadata: Settings, tensors: Mapping[str, Stored]) -> ModelSpec:
    """As in llama.cpp, the tensors decide the vocabulary, the biases and whether the head is the embedding."""
    architecture, prefix = architecture_of(metadata), f"{metadata.text('general.architecture')}."
    if EMBEDDING not in tensors:
        raise FileError(f"{metadata.path} lacks {EMBEDDING}, so it is not a whole language model")
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    own = Settings(metadata.path, values, prefix)
    settings = _translate(metadata, prefix, architecture.keys)
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    given = {
        "model_type": architecture.family,
        "num_hidden_layers": count - own.integer("nextn_predict_layers", 0, least=0, most=count),
        "vocab_size": tensors[EMBEDDING].shape[0],
        "tie_word_embeddings": HEAD not in tensors,
        "eos_token_id": [],
    }
    settings = replace(settings, values={**settings.values, **given})
    derived = architecture.derive(settings, own, tensors)
    spec = config.read_spec(replace(settings, values={**settings.values, **derived}))

    width = 2 * len(spec.rope.frequencies)
    for key in ("rope.dimension_count", "attention.value_length"):
        if architecture.whole_heads and own.integer(key, width) != width:
            raise own.error(key, f"{width}, the width of a head")
    rope = RopeSpec(
        _divided(metadata, spec.rope.frequencies, tensors.get(ROPE_DIVISORS)),
        spec.rope.amplitude * own.number("rope.scaling.attn_factor", 1.0),
        architecture.interleaved,
    )
    layers = tuple(_as_stored(layer, f"blk.{index}", tensors, architecture) for index, layer in enumerate(spec.layers))
    return replace(spec, dtype=None, layers=layers, rope=rope)


def skipped(metadata: Settings, spec: ModelSpec) -> tuple[str, ...]:
    """How the names begin of the tensors that are not weights: the layers of multi-token prediction come last."""
    count = metadata.integer(f"{metadata.text('general.architecture')}.block_count")
    return ROPE_DIVISORS, *(f"blk.{index}." for index in range(len(spec.layers), count))


def read_sampling(metadata: Settings) -> dict[str, float]:
    return config.read_sampling(metadata.renamed({key: f"general.sampling.{to}" for key, to in _SAMPLING_KEYS.items()}))


def _translate(metadata: Settings, prefix: str, keys: Mapping[str, str]) -> Settings:
    """The settings under config.json's names, with llama.cpp's defaults. To it, 0 means absent."""
    own = Settings(metadata.path, {key: value for key, value in metadata.values.items() if value != 0})
    settings = own.renamed({key: prefix + to for key, to in {**_KEYS, **keys}.items()})
    rope_names = {key: prefix + to for key, to in _ROPE_KEYS.items()}
    rope_names["factor"] = own.spelling(f"{prefix}rope.scale_linear", rope_names["factor"])
    rope = own.renamed(rope_names).with_defaults({"rope_type": "linear"})
    scaled = "factor" in rope and rope.get("rope_type") != "none"

    hidden, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    width = settings.integer("head_dim", max(hidden // heads, 1))
    defaults: dict[str, Any] = {
        "num_key_value_heads": heads,
        "head_dim": width,
        "attention_multiplier": width**-0.5,
        "rope_theta": 1e4,
        "rope_parameters": None,
        "rope_scaling": rope.values if scaled else None,
        # llama.cpp requires these, so the family's defaults must not stand in for them.
        **dict.fromkeys(("max_position_embeddings", "rms_norm_eps", "num_experts_per_tok", *keys)),
    }
    if "num_experts" in settings and "intermediate_size" in settings:
        dense = settings.integer("intermediate_size")
        defaults["moe_intermediate_size"] = dense // settings.integer("num_experts_per_tok")
        defaults["shared_expert_intermediate_size"] = dense
    names = {**settings.names, **{f"rope_scaling.{key}": name for key, name in rope_names.items()}}
    return replace(settings.with_defaults(defaults), names=names)


def _divided(metadata: Settings, frequencies: tuple[float, ...], stored: Stored | None) -> tuple[float, ...]:
    """Llama 3's scaling comes as a divisor for each pair."""
    if stored is None:
        return frequencies
    divisors = torch.zeros(len(frequencies), dtype=torch.float32, device="cpu")
    if stored.shape == divisors.shape:
        stored.fill(divisors)
    if not (divisors > 0).all():
        raise FileError(f"{metadata.path}: {ROPE_DIVISORS} should be {len(divisors)} numbers above 0, one for a pair")
    return tuple((divisors.new_tensor(frequencies) / divisors).tolist())


def _as_stored(layer: LayerSpec, name: str, tensors: Mapping[str, Stored], architecture: Architecture) -> LayerSpec:
    qkv, output, mlp = (f"{name}.{part}.bias" in tensors for part in ("attn_q", "attn_output", "ffn_up"))
    mixtures = tuple(mixture if mixture.scoring else replace(mixture, bias=mlp) for mixture in layer.mixtures)
    attention = layer.attention
    if isinstance(attention, AttentionSpec):
        attention = replace(attention, qkv_bias=qkv, output_bias=output)
    elif isinstance(attention, DeltaSpec):
        attention = replace(attention, tiled=architecture.tiled)
    return replace(layer, attention=attention, mixtures=mixtures)
