"""A mixture of experts: routed experts, and perhaps a shared one that every token takes."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import torch
from torch import Tensor

from warpsmith.checkpoint import MoeSpec, WeightDef
from warpsmith.checkpoint.load_plan import Normal
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight
from warpsmith.model.blocks.block import Body, Declarations, norm_weight
from warpsmith.model.blocks.mlp import expert_weights, load_experts
from warpsmith.model.cache import LayerCache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.moe import MoeLayer, feed_forward
from warpsmith.ops.moe.layer import SHARED_GATE
from warpsmith.ops.norm import Branches, Norm
from warpsmith.ops.route import Routing
from warpsmith.ops.route.routing import MAX_EXPERTS, MAX_SLOTS

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


class BranchNorms(NamedTuple):
    """The norms that keep the shared expert apart from the routed ones until the block's post-norm."""

    before_shared: Norm
    after_routed: Norm
    after_shared: Norm


@dataclass(frozen=True)
class Moe(Body):
    routed: MoeLayer
    shared: MoeLayer | None = None
    branch_norms: BranchNorms | None = None

    def forward(
        self,
        x: Tensor,
        norm: Norm | None,
        batch: ForwardBatch,
        cache: LayerCache,
        residual: Tensor | None,
        scale: float,
    ) -> Tensor:
        """The shared expert runs in the launches of the routed ones, at the token counts where that is faster."""
        routed, shared = self.routed, self.shared
        return feed_forward(x, routed, shared=shared, norm=norm, residual=residual, scale=scale, dtype=self.dtype)

    def update(self, x: Tensor, norm: Norm, batch: ForwardBatch, cache: LayerCache) -> Tensor | Branches:
        if (norms := self.branch_norms) is None or self.shared is None:
            return super().update(x, norm, batch, cache)
        routed = feed_forward(x, self.routed, norm=norm, dtype=self.dtype)
        shared = feed_forward(x, self.shared, norm=norms.before_shared, dtype=self.dtype)
        return (routed, norms.after_routed), (shared, norms.after_shared)

    @property
    def router(self) -> Weight:
        return cast("Weight", self.routed.router)

    @property
    def routing(self) -> Routing:
        return cast("Routing", self.routed.routing)

    @staticmethod
    def weights(spec: MoeSpec, hidden: int) -> Declarations:
        yield "moe.router", _router(spec.experts, hidden)
        if spec.router_bias:
            yield "moe.router_bias", WeightDef((spec.experts,))
        if spec.router_norm:
            yield "moe.router_norm", norm_weight(hidden)
        if spec.selection_bias:
            yield "moe.selection_bias", WeightDef((spec.experts,), torch.float32, random=Normal(0.002))
        if spec.expert_scales:
            yield "moe.expert_scales", WeightDef((spec.experts,), torch.float32, random=1.0)
        yield from expert_weights("moe", spec, hidden, spec.experts)
        if spec.shared:
            yield from expert_weights("shared", spec.shared, hidden)
        if spec.shared_gate:
            yield "shared.router", _router(1, hidden)
        if spec.branch_norms:
            yield from ((role, norm_weight(hidden)) for role in _BRANCH_NORMS)

    @staticmethod
    def check_for_kernels(spec: MoeSpec, cache_dtype: torch.dtype) -> None:
        if spec.experts > MAX_EXPERTS or spec.top_k > MAX_SLOTS:
            raise ArgumentError(
                f"router sends each token to {spec.top_k} of {spec.experts} experts; "
                f"on a GPU it should be at most {MAX_SLOTS} of at most {MAX_EXPERTS}"
            )
        if (spec.groups or 1) > MAX_SLOTS:
            raise ArgumentError(f"experts are in {spec.groups} groups; on a GPU they should be in at most {MAX_SLOTS}")

    @classmethod
    def load(cls, load: "Loader", spec: MoeSpec) -> Self:
        routed, shared = _load_routed(load, spec), None
        if spec.shared:
            gate = (load.weight("shared.router"), SHARED_GATE) if spec.shared_gate else (None, None)
            shared = MoeLayer(load_experts(load, "shared", spec.shared), *gate)
        norms = BranchNorms(*map(load.norm, _BRANCH_NORMS)) if spec.branch_norms else None
        return cls(load.dtype, routed, shared, norms)


_BRANCH_NORMS = "shared.pre_norm", "moe.post_norm", "shared.post_norm"


def _router(experts: int, hidden: int) -> WeightDef:
    """Rounding a router changes which experts are chosen."""
    return WeightDef((experts, hidden), quantizable=True, sensitive=True)


def _load_routed(load: "Loader", spec: MoeSpec) -> MoeLayer:
    if (offload := load.offload) and load.layer in offload.layers:
        experts = load_experts(load, "moe", spec, replace(load, arena=offload.staging()))
        table = offload.take(experts[:3])
    else:
        experts, table = load_experts(load, "moe", spec), None
    routing = Routing(
        spec.top_k,
        spec.scoring,
        spec.renormalize,
        load.tensor("moe.selection_bias") if spec.selection_bias else None,
        spec.groups,
        spec.top_groups,
        spec.group_score,
        spec.scale,
        load.tensor("moe.expert_scales") if spec.expert_scales else None,
    )
    router_norm = load.norm("moe.router_norm") if spec.router_norm else None
    if router_norm:
        router_norm.weight.mul_(load.model.hidden**-0.5)
    router_bias = load.tensor("moe.router_bias") if spec.router_bias else None
    return MoeLayer(experts, load.weight("moe.router"), routing, table, router_bias, router_norm)
