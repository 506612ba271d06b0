"""DeepSeek-V2, V3 and GLM-4.7-Flash: latent attention, dense first layers, and shared experts beside routed ones."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from warpsmith.checkpoint.codecs import Shape
from warpsmith.checkpoint.families.base import (
    MAX_HEAD_DIM,
    Family,
    GgufArchitecture,
    dense,
    dimension,
    routed,
    with_rope_scaling,
)
from warpsmith.checkpoint.families.tensor_names import GGUF_NAMES, SAFETENSORS_NAMES, Names, linear, mlp, mtp
from warpsmith.checkpoint.file_weights import Computed, FileTensor
from warpsmith.checkpoint.rope import read_rope, whole_head_sharpening
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LayerSpec, MlaSpec, MlpSpec, MoeSpec, RopeSpec

_NORM_EPSILON = 1e-6  # of the two norms inside attention, whatever the config says of the others

# ---- config.json


def _layer(routing: Callable[[Settings], MoeSpec], config: Settings, index: int) -> LayerSpec:
    if config.flag("mlp_bias"):
        raise config.error("mlp_bias", "false")
    if _is_dense(config, index):
        return LayerSpec(_mla(config), dense(config))
    experts = replace(routing(config), scale=config.number("routed_scaling_factor"))
    shared = experts.intermediate * config.integer("n_shared_experts", least=0)
    return LayerSpec(_mla(config), replace(experts, shared=MlpSpec(shared) if shared else None))


def _is_dense(config: Settings, index: int) -> bool:
    if "mlp_layer_types" not in config:
        return index < config.integer("first_k_dense_replace", least=0)
    kinds, count = config.get("mlp_layer_types"), config.integer("num_hidden_layers")
    if not isinstance(kinds, list) or len(kinds) != count or kinds[index] not in ("dense", "sparse"):
        raise config.error("mlp_layer_types", f"a list of {count}, each dense or sparse")
    return bool(kinds[index] == "dense")


def _mla(config: Settings) -> MlaSpec:
    nope_dim, rope_dim = (dimension(config, f"qk_{part}_head_dim", MAX_HEAD_DIM) for part in ("nope", "rope"))
    return MlaSpec(
        num_heads=config.integer("num_attention_heads"),
        q_lora_rank=dimension(config, "q_lora_rank") if "q_lora_rank" in config else None,
        kv_lora_rank=dimension(config, "kv_lora_rank"),
        qk_nope_dim=nope_dim,
        qk_rope_dim=rope_dim,
        v_head_dim=dimension(config, "v_head_dim", MAX_HEAD_DIM),
        scale=whole_head_sharpening(config) * whole_head_sharpening(config) * (nope_dim + rope_dim) ** -0.5,
        norm_epsilon=_NORM_EPSILON,
        bias=config.flag("attention_bias"),
    )


def _rope(config: Settings) -> tuple[RopeSpec, int]:
    rope, context = read_rope(config, config.integer("qk_rope_head_dim"))
    return replace(rope, interleaved=config.flag("rope_interleave", True)), context


def _v2_routing(config: Settings) -> MoeSpec:
    experts = routed(config, "moe_intermediate_size", renormalize=False)
    limited = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True})
    return _grouped(config, replace(experts, group_score="max")) if limited else experts


def _v3_routing(config: Settings) -> MoeSpec:
    experts = routed(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    return _grouped(config, replace(experts, scoring="sigmoid", selection_bias=True))


def _grouped(config: Settings, spec: MoeSpec) -> MoeSpec:
    groups = config.integer("n_group")
    if spec.experts % groups:
        raise config.error("n_group", f"a divisor of the number of experts, {spec.experts}")
    least = -(-spec.top_k * groups // spec.experts)  # that hold a token's experts
    return replace(spec, groups=groups, top_groups=config.integer("topk_group", least=least, most=groups))


_MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V2 = {
    "max_position_embeddings": 2048,
    "eos_token_id": 2,
    "first_k_dense_replace": 0,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.0,
    "topk_method": "greedy",
}
_V3 = {
    "max_position_embeddings": 4096,
    "eos_token_id": 1,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
}
_GLM = _V3 | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
}

# ---- Tensor names


def _kv_up_shape(spec: MlaSpec) -> Shape:
    """One matrix expands a latent to each head's key and then its value."""
    return spec.num_heads * (spec.qk_nope_dim + spec.v_head_dim), spec.kv_lora_rank


def _by_head(matrix: Tensor, spec: MlaSpec) -> Tensor:
    return matrix.view(spec.num_heads, -1, spec.kv_lora_rank)


def _key_up(shape: Shape, spec: MlaSpec) -> Computed:
    return Computed(_kv_up_shape(spec), lambda both: _by_head(both, spec)[:, : spec.qk_nope_dim].mT)


def _value_up(shape: Shape, spec: MlaSpec) -> Computed:
    return Computed(_kv_up_shape(spec), lambda both: _by_head(both, spec)[:, spec.qk_nope_dim :])


