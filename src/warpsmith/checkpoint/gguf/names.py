"""What GGUF files call each weight."""

from typing import Literal

from warpsmith.checkpoint.names import Storage
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.weights import WeightName

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"

_MODEL = {"embedding": EMBEDDING, "final_norm": "output_norm.weight", "head": HEAD}
_LAYER = {
    "attention_norm": "attn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "output": "attn_output",
    "feed_forward_norm": "ffn_norm",
}


def storages(name: WeightName, spec: ModelSpec) -> list[Storage]:
    """The ways in which a file may store a weight, the commonest first."""
    if name.layer is None:
        return [Storage(_MODEL[name.role])]
    layer = f"blk.{name.layer}"
    role, kind = name.role.removesuffix("_bias"), "bias" if name.role.endswith("_bias") else "weight"
    if name.mixture is None:
        return [Storage(f"{layer}.{_LAYER[role]}.{kind}")]
    shared = "_shexp" if name.mixture > 0 else ""
    if role == "router":
        return [Storage(f"{layer}.ffn_gate_inp{shared}.weight")]
    if shared or spec.layers[name.layer].mixtures[name.mixture].scoring is None:
        return [Storage(f"{layer}.ffn_{role}{shared}.{kind}", "expert")]
    # Early Mixtral files have a tensor for each expert, and recent ones may fuse gate and up.
    ways = [Storage(f"{layer}.ffn_{role}_exps.weight"), Storage(f"{layer}.ffn_{role}.{{}}.weight", "expert")]
    half: Literal["first half", "second half"] = "first half" if role == "gate" else "second half"
    return ways if role == "down" else [*ways, Storage(f"{layer}.ffn_gate_up_exps.weight", half)]
