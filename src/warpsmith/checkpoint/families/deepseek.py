"""DeepSeek-V2 and V3: latent attention, dense first layers, and shared experts beside groups of routed ones."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from warpsmith.checkpoint.families.parts import WIDEST_HEAD, Family, dense, dimension, routed
from warpsmith.checkpoint.rope import read_rope, whole_head_sharpening
from warpsmith.checkpoint.settings import Settings
from warpsmith.checkpoint.spec import LatentSpec, LayerSpec, MixtureSpec, RopeSpec

_NORM_EPSILON = 1e-6  # of the two norms inside attention, whatever the config says of the others


def _layer(routing: Callable[[Settings], MixtureSpec], config: Settings, index: int) -> LayerSpec:
    if config.flag("mlp_bias"):
        raise config.error("mlp_bias", "false")
    if index < config.integer("first_k_dense_replace", least=0):
        return LayerSpec(_latent(config), (dense(config),))
    experts = replace(routing(config), scale=config.number("routed_scaling_factor"))
    shared = experts.inner * config.integer("n_shared_experts", least=0)
    return LayerSpec(_latent(config), (experts, MixtureSpec(shared)) if shared else (experts,))


def _latent(config: Settings) -> LatentSpec:
    plain, rotated = (dimension(config, f"qk_{part}_head_dim", WIDEST_HEAD) for part in ("nope", "rope"))
    return LatentSpec(
        heads=config.integer("num_attention_heads"),
        query_rank=dimension(config, "q_lora_rank") if "q_lora_rank" in config else None,
        rank=dimension(config, "kv_lora_rank"),
        plain_width=plain,
        rotated_width=rotated,
        value_width=dimension(config, "v_head_dim", WIDEST_HEAD),
        scale=whole_head_sharpening(config) * whole_head_sharpening(config) * (plain + rotated) ** -0.5,
        norm_epsilon=_NORM_EPSILON,
        bias=config.flag("attention_bias"),
    )


def _rope(config: Settings) -> tuple[RopeSpec, int]:
    rope, context = read_rope(config, config.integer("qk_rope_head_dim"))
    return replace(rope, interleaved=config.flag("rope_interleave", True)), context


def _v2_routing(config: Settings) -> MixtureSpec:
    experts = routed(config, "moe_intermediate_size", renormalize=False)
    limited = config.choice("topk_method", {"greedy": False, "group_limited_greedy": True})
    return _grouped(config, replace(experts, group_score="max")) if limited else experts


def _v3_routing(config: Settings) -> MixtureSpec:
    experts = routed(config, "moe_intermediate_size", config.flag("norm_topk_prob"))
    return _grouped(config, replace(experts, scoring="sigmoid", selection_bias=True))


def _grouped(config: Settings, spec: MixtureSpec) -> MixtureSpec:
    groups = config.integer("n_group")
    if spec.experts % groups:
        raise config.error("n_group", f"a divisor of the number of experts, {spec.experts}")
    least = -(-spec.top_k * groups // spec.experts)  # that hold a token's experts
    return replace(spec, groups=groups, top_groups=config.integer("topk_group", least=least, most=groups))


_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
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

FAMILIES = {
    "deepseek_v2": Family(partial(_layer, _v2_routing), _LATENT | _V2, _rope),
    "deepseek_v3": Family(partial(_layer, _v3_routing), _LATENT | _V3, _rope),
}
