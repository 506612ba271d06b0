"""Qwen3-Next, and Qwen3.5 to 3.8: hybrids in which most layers are Gated DeltaNet, and the rest gated attention."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warpsmith.checkpoint.codecs import Shape
from warpsmith.checkpoint.families import base, qwen
from warpsmith.checkpoint.families.base import MAX_HEAD_DIM, Family, GgufArchitecture, attention, dense, dimension
from warpsmith.checkpoint.families.tensor_names import GGUF_NAMES, Names, any_of, mtp
from warpsmith.checkpoint.file_weights import Computed, FileTensor, Rows, TransformFor, half
from warpsmith.checkpoint.rope import read_rope
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import AttentionSpec, GatedDeltaNetSpec, LayerSpec, MixerSpec, RopeSpec

# ---- config.json


def _qwen3_next(config: Settings, index: int) -> LayerSpec:
    if qwen.is_dense(config, index):
        return LayerSpec(_mixer(config, index), dense(config))
    return LayerSpec(_mixer(config, index), qwen.with_shared_expert(config, config.flag("norm_topk_prob")))


def _qwen3_5(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), dense(config))


def _qwen3_5_moe(config: Settings, index: int) -> LayerSpec:
    return LayerSpec(_mixer(config, index), qwen.with_shared_expert(config, renormalize=True))


def _mixer(config: Settings, index: int) -> MixerSpec:
    by_rule = (index + 1) % config.integer("full_attention_interval", 4) == 0
    if base.is_full(config, index, "linear_attention", by_rule=by_rule):
        return gated_attention(config)
    config.choice("output_gate_type", {"silu": None, "swish": None}, "silu")
    return delta_net(config)


def gated_attention(config: Settings) -> AttentionSpec:
    return replace(attention(config), qk_norm="head", gated=True)


def delta_net(config: Settings) -> GatedDeltaNetSpec:
    config.choice("hidden_act", {"silu": None, "swish": None})  # it also follows the convolution
    return GatedDeltaNetSpec(
        num_key_heads=base.divisor(config, "linear_num_key_heads", "linear_num_value_heads"),
        num_value_heads=config.integer("linear_num_value_heads"),
        key_head_dim=dimension(config, "linear_key_head_dim", MAX_HEAD_DIM),
        value_head_dim=dimension(config, "linear_value_head_dim", MAX_HEAD_DIM),
        conv_kernel=config.integer("linear_conv_kernel_dim", least=2),
    )


def rope(config: Settings) -> tuple[RopeSpec, int]:
    """For text, the three axes of Qwen3.5's multimodal RoPE have one position, which makes it the plain one."""
    return read_rope(config, base.head_dim(config), partial=True)


DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

# ---- Tensor names

_WIDE_ROLES = "query", "key", "value", "gate"


def _in_turn(qkv: str, gate: str, beta: str, decay: str) -> Names:
    """DeltaNet's projections as Qwen3.5 has them: `qkv` is all the queries, then all the keys, then all the values."""

    def part(place: int) -> TransformFor:
        return lambda shape, spec: Rows.of(shape, (spec.key_dim, spec.key_dim, spec.value_dim), place)

    parts = {f"delta.{role}": [FileTensor(qkv, part(place))] for place, role in enumerate(("query", "key", "value"))}
    return {**parts, "delta.gate": [gate], "delta.beta": [beta], "delta.decay": [decay]}


def _joined(qkv_gate: str, beta_decay: str) -> Names:
    """DeltaNet's projections as recent GGUF files have them: the four tensors of `_in_turn`, joined in pairs."""

    def wide(place: int) -> TransformFor:
        return lambda shape, spec: Rows.of(shape, (spec.key_dim, spec.key_dim, spec.value_dim, spec.value_dim), place)

    return {
        **{f"delta.{role}": [FileTensor(qkv_gate, wide(at))] for at, role in enumerate(_WIDE_ROLES)},
        **{f"delta.{role}": [FileTensor(beta_decay, half(at))] for at, role in enumerate(("beta", "decay"))},
    }


