"""GGUF metadata as a ModelSpec. It is renamed into a config.json, so a family's layers are described only once."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from warpsmith.checkpoint import config
from warpsmith.checkpoint.codecs import Codec, Shape
from warpsmith.checkpoint.families import GGUF_ARCHITECTURES
from warpsmith.checkpoint.families.base import MAX_LAYERS, GgufArchitecture
from warpsmith.checkpoint.families.tensor_names import GGUF_EMBEDDING, GGUF_HEAD
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, RopeSpec
from warpsmith.errors import FileError

_ROPE_DIVISORS = "rope_freqs.weight"
_ROTATED = "prism.hadamard.version"  # such files have the usual names and shapes, and other values
# Ollama keeps the encoders of images and sound, their projectors and a prediction head in the model's own file.
_NOT_LANGUAGE_MODEL = "v.", "a.", "mm.", "model.vision_tower.", "mtp."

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


def architecture_of(metadata: Settings) -> GgufArchitecture:
    if _ROTATED in metadata:
        raise metadata.error(_ROTATED, "absent: Warpsmith does not read weights that a Hadamard transform has rotated")
    return metadata.choice("general.architecture", GGUF_ARCHITECTURES)


def read_spec(metadata: Settings, tensors: Mapping[str, Shape]) -> ModelSpec:
    """Read what the headers say of the model. `with_rope_divisors` adds the rest.

    As in llama.cpp, the tensors decide the vocabulary, the biases and whether the head is the embedding.
    """
    architecture, prefix = architecture_of(metadata), f"{metadata.text('general.architecture')}."
    if GGUF_EMBEDDING not in tensors:
        raise FileError(f"{metadata.path} lacks {GGUF_EMBEDDING}, so it is not a whole language model")
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    section = Settings(metadata.path, values, prefix)
    settings = _translate(metadata, prefix, architecture.keys)
    count = settings.integer("num_hidden_layers", most=MAX_LAYERS)
    given = {
        "model_type": architecture.model_type,
        "num_hidden_layers": count - section.integer("nextn_predict_layers", 0, least=0, most=count),
        "vocab_size": tensors[GGUF_EMBEDDING][0],
        "tie_word_embeddings": GGUF_HEAD not in tensors,
        "eos_token_id": [],
    }
    settings = replace(settings, values={**settings.values, **given})
    derived = architecture.derive(settings, section, tensors)
    spec = config.read_spec(replace(settings, values={**settings.values, **derived}))

    width = 2 * len(spec.rope.frequencies)
    for key in ("rope.dimension_count", "attention.value_length"):
        if architecture.whole_heads and section.integer(key, width) != width:
            raise section.error(key, f"{width}, the width of a head")
    rope = RopeSpec(
        spec.rope.frequencies,
        spec.rope.amplitude * section.number("rope.scaling.attn_factor", 1.0),
        architecture.interleaved,
    )
    layers = tuple(
        architecture.adjust(_with_biases(layer, f"blk.{index}", tensors)) for index, layer in enumerate(spec.layers)
    )
    suppressed = metadata.integers("tokenizer.ggml.suppress_tokens")
    return replace(spec, dtype=None, layers=layers, rope=rope, suppressed_tokens=suppressed)


def skipped(metadata: Settings, spec: ModelSpec) -> tuple[str, ...]:
    """The prefixes of the tensors that are not weights. The layers of multi-token prediction come last."""
    count = metadata.integer(f"{metadata.text('general.architecture')}.block_count")
    return _ROPE_DIVISORS, *_NOT_LANGUAGE_MODEL, *(f"blk.{index}." for index in range(len(spec.layers), count))


def read_sampling(metadata: Settings) -> dict[str, float]:
    """The file's own settings. Most files have none, and get the advice of their family's authors."""
    given = metadata.renamed({key: f"general.sampling.{to}" for key, to in _SAMPLING_KEYS.items()})
    return config.read_sampling(given) or dict(architecture_of(metadata).sampling(metadata))


def _translate(metadata: Settings, prefix: str, keys: Mapping[str, str]) -> Settings:
    """Rename the metadata to config.json's keys, with llama.cpp's defaults. As in llama.cpp, 0 means absent."""
    given = Settings(metadata.path, {key: value for key, value in metadata.values.items() if value != 0})
    settings = given.renamed({key: prefix + to for key, to in {**_KEYS, **keys}.items()})
    rope_names = {key: prefix + to for key, to in _ROPE_KEYS.items()}
    rope_names["factor"] = given.spelling(f"{prefix}rope.scale_linear", rope_names["factor"])
    rope = given.renamed(rope_names).with_defaults({"rope_type": "linear"})
    scaled = "factor" in rope and rope.get("rope_type") != "none"

    hidden, heads = settings.integer("hidden_size"), settings.integer("num_attention_heads")
    width = settings.integer("head_dim", max(hidden // heads, 1))
    defaults: dict[str, Any] = {
        "num_key_value_heads": heads,
        "head_dim": width,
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


def with_rope_divisors(spec: ModelSpec, metadata: Settings, tensors: Mapping[str, Codec]) -> ModelSpec:
    """Apply the file's divisor for each RoPE pair, which is how GGUF stores Llama 3's scaling."""
    if (stored := tensors.get(_ROPE_DIVISORS)) is None:
        return spec
    frequencies = spec.rope.frequencies
    divisors = torch.zeros(len(frequencies), dtype=torch.float32, device="cpu")
    if stored.shape == divisors.shape:
        stored.read_into(divisors)
    if not (divisors > 0).all():
        raise FileError(f"{metadata.path}: {_ROPE_DIVISORS} should be {len(divisors)} numbers above 0, one for a pair")
    divided = divisors.new_tensor(frequencies) / divisors
    return replace(spec, rope=replace(spec.rope, frequencies=tuple(divided.tolist())))


def _with_biases(layer: LayerSpec, prefix: str, tensors: Collection[str]) -> LayerSpec:
    parts = "attn_q", "attn_qkv", "attn_output", "ffn_up"
    query, fused, output, mlp = (f"{prefix}.{part}.bias" in tensors for part in parts)
    if isinstance(layer.mixer, AttentionSpec):
        layer = replace(layer, mixer=replace(layer.mixer, qkv_bias=query or fused, output_bias=output))
    return replace(layer, ffn=replace(layer.ffn, bias=mlp)) if isinstance(layer.ffn, MlpSpec) else layer
