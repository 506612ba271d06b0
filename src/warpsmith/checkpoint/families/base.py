"""What a family is, and the settings that several read in the same way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from warpsmith.checkpoint.codecs import Shape
from warpsmith.checkpoint.families.tensor_names import GGUF_NAMES, SAFETENSORS_NAMES
from warpsmith.checkpoint.file_weights import TensorNames
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, LayerSpec, MlpSpec, MoeSpec, RopeSpec

# Far past any real model. They keep a mistyped size from exhausting memory before it is reported.
MAX_LAYERS = 1024
MAX_HEAD_DIM = 4096
MAX_EXPERTS = 65536


def _whole_heads(config: Settings) -> tuple[RopeSpec, int]:
    return read_rope(config, head_dim(config))


@dataclass(frozen=True)
class Family:
    """How a config.json with this `model_type` describes a model, and what its safetensors call the weights.

    The defaults are those of transformers. Sizes have none: a guessed size can only fail later, less clearly.
    """

    model_type: str
    layer: Callable[[Settings, int], LayerSpec]
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rope: Callable[[Settings], tuple[RopeSpec, int]] = _whole_heads  # and the context that it reaches
    fields: Callable[[Settings], Mapping[str, Any]] = lambda config: {}  # of ModelSpec, where they are not the usual
    activation_key: str = "hidden_act"
    tensor_names: TensorNames = field(default_factory=lambda: SAFETENSORS_NAMES)


@dataclass(frozen=True)
class GgufArchitecture:
    """How a GGUF file's metadata becomes the config.json of a family, and what the file calls the weights.

    `keys` has the keys of config.json beyond the usual, each with the one that follows the architecture's name in GGUF.
    `derive` gives settings that are no mere renaming: from the renamed ones, the metadata and the tensors' shapes.
    """

    name: str  # general.architecture
    model_type: str
    keys: Mapping[str, str] = field(default_factory=dict)
    derive: Callable[[Settings, Settings, Mapping[str, Shape]], Mapping[str, Any]] = lambda *_: {}
    adjust: Callable[[LayerSpec], LayerSpec] = lambda layer: layer  # for what no config.json can say
    interleaved: bool = False  # its files order the rows of Q and K so that RoPE pairs neighbours
    whole_heads: bool = True  # keys, values and RoPE have one width, in all layers
    tensor_names: TensorNames = field(default_factory=lambda: GGUF_NAMES)
    sampling: Callable[[Settings], Mapping[str, float]] = lambda metadata: {}  # its authors' advice


def with_rope_scaling(config: Settings, **more: object) -> dict[str, Any]:
    """For `derive`: add settings to the RoPE scaling, if the file has one."""
    return {"rope_scaling": {**config.get("rope_scaling"), **more}} if "rope_scaling" in config else {}


def each_layer(metadata: Settings, key: str, count: int) -> list[Any]:
    """Read a GGUF key that has a value for each of `count` layers, or one for all. Prediction layers are left out."""
    value, blocks = metadata.get(key), metadata.integer("block_count")
    if value is None or (isinstance(value, list) and len(value) not in (count, blocks)):
        raise metadata.error(key, f"one value, or a list of {blocks}")
    return value[:count] if isinstance(value, list) else [value] * count


def dimension(config: Settings, key: str, most: int | None = None) -> int:
    size = config.integer(key, most=most)
    if size % 8:
        raise config.error(key, "a multiple of 8, so that rows can be read 16 bytes at a time")
    return size


def head_dim(config: Settings) -> int:
    heads = config.integer("num_attention_heads")
    width = config.integer("head_dim") if "head_dim" in config else config.integer("hidden_size") // heads
    if width % 8 or not 0 < width <= MAX_HEAD_DIM:
        key = config.spelling("head_dim", "num_attention_heads")
        raise config.error(key, f"such that a head's width, now {width}, is one of 8, 16, ... {MAX_HEAD_DIM}")
    return width


def divisor(config: Settings, key: str, of: str, default: int | None = None) -> int:
    value, whole = config.integer(key, default), config.integer(of)
    if whole % value:
        raise config.error(key, f"a divisor of {of}, {whole}")
    return value


def attention(config: Settings) -> AttentionSpec:
    heads = config.integer("num_attention_heads")
    kv_heads = divisor(config, "num_key_value_heads", "num_attention_heads", heads)
    width, bias = head_dim(config), config.flag("attention_bias")
    return AttentionSpec(heads, kv_heads, width, width**-0.5, qkv_bias=bias, output_bias=bias)


def window(config: Settings) -> int | None:
    return config.integer("sliding_window") if "sliding_window" in config else None


def is_full(config: Settings, index: int, other: str, *, by_rule: bool) -> bool:
    """Whether a layer attends to every key, rather than being of the `other` kind. `layer_types` beats the rule."""
    if "layer_types" not in config:
        return by_rule
    kinds, count = config.get("layer_types"), config.integer("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) != count or kinds[index] not in ("full_attention", other):
        raise config.error("layer_types", f"a list of {count}, each full_attention or {other}")
    return bool(kinds[index] == "full_attention")


def dense(config: Settings) -> MlpSpec:
    return MlpSpec(dimension(config, "intermediate_size"))


def routed(config: Settings, size_key: str, renormalize: bool, top_key: str = "num_experts_per_tok") -> MoeSpec:
    experts = expert_count(config, least=1)
    top_k = config.integer(top_key, most=experts)
    return MoeSpec(dimension(config, size_key), experts, top_k, renormalize=renormalize)


def expert_count(config: Settings, least: int) -> int:
    key = config.spelling("n_routed_experts", "num_local_experts", "num_experts")
    return config.integer(key, least=least, most=MAX_EXPERTS)
