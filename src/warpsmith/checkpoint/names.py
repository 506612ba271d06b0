"""What Hugging Face checkpoints call each weight, and which of their tensors are not the language model's."""

import re
from collections.abc import Collection

from warpsmith.checkpoint import storage
from warpsmith.checkpoint.spec import DeltaSpec, LatentSpec, LayerSpec, ModelSpec
from warpsmith.checkpoint.storage import DELTA_RATES, DELTA_ROWS, Derived, Storage
from warpsmith.checkpoint.weights import Shape, WeightName

HEAD = "lm_head.weight"

_LAYER = {
    "attention_norm": "input_layernorm.{}",
    "query": "self_attn.q_proj.{}",
    "key": "self_attn.k_proj.{}",
    "value": "self_attn.v_proj.{}",
    "query_norm": "self_attn.q_norm.{}",
    "key_norm": "self_attn.k_norm.{}",
    "sinks": "self_attn.sinks",
    "output": "self_attn.o_proj.{}",
    "feed_forward_norm": "post_attention_layernorm.{}",
    "after_attention_norm": "post_attention_layernorm.{}",
    "after_feed_forward_norm": "post_feedforward_layernorm.{}",
    "stream_scale": "layer_scalar",
    "query_down": "self_attn.q_a_proj.{}",
    "query_down_norm": "self_attn.q_a_layernorm.{}",
    "query_up": "self_attn.q_b_proj.{}",
    "latent": "self_attn.kv_a_proj_with_mqa.{}",
    "latent_norm": "self_attn.kv_a_layernorm.{}",
}
_DELTA = {
    "delta_gate": "in_proj_z.weight",
    "delta_strength": "in_proj_b.weight",
    "delta_decay": "in_proj_a.weight",
    "decay_offset": "dt_bias",
    "delta_norm": "norm.weight",
    "output": "out_proj.weight",
}
_SANDWICHED = {  # for the routed experts, and then for the dense MLP
    "router": ["router.proj.weight"],
    "router_norm": ["router.scale"],
    "expert_scales": ["router.per_expert_scale"],
    "before_norm": ["pre_feedforward_layernorm_2.weight", "pre_feedforward_layernorm.weight"],
    "after_norm": ["post_feedforward_layernorm_2.weight", "post_feedforward_layernorm_1.weight"],
}
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate", "router.layer", "router")
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
_FUSED_GATE_UP = ("experts.gate_up_proj", "input_linear.weight")
_FUSED_DOWN = ("experts.down_proj", "output_linear.weight")
_GAINS_LESS_ONE = ("qwen3_next", "qwen3_5_moe_text")  # in every norm but DeltaNet's own

# Encoders of images and sound, Qwen's multi-token prediction, a buffer that follows from the config, and the scales
# of an FP8 cache, which are worked out from the weights.
_SKIPPED = re.compile(
    r"(model\.)?(visual|vision_tower|embed_vision|audio_tower|embed_audio|mtp)\..*|.*\.rotary_emb\.inv_freq"
    r"|.*\.self_attn\.(.*\.)?(k|v|kv)_scale"
)
_PREDICTOR = re.compile(r"(model\.layers\.\d+\.)eh_proj\.weight")  # DeepSeek's is a layer after the last


def wanted(tensors: Collection[str]) -> list[str]:
    predictors = tuple(match[1] for name in tensors if (match := _PREDICTOR.fullmatch(name)))
    return [name for name in tensors if not (name.startswith(predictors) or _SKIPPED.fullmatch(name))]


def root_of(tensors: Collection[str]) -> str:
    nested = "model.language_model"
    return nested if any(name.startswith(nested) for name in tensors) else "model"


def embedding(root: str) -> str:
    return f"{root}.embed_tokens.weight"


def storages(root: str, name: WeightName, shape: Shape, spec: ModelSpec) -> list[Storage]:
    """The ways in which a checkpoint may store a weight, the commonest first."""
    ways = _of_model(root, name.role, spec) if name.layer is None else _of_layer(root, name, shape, spec)
    if spec.family in _GAINS_LESS_ONE and name.role.endswith("_norm") and name.role != "delta_norm":
        return [Storage(way.pattern, derived=Derived(shape, lambda gain: gain + 1)) for way in ways]
    return ways