def _by_key_head(qkvz: str, ba: str) -> Names:
    """DeltaNet's projections as Qwen3-Next has them: a key head's rows are followed by those of its value heads."""

    def wide(place: int) -> TransformFor:
        def rows(shape: Shape, spec: GatedDeltaNetSpec) -> Rows:
            values = spec.value_dim // spec.num_key_heads
            return Rows.of(shape, (spec.key_head_dim, spec.key_head_dim, values, values), place)

        return rows

    def narrow(place: int) -> TransformFor:
        return lambda shape, spec: Rows.of(shape, (spec.num_value_heads // spec.num_key_heads,) * 2, place)

    return {
        **{f"delta.{role}": [FileTensor(qkvz, wide(at))] for at, role in enumerate(_WIDE_ROLES)},
        **{f"delta.{role}": [FileTensor(ba, narrow(at))] for at, role in enumerate(("beta", "decay"))},
    }


def zero_centered(name: str) -> list[FileTensor]:
    """Safetensors store the weight of every norm but DeltaNet's less one. GGUF files have added the one."""
    return [FileTensor(name, lambda shape, spec: Computed(shape, lambda weight: weight + 1))]


def conv1d(shape: Shape, spec: GatedDeltaNetSpec) -> Computed:
    return Computed((shape[0], 1, shape[1]), lambda weight: weight[:, 0])


def _negative_exp(shape: Shape, spec: GatedDeltaNetSpec) -> Computed:
    return Computed(shape, lambda logarithm: -logarithm.exp())


_MTP = mtp("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
_NAMES: Names = {
    **qwen.NAMES,
    "final_norm": zero_centered("{root}.norm.weight"),
    "mixer.pre_norm": zero_centered("input_layernorm.weight"),
    "ffn.pre_norm": zero_centered("post_attention_layernorm.weight"),
    "attention.query_norm": zero_centered("self_attn.q_norm.weight"),
    "attention.key_norm": zero_centered("self_attn.k_norm.weight"),
    "delta.convolution": [FileTensor("linear_attn.conv1d.weight", conv1d)],
    "delta.decay_rate": [FileTensor("linear_attn.A_log", _negative_exp)],
    "delta.decay_bias": ["linear_attn.dt_bias"],
    "delta.norm": ["linear_attn.norm.weight"],
    "delta.output": ["linear_attn.out_proj.weight"],
    **{role: names if role == "mtp.projection" else zero_centered(*names) for role, names in _MTP.items()},
}
_NEXT_NAMES = _NAMES | _by_key_head("linear_attn.in_proj_qkvz.weight", "linear_attn.in_proj_ba.weight")
QWEN3_5_NAMES = _NAMES | _in_turn(*(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a")))

_GGUF_NAMES: Names = {
    **GGUF_NAMES,
    **any_of(
        _in_turn("attn_qkv.weight", "attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight"),
        _joined("attn_qkv_gate.weight", "ssm_beta_alpha.weight"),
    ),
    "delta.convolution": ["ssm_conv1d.weight"],
    "delta.decay_rate": ["ssm_a"],
    "delta.decay_bias": ["ssm_dt.bias", "ssm_dt"],  # the second is Ollama's
    "delta.norm": ["ssm_norm.weight"],
    "delta.output": ["ssm_out.weight"],
}
# Qwen3-Next's files keep the checkpoint's order for beta and the decay, and its early ones for the rest too.
_NEXT_GGUF_NAMES = any_of(_GGUF_NAMES, _by_key_head("ssm_in.weight", "ssm_ba.weight"))

# ---- GGUF metadata

_KV_HEADS, _RECURRENT = "attention.head_count_kv", "attention.recurrent_layers"


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    head_dim = config.integer("head_dim")
    return _layers_from_gguf(config.integer("num_hidden_layers"), metadata) | {
        "partial_rotary_factor": metadata.integer("rope.dimension_count", head_dim, most=head_dim) / head_dim,
        "linear_value_head_dim": metadata.integer("ssm.inner_size") // config.integer("linear_num_value_heads"),
    }


def _layers_from_gguf(count: int, metadata: Settings) -> dict[str, Any]:
    """Two lists can overrule `full_attention_interval`: llama.cpp's flags, and Ollama's KV heads, 0 for DeltaNet."""
    settings: dict[str, Any] = {}
    recurrent = None
    if isinstance(metadata.get(_KV_HEADS), list):
        heads = base.each_layer(metadata, _KV_HEADS, count)
        used = [each for each in heads if each]
        if not used or any(each != used[0] for each in used):
            raise metadata.error(_KV_HEADS, "the same number for every layer that has full attention")
        settings["num_key_value_heads"] = used[0]
        recurrent = [not each for each in heads] if len(used) < count else None
    if _RECURRENT in metadata:
        recurrent = base.each_layer(metadata, _RECURRENT, count)
        if all(recurrent):
            raise metadata.error(_RECURRENT, f"such that one of the {count} layers has full attention")
    if recurrent:
        settings["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    return settings


def _tiled(layer: LayerSpec) -> LayerSpec:
    """The converter reorders Qwen3.5's value heads."""
    mixer = layer.mixer
    return replace(layer, mixer=replace(mixer, tiled=True)) if isinstance(mixer, GatedDeltaNetSpec) else layer


_GGUF_KEYS = {
    "full_attention_interval": "full_attention_interval",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}

FAMILIES = [
    Family(
        "qwen3_next",
        _qwen3_next,
        DEFAULTS | {"num_experts_per_tok": 10, "norm_topk_prob": True},
        rope,
        tensor_names=_NEXT_NAMES,
    ),
    Family("qwen3_5_text", _qwen3_5, DEFAULTS | {"num_key_value_heads": 4}, rope, tensor_names=QWEN3_5_NAMES),
    Family("qwen3_5_moe_text", _qwen3_5_moe, DEFAULTS | {"num_experts_per_tok": 8}, rope, tensor_names=QWEN3_5_NAMES),
]
QWEN35 = GgufArchitecture(
    "qwen35",
    "qwen3_5_text",
    _GGUF_KEYS,
    _from_gguf,
    _tiled,
    whole_heads=False,
    tensor_names=_GGUF_NAMES,
    sampling=qwen.sampling,
)
GGUF_ARCHITECTURES = [
    GgufArchitecture(
        "qwen3next",
        "qwen3_next",
        _GGUF_KEYS,
        _from_gguf,
        whole_heads=False,
        tensor_names=_NEXT_GGUF_NAMES,
        sampling=qwen.sampling,
    ),
    QWEN35,
    replace(QWEN35, name="qwen35moe", model_type="qwen3_5_moe_text"),
]
