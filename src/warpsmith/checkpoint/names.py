"""What Hugging Face checkpoints call each weight."""

from dataclasses import dataclass
from typing import Literal

from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.weights import WeightName

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_MODEL = {"embedding": EMBEDDING, "final_norm": "model.norm.weight", "head": HEAD}
_LAYER = {
    "attention_norm": "input_layernorm",
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "output": "self_attn.o_proj",
    "feed_forward_norm": "post_attention_layernorm",
}
_BLOCKS = ("mlp", "block_sparse_moe")
_ROUTERS = ("gate.weight", "router.layer.weight", "router.weight")
_MIXTRAL = {"gate": "w1", "up": "w3", "down": "w2"}
_FUSED_GATE_UP = ("experts.gate_up_proj", "input_linear.weight")
_FUSED_DOWN = ("experts.down_proj", "output_linear.weight")


@dataclass(frozen=True)
class Storage:
    """One way to store a weight: whole, as a tensor for each expert, or as half of a fused gate and up."""

    pattern: str  # a tensor's name, with {} where an expert's number goes
    part: Literal["whole", "expert", "first half", "second half"] = "whole"

    def tensors(self, experts: int) -> list[str]:
        return [self.pattern.format(expert) for expert in range(experts if self.part == "expert" else 1)]


def storages(name: WeightName, spec: ModelSpec) -> list[Storage]:
    """The ways in which a checkpoint may store a weight, the commonest first."""
    if name.layer is None:
        shared = [Storage(HEAD)] if name.role == "embedding" and spec.tied else []
        return [Storage(_MODEL[name.role]), *shared]
    layer = f"model.layers.{name.layer}"
    role, kind = name.role.removesuffix("_bias"), "bias" if name.role.endswith("_bias") else "weight"
    if name.mixture is None:
        return [Storage(f"{layer}.{_LAYER[role]}.{kind}")]
    if spec.layers[name.layer].mixtures[name.mixture].scoring is None:
        return [Storage(f"{layer}.mlp.{role}_proj.{kind}", "expert")]
    if name.mixture > 0 and role == "router":
        return [Storage(f"{layer}.mlp.shared_expert_gate.weight")]
    if name.mixture > 0:
        return [Storage(f"{layer}.mlp.shared_expert.{role}_proj.{kind}", "expert")]
    return [storage for block in _BLOCKS for storage in _routed(f"{layer}.{block}", role)]


def _routed(block: str, role: str) -> list[Storage]:
    if role == "router":
        return [Storage(f"{block}.{router}") for router in _ROUTERS]
    separate = [Storage(f"{block}.experts.{{}}.{name}.weight", "expert") for name in (f"{role}_proj", _MIXTRAL[role])]
    if role == "down":
        return separate + [Storage(f"{block}.{name}") for name in _FUSED_DOWN]
    half: Literal["first half", "second half"] = "first half" if role == "gate" else "second half"
    return separate + [Storage(f"{block}.{name}", half) for name in _FUSED_GATE_UP]
