"""The sizes of published models, by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from warpsmith.errors import ArgumentError


@dataclass(frozen=True)
class LayerShape:
    name: str
    experts: int
    top_k: int
    hidden: int
    inner: int
    activation: str = "silu"
    biases: bool = False

    def __str__(self) -> str:
        sizes = f"{self.experts} experts, top {self.top_k}, hidden {self.hidden}, inner {self.inner}"
        activation = "" if self.activation == "silu" else f", {self.activation}"
        return f"{self.name} ({sizes}{activation}{', biases' if self.biases else ''})"


LAYERS = {
    shape.name: shape
    for shape in (
        LayerShape("qwen3-30b", 128, 8, 2048, 768),
        LayerShape("qwen3-235b", 128, 8, 4096, 1536),
        LayerShape("qwen3-next", 512, 10, 2048, 512),
        LayerShape("qwen3.5-35b", 256, 8, 2048, 512),
        LayerShape("qwen3.8-flash-next", 512, 10, 2560, 640),
        LayerShape("gemma4-26b", 128, 8, 2816, 704, "gelu_tanh"),
        LayerShape("mixtral", 8, 2, 4096, 14336),
        LayerShape("gpt-oss-20b", 32, 4, 2880, 2880, "swiglu_oai", biases=True),
        LayerShape("deepseek-v2-lite", 64, 6, 2048, 1408),
        LayerShape("glm4.7-flash", 64, 4, 2048, 1536),
        LayerShape("olmoe", 64, 8, 2048, 1024),
        LayerShape("granite-1b", 32, 8, 1024, 512),
        LayerShape("small", 16, 4, 512, 256),
    )
}


def _stack(layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, object]:
    return {
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "max_position_embeddings": 40960,
    }


def _dense(hidden: int, inner: int, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, object]:
    return _stack(layers, heads, vocabulary) | {"hidden_size": hidden, "intermediate_size": inner}


def _sizes(name: str, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, object]:
    layer = LAYERS[name]
    return _stack(layers, heads, vocabulary) | {
        "hidden_size": layer.hidden,
        "moe_intermediate_size": layer.inner,
        "num_experts": layer.experts,
        "num_experts_per_tok": layer.top_k,
    }


def _family(model_type: str, name: str, **own: object) -> dict[str, object]:
    return {"model_type": model_type, "architectures": [f"{name}ForCausalLM"], **own}


_QWEN3 = _family("qwen3_moe", "Qwen3Moe", rope_theta=1e6, norm_topk_prob=True, tie_word_embeddings=False)
_MTP = {"mtp_num_hidden_layers": 1}
_QWEN3_5 = _family("qwen3_5_moe_text", "Qwen3_5Moe", rope_theta=1e7, shared_expert_intermediate_size=512) | _MTP
_QWEN3_5_DENSE = _family("qwen3_5_text", "Qwen3_5", rope_theta=1e7, linear_num_value_heads=48) | _MTP
_QWEN4_BLOCKS = {
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 262144,
    "output_gate_type": "sigmoid",
    "eos_token_id": 248044,
    **_MTP,
}
_FLASH_NEXT = _QWEN4_BLOCKS | _family(
    "qwen4_exp_text",
    "Qwen4Exp",
    shared_expert_intermediate_size=640,
    linear_num_value_heads=48,
    indexer_n_heads=4,
    indexer_kv_heads=1,
    indexer_head_dim=128,
    indexer_budget=2048,
    indexer_compress_ratio=4,
    ple_layer_ids=[2],
)
# No config of these two is published. They have the sizes of Qwen3.5 and 3.8, and transformers' defaults for Qwen4.
_QWEN4_MOE = _QWEN4_BLOCKS | _family(
    "qwen4_moe_text", "Qwen4Moe", shared_expert_intermediate_size=512, ple_layer_ids=[2], ngram_vocab_size_base=10**7
)
_QWEN4_DENSE = _QWEN4_BLOCKS | _family("qwen4_text", "Qwen4", linear_num_value_heads=48)
_GPT_OSS = _family("gpt_oss", "GptOss", intermediate_size=2880, max_position_embeddings=131072)
_DEEPSEEK = _family("deepseek_v2", "DeepseekV2", intermediate_size=10944, first_k_dense_replace=1, q_lora_rank=None)
_GLM = _family("glm4_moe_lite", "Glm4MoeLite", intermediate_size=10240, rope_theta=1e6, num_nextn_predict_layers=1)
_OLMOE = _family("olmoe", "Olmoe", intermediate_size=1024, max_position_embeddings=4096)
_GEMMA = _family(
    "gemma4_text",
    "Gemma4",
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    sliding_window=1024,
    final_logit_softcapping=30.0,
)
_GEMMA_12B = _GEMMA | _family("gemma4_unified_text", "Gemma4Unified", num_global_key_value_heads=1)
_GEMMA_26B = _GEMMA | {
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "top_k_experts": 8,
    "num_global_key_value_heads": 2,
}
_GEMMA_31B = _GEMMA | {"num_global_key_value_heads": 4}

# Whole models, each as its config.json. What one leaves out is its family's default.
MODELS = {
    "qwen3-30b": _sizes("qwen3-30b", layers=48, heads=(32, 4, 128), vocabulary=151936) | _QWEN3,
    "qwen3.5-35b": _sizes("qwen3.5-35b", layers=40, heads=(16, 2, 256), vocabulary=248320) | _QWEN3_5,
    "qwen3.8-27b": _dense(5120, 17408, layers=64, heads=(24, 4, 256), vocabulary=248320) | _QWEN3_5_DENSE,
    "qwen3.8-flash-next": _sizes("qwen3.8-flash-next", layers=48, heads=(24, 2, 256), vocabulary=248320) | _FLASH_NEXT,
    "qwen4-35b": _sizes("qwen3.5-35b", layers=40, heads=(16, 2, 256), vocabulary=248320) | _QWEN4_MOE,
    "qwen4-27b": _dense(5120, 17408, layers=64, heads=(24, 4, 256), vocabulary=248320) | _QWEN4_DENSE,
    "gpt-oss-20b": _sizes("gpt-oss-20b", layers=24, heads=(64, 8, 64), vocabulary=201088) | _GPT_OSS,
    "deepseek-v2-lite": _sizes("deepseek-v2-lite", layers=27, heads=(16, 16, 64), vocabulary=102400) | _DEEPSEEK,
    "glm4.7-flash": _sizes("glm4.7-flash", layers=47, heads=(20, 20, 64), vocabulary=154880) | _GLM,
    "olmoe": _sizes("olmoe", layers=16, heads=(16, 16, 128), vocabulary=50304) | _OLMOE,
    "gemma4-12b": _dense(3840, 15360, layers=48, heads=(16, 8, 256), vocabulary=262144) | _GEMMA_12B,
    "gemma4-26b": _sizes("gemma4-26b", layers=30, heads=(16, 8, 256), vocabulary=262144) | _GEMMA_26B,
    "gemma4-31b": _dense(5376, 21504, layers=60, heads=(32, 16, 256), vocabulary=262144) | _GEMMA_31B,
    "small": _sizes("small", layers=4, heads=(8, 2, 64), vocabulary=16384) | _QWEN3,
}

# Dense products as MxNxK, by the type of device.
PRODUCTS = {
    "cuda": ("1x5120x2048", "16x5120x2048", "64x5120x2048", "16x2048x4096", "4096x4096x4096", "8192x8192x8192"),
    "cpu": ("1x1024x1024", "16x1024x1024", "128x1024x1024"),
}


def default_shape(device_type: str) -> str:
    return "qwen3-30b" if device_type == "cuda" else "small"


def layer_shape(name: str) -> LayerShape:
    if name not in LAYERS:
        raise ArgumentError(f"the shape is {name!r}, and should be one of {', '.join(LAYERS)}")
    return LAYERS[name]


def products(shapes: Sequence[str]) -> dict[tuple[int, int], list[int]]:
    """For each N and K, its values of M."""
    found: dict[tuple[int, int], set[int]] = {}
    for shape in shapes:
        if not (sizes := re.fullmatch("[x×]".join(["([1-9][0-9]{0,6})"] * 3), shape.lower())):
            raise ArgumentError(f"the shape is {shape!r}, and should be three sizes, such as 16x5120x2048")
        found.setdefault((int(sizes[2]), int(sizes[3])), set()).add(int(sizes[1]))
    return {size: sorted(tokens) for size, tokens in found.items()}
