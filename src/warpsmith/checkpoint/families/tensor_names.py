"""What most families call each weight, in safetensors and in GGUF. A family's file adds its differences.

The roles are those that the blocks in `warpsmith.model.blocks` declare.
"""

from collections.abc import Sequence

import torch

from warpsmith.checkpoint.codecs import Shape
from warpsmith.checkpoint.file_weights import Computed, FileTensor, Rows, Transform, TransformFor, half, per_expert
from warpsmith.checkpoint.spec import AttentionSpec

Names = dict[str, Sequence[FileTensor | str]]

GGUF_EMBEDDING = "token_embd.weight"
GGUF_HEAD = "output.weight"

_MATRICES = "gate", "up", "down"


def linear(role: str, module: str) -> Names:
    """The names of a matrix and of its bias."""
    return {role: [f"{module}.weight"], f"{role}_bias": [f"{module}.bias"]}


def mlp(scope: str, module: str) -> Names:
    """The names of a dense MLP, which is loaded as one expert. In `module`, {} stands for gate, up or down."""
    return {
        f"{scope}.{matrix}{suffix}": [FileTensor(f"{module.format(matrix)}.{kind}", per_expert)]
        for matrix in _MATRICES
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
    }


def experts(gate: str, up: str, down: str) -> Names:
    """The names of routed experts that each have their own three tensors, with {expert} for the number."""
    return {
        "moe.gate": [FileTensor(gate, per_expert)],
        "moe.up": [FileTensor(up, per_expert)],
        "moe.down": [FileTensor(down, per_expert)],
    }


def fused_experts(gate_up: str, down: str) -> Names:
    """The names of routed experts that are stacked in two tensors, with each expert's gate before its up."""
    return {"moe.gate": [FileTensor(gate_up, half(0))], "moe.up": [FileTensor(gate_up, half(1))], "moe.down": [down]}


def any_of(*tables: Names) -> Names:
    """Join tables, so that a role has the ways of each in turn."""
    return {role: [way for each in tables for way in each.get(role, ())] for table in tables for role in table}


def moe(module: str) -> Names:
    """The names that transformers gives to a router and its experts, which it saves one by one or fused."""
    return any_of(
        linear("moe.router", f"{module}.gate"),
        experts(*(f"{module}.experts.{{expert}}.{matrix}_proj.weight" for matrix in _MATRICES)),
        fused_experts(f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj"),
    )


def fused_qkv(module: str) -> Names:
    """The names of attention's queries, keys and values where they follow one another in one matrix and one bias."""

    def part(place: int) -> TransformFor:
        def transform(shape: Shape, spec: AttentionSpec) -> Transform:
            keys = spec.num_kv_heads * spec.head_dim
            sizes = spec.num_heads * spec.head_dim * (1 + spec.gated), keys, keys
            if len(shape) == 1:
                return Computed((sum(sizes),), lambda biases: torch.split(biases, list(sizes))[place])
            return Rows.of(shape, sizes, place)

        return transform

    return {
        f"attention.{role}{suffix}": [FileTensor(f"{module}.{kind}", part(place))]
        for place, role in enumerate(("query", "key", "value"))
        for suffix, kind in (("", "weight"), ("_bias", "bias"))
    }


def mtp(*modules: str) -> dict[str, list[str]]:
    """The names of an MTP head's weights outside its layer. Here {root} stands for the head's own prefix."""
    roles = "projection", "embedding_norm", "hidden_norm", "final_norm"
    return {f"mtp.{role}": [f"{{root}}.{module}.weight"] for role, module in zip(roles, modules, strict=True)}


def gguf_router(name: str) -> list[FileTensor]:
    """Rounding a router to 16 bits changes which experts are chosen, and it is too small to matter for speed."""
    return [FileTensor(name, keeps_fp32=True)]


SAFETENSORS_NAMES: Names = {
    "embedding": ["{root}.embed_tokens.weight"],
    "final_norm": ["{root}.norm.weight"],
    "head": ["lm_head.weight"],
    "mixer.pre_norm": ["input_layernorm.weight"],
    "ffn.pre_norm": ["post_attention_layernorm.weight"],
    **linear("attention.query", "self_attn.q_proj"),
    **linear("attention.key", "self_attn.k_proj"),
    **linear("attention.value", "self_attn.v_proj"),
    **linear("attention.output", "self_attn.o_proj"),
    "attention.query_norm": ["self_attn.q_norm.weight"],
    "attention.key_norm": ["self_attn.k_norm.weight"],
    **mlp("mlp", "mlp.{}_proj"),
    **moe("mlp"),
}

GGUF_NAMES: Names = {
    "embedding": [GGUF_EMBEDDING],
    "final_norm": ["output_norm.weight"],
    "head": [GGUF_HEAD],
    "mixer.pre_norm": ["attn_norm.weight"],
    "ffn.pre_norm": ["ffn_norm.weight", "post_attention_norm.weight"],
    **any_of(
        linear("attention.query", "attn_q") | linear("attention.key", "attn_k") | linear("attention.value", "attn_v"),
        fused_qkv("attn_qkv"),
    ),
    **linear("attention.output", "attn_output"),
    "attention.query_norm": ["attn_q_norm.weight"],
    "attention.key_norm": ["attn_k_norm.weight"],
    **mlp("mlp", "ffn_{}"),
    "moe.router": gguf_router("ffn_gate_inp.weight"),
    "moe.router_bias": ["ffn_gate_inp.bias"],
    # Early files have a tensor for each expert, and recent ones may fuse gate and up.
    **any_of(
        *(linear(f"moe.{matrix}", f"ffn_{matrix}_exps") for matrix in _MATRICES),
        experts(*(f"ffn_{matrix}.{{expert}}.weight" for matrix in _MATRICES)),
        fused_experts("ffn_gate_up_exps.weight", "ffn_down_exps.weight"),
    ),
    **mlp("shared", "ffn_{}_shexp"),
    "shared.router": gguf_router("ffn_gate_inp_shexp.weight"),
    **mtp("nextn.eh_proj", "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"),
}
