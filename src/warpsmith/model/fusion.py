"""Fusion across neighbouring blocks, a pass at load: an MoE's router is folded into the mixer's output projection.

For one token that saves the router's launch. `ops/linear/folded_router.py` has the algebra.
"""

from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import LayerSpec, LoadPlan, MoeSpec, WeightName
from warpsmith.model.arena import Arena
from warpsmith.model.blocks import MIXERS, Block, Moe
from warpsmith.model.cache import LayerCache
from warpsmith.model.decoder import Layer
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.linear import project_and_score
from warpsmith.ops.linear.folded_router import WIDEST_INPUT, FoldedRouter
from warpsmith.ops.moe import feed_forward
from warpsmith.ops.norm import fuses

MAX_BYTES = 2_500_000  # more would take as long to read as the launch that they save


@dataclass(frozen=True)
class FoldedLayer(Layer):
    """A layer whose output projection also scores the experts, when the step is one token."""

    ffn: Block[Moe]
    router: FoldedRouter

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        if not fuses(x) or (gpu := jit.gpu_for(x.device)) is None:
            return super().forward(x, batch, cache)
        mixer, moe, scale = self.mixer.body, self.ffn.body, self.ffn.residual_scale
        mixed = mixer.mix(x, self.mixer.pre_norm, batch, cache)
        x, scores = project_and_score(gpu, mixed, mixer.output, x, self.mixer.residual_scale, self.router)
        norm = self.ffn.pre_norm
        return feed_forward(x, moe.routed, norm=norm, residual=x, scale=scale, dtype=moe.dtype, scores=scores)


class Fold(NamedTuple):
    """The sizes of a layer's `FoldedRouter`, which are known before anything is loaded."""

    experts: int
    hidden: int
    width: int  # of the output projection's input
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.experts * (torch.float32.itemsize * self.hidden + self.dtype.itemsize * self.width)

    def apply(self, layer: Layer, arena: Arena) -> FoldedLayer:
        mixer, ffn = layer.mixer, cast("Block[Moe]", layer.ffn)
        of_residual = arena.plain((self.experts, self.hidden), torch.float32)
        router = FoldedRouter(of_residual, arena.plain((self.experts, self.width), self.dtype))
        router.fill(ffn.body.router, ffn.pre_norm.weight, mixer.body.output, mixer.residual_scale)
        return FoldedLayer(mixer, ffn, router)


def plan_folds(plan: LoadPlan) -> dict[int, Fold]:
    """The layers that are folded on a device that has kernels."""
    folds = {}
    for index, layer in enumerate(plan.spec.layers):
        output = MIXERS[type(layer.mixer)].OUTPUT
        if (moe := _foldable(layer)) and WeightName(f"{output}_bias", index) not in plan.definitions:
            hidden, width = plan.definitions[WeightName(output, index)].shape
            folds[index] = Fold(moe.experts, hidden, width, plan.dtype)
    return {index: fold for index, fold in folds.items() if fold.width <= WIDEST_INPUT and fold.nbytes <= MAX_BYTES}


def folded_bytes(plan: LoadPlan) -> int:
    return sum(fold.nbytes for fold in plan_folds(plan).values())


def _foldable(layer: LayerSpec) -> MoeSpec | None:
    """The layer's MoE, if its one router is linear in the mixer's output and chooses by the order of its logits."""
    moe = layer.ffn
    if not isinstance(moe, MoeSpec) or layer.post_norms or moe.shared or moe.router_bias or moe.router_norm:
        return None
    return None if layer.hyper or moe.selection_bias or moe.expert_scales or moe.top_groups != moe.groups else moe