def _of_model(root: str, role: str, spec: ModelSpec) -> list[Storage]:
    if role == "embedding":
        return [Storage(embedding(root)), *([Storage(HEAD)] if spec.tied else [])]
    return [Storage(HEAD if role == "head" else f"{root}.norm.weight")]


def _of_layer(root: str, name: WeightName, shape: Shape, spec: ModelSpec) -> list[Storage]:
    assert name.layer is not None
    prefix, layer, (role, kind) = f"{root}.layers.{name.layer}", spec.layers[name.layer], name.role_and_kind
    if name.mixture is not None:
        if spec.family == "gpt_oss" and role != "router":
            return [_gpt_oss(f"{prefix}.mlp.experts", role, kind, shape)]
        return _of_mixture(prefix, name, shape, layer)
    if isinstance(layer.attention, DeltaSpec) and role not in ("attention_norm", "feed_forward_norm"):
        return [_delta(f"{prefix}.linear_attn", role, shape, layer.attention, spec.family == "qwen3_next")]
    if isinstance(layer.attention, LatentSpec) and role in ("key_up", "value_up"):
        return [storage.latent_half(f"{prefix}.self_attn.kv_b_proj.weight", role, layer.attention)]
    return [Storage(f"{prefix}.{_LAYER[role].format(kind)}")]


def _of_mixture(prefix: str, name: WeightName, shape: Shape, layer: LayerSpec) -> list[Storage]:
    assert name.mixture is not None
    (role, kind), has_router = name.role_and_kind, layer.mixtures[name.mixture].scoring is not None
    if layer.sandwiched and role in _SANDWICHED:
        return [Storage(f"{prefix}.{_SANDWICHED[role][name.mixture]}")]
    if name.mixture == 0 and has_router:
        blocks = [prefix] if layer.sandwiched else [f"{prefix}.{block}" for block in _BLOCKS]
        return [way for block in blocks for way in _routed(block, role, kind, shape)]
    if role == "router":
        return [Storage(f"{prefix}.mlp.shared_expert_gate.weight")]
    shared = "" if name.mixture == 0 or layer.sandwiched else ".shared_expert" if has_router else ".shared_experts"
    return [Storage(f"{prefix}.mlp{shared}.{role}_proj.{kind}", per_expert=True)]


def _routed(block: str, role: str, kind: str, shape: Shape) -> list[Storage]:
    if role == "router":
        return [Storage(f"{block}.{router}.{kind}") for router in _ROUTERS]
    if role == "selection_offset":
        return [Storage(f"{block}.gate.e_score_correction_bias")]
    names = f"{role}_proj", _MIXTRAL[role]
    separate = [Storage(f"{block}.experts.{{}}.{name}.weight", per_expert=True) for name in names]
    if role == "down":
        return separate + [Storage(f"{block}.{name}") for name in _FUSED_DOWN]
    return separate + [storage.half(f"{block}.{name}", role, shape[1]) for name in _FUSED_GATE_UP]


def _gpt_oss(experts: str, role: str, kind: str, shape: Shape) -> Storage:
    """The rows of gate and up alternate, and a plain matrix has its inputs first."""
    tensor = f"{experts}.{'down' if role == 'down' else 'gate_up'}_proj"
    if kind == "weight":
        return Storage(tensor, transposed=True) if role == "down" else storage.half(tensor, role, 1, transposed=True)
    alternate = Derived((shape[0], 2 * shape[1]), lambda both: both[:, ("gate", "up").index(role) :: 2])
    return Storage(f"{tensor}_bias", derived=None if role == "down" else alternate)


def _delta(block: str, role: str, shape: Shape, spec: DeltaSpec, by_group: bool) -> Storage:
    if role == "convolution":
        return Storage(f"{block}.conv1d.weight", derived=Derived((shape[0], 1, shape[1]), lambda taps: taps[:, 0]))
    if role == "decay_rate":
        return Storage(f"{block}.A_log", derived=Derived(shape, lambda logarithm: -logarithm.exp()))
    if by_group and role in (*DELTA_ROWS, *DELTA_RATES):
        return storage.delta_by_group(f"{block}.in_proj_{'ba' if role in DELTA_RATES else 'qkvz'}.weight", role, spec)
    if role in _DELTA:
        return Storage(f"{block}.{_DELTA[role]}")
    return storage.delta_in_turn(f"{block}.in_proj_qkv.weight", role, spec)