_NAMES: Names = {
    **SAFETENSORS_NAMES,
    "mla.query": ["self_attn.q_proj.weight"],
    **linear("mla.query_down", "self_attn.q_a_proj"),
    "mla.query_norm": ["self_attn.q_a_layernorm.weight"],
    "mla.query_up": ["self_attn.q_b_proj.weight"],
    **linear("mla.latent", "self_attn.kv_a_proj_with_mqa"),
    "mla.latent_norm": ["self_attn.kv_a_layernorm.weight"],
    "mla.key_up": [FileTensor("self_attn.kv_b_proj.weight", _key_up)],
    "mla.value_up": [FileTensor("self_attn.kv_b_proj.weight", _value_up)],
    **linear("mla.output", "self_attn.o_proj"),
    "moe.selection_bias": ["mlp.gate.e_score_correction_bias"],
    **mlp("shared", "mlp.shared_experts.{}_proj"),
    **mtp("eh_proj", "enorm", "hnorm", "shared_head.norm"),
}
_GGUF_NAMES: Names = {
    **GGUF_NAMES,
    "mla.query": ["attn_q.weight"],
    "mla.query_down": ["attn_q_a.weight"],
    "mla.query_norm": ["attn_q_a_norm.weight"],
    "mla.query_up": ["attn_q_b.weight"],
    "mla.latent": ["attn_kv_a_mqa.weight"],
    "mla.latent_norm": ["attn_kv_a_norm.weight"],
    "mla.key_up": ["attn_k_b.weight", FileTensor("attn_kv_b.weight", _key_up)],  # early files have the two as one
    "mla.value_up": ["attn_v_b.weight", FileTensor("attn_kv_b.weight", _value_up)],
    "mla.output": ["attn_output.weight"],
    "moe.selection_bias": ["exp_probs_b.bias"],
}

# ---- GGUF metadata

_SOFTMAX, _SIGMOID = 1, 2  # expert_gating_func


def _from_gguf(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """In early files `key_length` and `value_length` are a head's. Later files have those under `_mla`."""
    if metadata.get("attention.temperature_scale"):
        raise metadata.error("attention.temperature_scale", "absent, as it is for DeepSeek's models")
    key, value = (
        metadata.spelling(f"attention.{part}_length_mla", f"attention.{part}_length") for part in ("key", "value")
    )
    rope_dim = metadata.integer("rope.dimension_count")
    # The first files of GLM-4.7-Flash name no function. Only sigmoid scores come with a selection bias.
    unnamed = _SIGMOID if any(name.endswith(".exp_probs_b.bias") for name in tensors) else _SOFTMAX
    is_v3 = (metadata.integer("expert_gating_func", 0, least=0, most=_SIGMOID) or unnamed) == _SIGMOID
    if not is_v3 and metadata.flag("expert_weights_norm"):
        raise metadata.error("expert_weights_norm", "false where the scores are a softmax, as in DeepSeek-V2")
    groups = config.integer("n_group", 1)
    sharpening = 10 * metadata.number("rope.scaling.yarn_log_multiplier", 0, zero=True)
    return with_rope_scaling(config, mscale=sharpening, mscale_all_dim=sharpening) | {
        "model_type": "deepseek_v3" if is_v3 else "deepseek_v2",
        "qk_nope_head_dim": metadata.integer(key, least=rope_dim + 1) - rope_dim,
        "v_head_dim": metadata.integer(value),
        "q_lora_rank": config.get("q_lora_rank"),
        "first_k_dense_replace": config.get("first_k_dense_replace", 0),
        "n_shared_experts": config.get("n_shared_experts", 0),
        "routed_scaling_factor": config.get("routed_scaling_factor", 1.0),
        "norm_topk_prob": metadata.flag("expert_weights_norm"),
        "topk_method": "group_limited_greedy" if groups > 1 else "greedy",
        "n_group": groups,
        "topk_group": config.get("topk_group", groups),
    }


def _from_ollamas_glm(config: Settings, metadata: Settings, tensors: Collection[str]) -> dict[str, Any]:
    """These files have a head's widths under the plain keys, and the latent's under `_mla`."""
    plain = {key: value for key, value in metadata.values.items() if not key.endswith("_mla")}
    return _from_gguf(config, replace(metadata, values=plain), tensors)


def _sampling(metadata: Settings) -> dict[str, float]:
    """Only its vocabulary tells GLM from DeepSeek."""
    return {"temperature": 1.0 if metadata.get("tokenizer.ggml.pre") == "glm4" else 0.6, "top_p": 0.95}


_GGUF_KEYS = {
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
}

FAMILIES = [
    Family("deepseek_v2", partial(_layer, _v2_routing), _MLA | _V2, _rope, tensor_names=_NAMES),
    Family("deepseek_v3", partial(_layer, _v3_routing), _MLA | _V3, _rope, tensor_names=_NAMES),
    Family("glm4_moe_lite", partial(_layer, _v3_routing), _MLA | _GLM, _rope, tensor_names=_NAMES),
]
_DEEPSEEK2 = GgufArchitecture(
    "deepseek2",
    "deepseek_v2",
    _GGUF_KEYS,
    _from_gguf,
    interleaved=True,
    whole_heads=False,
    tensor_names=_GGUF_NAMES,
    sampling=_sampling,
)
GGUF_ARCHITECTURES = [_DEEPSEEK2, replace(_DEEPSEEK2, name="glm4moelite", derive=_from_ollamas_glm)]
