"""The sizes of published models, by name."""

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
        LayerShape("mixtral", 8, 2, 4096, 14336),
        LayerShape("gpt-oss-20b", 32, 4, 2880, 2880, "swiglu_oai", biases=True),
        LayerShape("deepseek-v2-lite", 64, 6, 2048, 1408),
        LayerShape("olmoe", 64, 8, 2048, 1024),
        LayerShape("granite-1b", 32, 8, 1024, 512),
        LayerShape("small", 16, 4, 512, 256),
    )
}


_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "dtype": "bfloat16",
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}


def _qwen3_moe(layer: LayerShape, layers: int, heads: tuple[int, int, int], vocabulary: int) -> dict[str, object]:
    return {
        **_QWEN3_MOE,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
        "hidden_size": layer.hidden,
        "moe_intermediate_size": layer.inner,
        "num_experts": layer.experts,
        "num_experts_per_tok": layer.top_k,
    }


# Whole models, each as its config.json.
MODELS = {
    "qwen3-30b": _qwen3_moe(LAYERS["qwen3-30b"], layers=48, heads=(32, 4, 128), vocabulary=151936),
    "small": _qwen3_moe(LAYERS["small"], layers=4, heads=(8, 2, 64), vocabulary=16384),
}


def default_shape(device_type: str) -> str:
    return "qwen3-30b" if device_type == "cuda" else "small"


def layer_shape(name: str) -> LayerShape:
    if name not in LAYERS:
        raise ArgumentError(f"the shape is {name!r}, and should be one of {', '.join(LAYERS)}")
    return LAYERS[name]
