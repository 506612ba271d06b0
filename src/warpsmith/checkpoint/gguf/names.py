"""What GGUF files call each weight."""

from warpsmith.checkpoint import storage
from warpsmith.checkpoint.spec import DeltaSpec, LatentSpec, LayerSpec, ModelSpec
from warpsmith.checkpoint.storage import DELTA_RATES, DELTA_ROWS, Storage
from warpsmith.checkpoint.weights import Shape, WeightName

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"

_MODEL = {"embedding": EMBEDDING, "final_norm": "output_norm.weight", "head": HEAD}
_LAYER = {
    "attention_norm": "attn_norm.{}",
    "query": "attn_q.{}",
    "key": "attn_k.{}",
    "value": "attn_v.{}",
    "query_norm": "attn_q_norm.{}",
    "key_norm": "attn_k_norm.{}",
    "sinks": "attn_sinks.{}",
    "output": "attn_output.{}",
    "feed_forward_norm": "ffn_norm.{}",
    "after_attention_norm": "post_attention_norm.{}",
    "after_feed_forward_norm": "post_ffw_norm.{}",
    "stream_scale": "layer_output_scale.{}",
    "query_down": "attn_q_a.{}",
    "query_down_norm": "attn_q_a_norm.{}",
    "query_up": "attn_q_b.{}",
    "latent": "attn_kv_a_mqa.{}",
    "latent_norm": "attn_kv_a_norm.{}",
    "key_up": "attn_k_b.{}",
    "value_up": "attn_v_b.{}",
}
_DELTA = {
    "delta_gate": "attn_gate.weight",
    "delta_strength": "ssm_beta.weight",
    "delta_decay": "ssm_alpha.weight",
    "convolution": "ssm_conv1d.weight",
    "decay_rate": "ssm_a",
    "decay_offset": "ssm_dt.bias",
    "delta_norm": "ssm_norm.weight",
    "output": "ssm_out.weight",
}
_MIXTURE = {  # for the routed experts, and then for the MLP beside them
    "router": ["ffn_gate_inp.{}", "ffn_gate_inp_shexp.{}"],
    "selection_offset": ["exp_probs_b.bias"],
    "router_norm": ["ffn_gate_inp.scale"],
    "expert_scales": ["ffn_down_exps.scale"],
    "before_norm": ["pre_ffw_norm_2.{}", "ffn_norm.{}"],
    "after_norm": ["post_ffw_norm_2.{}", "post_ffw_norm_1.{}"],
}


def storages(name: WeightName, shape: Shape, spec: ModelSpec) -> list[Storage]:
    """The ways in which a file may store a weight, the commonest first."""
    if name.layer is None:
        return [Storage(_MODEL[name.role])]
    prefix, layer, (role, kind) = f"blk.{name.layer}", spec.layers[name.layer], name.role_and_kind
    if name.mixture is not None:
        return _of_mixture(prefix, name, shape, layer)
    if isinstance(layer.attention, DeltaSpec) and role not in ("attention_norm", "feed_forward_norm"):
        return _delta(prefix, role, layer.attention)
    ways = [Storage(f"{prefix}.{_LAYER[role].format(kind)}")]
    if role == "feed_forward_norm":
        ways.append(Storage(f"{prefix}.post_attention_norm.weight"))
    if isinstance(layer.attention, LatentSpec) and role in ("key_up", "value_up"):  # early files have them as one
        ways.append(storage.latent_half(f"{prefix}.attn_kv_b.weight", role, layer.attention))
    return ways


def _of_mixture(prefix: str, name: WeightName, shape: Shape, layer: LayerSpec) -> list[Storage]:
    assert name.mixture is not None
    role, kind = name.role_and_kind
    if role in _MIXTURE:
        return [Storage(f"{prefix}.{_MIXTURE[role][name.mixture].format(kind)}")]
    if name.mixture > 0 or layer.mixtures[0].scoring is None:
        shared = "_shexp" if name.mixture > 0 and not layer.sandwiched else ""
        return [Storage(f"{prefix}.ffn_{role}{shared}.{kind}", per_expert=True)]
    # Early Mixtral files have a tensor for each expert, and recent ones may fuse gate and up.
    ways = [Storage(f"{prefix}.ffn_{role}_exps.{kind}"), Storage(f"{prefix}.ffn_{role}.{{}}.{kind}", per_expert=True)]
    if role != "down" and kind == "weight":
        ways.append(storage.half(f"{prefix}.ffn_gate_up_exps.weight", role, shape[1]))
    return ways


def _delta(prefix: str, role: str, spec: DeltaSpec) -> list[Storage]:
    """Qwen3-Next's files keep the checkpoint's order for the rates, and its early ones for the rest too."""
    own = f"{prefix}.{_DELTA.get(role, 'attn_qkv.weight')}"
    ways = [Storage(own) if role in _DELTA else storage.delta_in_turn(own, role, spec)]
    if role in (*DELTA_ROWS, *DELTA_RATES) and not spec.tiled:
        ways.append(storage.delta_by_group(f"{prefix}.ssm_{'ba' if role in DELTA_RATES else 'in'}.weight", role, spec))
    return ways
