"""config.json and generation_config.json, as a ModelSpec and the model's own sampling settings."""

from dataclasses import replace

import torch

from warpsmith.checkpoint.families import FAMILIES
from warpsmith.checkpoint.families.base import MAX_LAYERS, Family, dimension
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import ActivationName, GatedDeltaNetSpec, ModelSpec

_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4}
_SAMPLING_RANGES = {  # the largest value, and whether 0 is one
    "temperature": (1000, True),
    "top_p": (1, True),
    "min_p": (1, True),
    "repetition_penalty": (1000, False),
}
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def family_of(config: Settings) -> Family:
    return _language_model(config).choice("model_type", FAMILIES)


def read_spec(config: Settings) -> ModelSpec:
    family, config = family_of(config), _language_model(config)
    config = config.with_defaults({**_DEFAULTS, **family.defaults})
    count = config.integer("num_hidden_layers", most=MAX_LAYERS)
    layers = tuple(family.layer(config, index) for index in range(count))
    if all(isinstance(layer.mixer, GatedDeltaNetSpec) for layer in layers):
        key = config.spelling("layer_types", "full_attention_interval")
        raise config.error(key, f"such that one of the {count} layers has full attention")
    rope, context = family.rope(config)
    usual = ModelSpec(
        vocabulary=config.integer("vocab_size"),
        hidden=dimension(config, "hidden_size"),
        context=context,
        dtype=config.choice(config.spelling("dtype", "torch_dtype"), _DTYPES, "bfloat16"),
        layers=layers,
        rope=rope,
        activation=config.choice(family.activation_key, _ACTIVATIONS),
        norm_epsilon=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
        end_tokens=config.integers("eos_token_id"),
    )
    return replace(usual, **family.fields(config))


def declares_head(config: Settings) -> bool:
    """Whether the model has a layer for multi-token prediction. Its files may still have left that out."""
    config = _language_model(config)
    return (
        config.integer(
            config.spelling("mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers"), 0, least=0
        )
        > 0
    )


def read_sampling(generation: Settings) -> dict[str, float]:
    """The sampling settings that the model's authors recommend; only those that they give."""
    sampling: dict[str, float] = {}
    for key, (most, allows_zero) in _SAMPLING_RANGES.items():
        if key in generation:
            sampling[key] = generation.number(key, zero=allows_zero)
            if sampling[key] > most:
                raise generation.error(key, f"at most {most}")
    if "top_k" in generation:  # some files turn it off with -1, others with 0
        sampling["top_k"] = max(generation.integer("top_k", least=-1), 0)
    return sampling if generation.flag("do_sample", True) else sampling | {"temperature": 0.0}


def _language_model(config: Settings) -> Settings:
    """Return the language model's settings. A multimodal config has most in a section, and may leave some outside."""
    kind = f"{config.get('model_type')}_text"
    if kind not in FAMILIES:
        return config
    text = config.section("text_config").with_defaults({"model_type": kind})
    text = text.overlaid(text, {"text_eos_token_id": "eos_token_id"})  # for Qwen4's n-grams, whatever ends an answer
    outer = {key: key for key in ("dtype", "torch_dtype", "tie_word_embeddings") if key in config and key not in text}
    return text.overlaid(config, outer | ({"eos_token_id": "eos_token_id"} if "eos_token_id" in config else {}))
