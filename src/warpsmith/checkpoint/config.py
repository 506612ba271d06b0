"""config.json and generation_config.json, as a ModelSpec and the model's own sampling settings."""

import torch

from warpsmith.checkpoint.families import COMMON_DEFAULTS, FAMILIES, MOST_LAYERS, dimension
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import ActivationName, ModelSpec
from warpsmith.errors import FileError

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_ACTIVATIONS: dict[str, ActivationName] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def read_spec(config: Settings) -> ModelSpec:
    family = config.choice("model_type", FAMILIES)
    _check_quantization(config.section("quantization_config"))
    config = config.with_defaults({**COMMON_DEFAULTS, **family.defaults})
    count = config.integer("num_hidden_layers", most=MOST_LAYERS)
    layers = tuple(family.layer(config, index) for index in range(count))
    rope, context = read_rope(config, layers[0].attention.width)
    embedding_scale, residual_scale, logit_scale = family.scales(config)
    return ModelSpec(
        family=config.text("model_type"),
        vocabulary=config.integer("vocab_size"),
        hidden=dimension(config, "hidden_size"),
        context=context,
        dtype=config.choice(config.spelling("dtype", "torch_dtype"), _DTYPES, "bfloat16"),
        layers=layers,
        rope=rope,
        activation=config.choice("hidden_act", _ACTIVATIONS),
        norm_epsilon=config.number("rms_norm_eps"),
        tied=config.flag("tie_word_embeddings"),
        end_tokens=config.integers("eos_token_id"),
        embedding_scale=embedding_scale,
        residual_scale=residual_scale,
        logit_scale=logit_scale,
    )


def read_sampling(generation: Settings) -> dict[str, float]:
    """The sampling settings that the model's authors recommend; only those that they give."""
    keys = ("temperature", "top_p", "min_p", "repetition_penalty")
    sampling = {key: generation.number(key, zero=True) for key in keys if key in generation}
    if "top_k" in generation:  # some files turn it off with -1, others with 0
        sampling["top_k"] = max(generation.integer("top_k", least=-1), 0)
    return sampling


def _check_quantization(quantization: Settings) -> None:
    """The tensors show which of them are quantised. This only refuses other methods before they are downloaded."""
    if not quantization.values:
        return
    if quantization.get("quant_method") not in ("fp8", "mxfp4"):
        raise FileError(
            f"{quantization.path}: quantization_config says that the weights are quantised "
            f"({quantization.get('quant_method', 'by an unnamed method')}), which Warpsmith cannot read; "
            "use the model's GGUF file, or its FP8, MXFP4 or unquantised checkpoint"
        )
    if quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size") != [128, 128]:
        raise quantization.error("weight_block_size", "[128, 128]: Warpsmith reads FP8 with a scale for each such tile")
