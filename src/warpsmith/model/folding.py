"""Which layers get a `FoldedRouter`, and the memory that those take, known before anything is loaded."""

from typing import NamedTuple

import torch

from warpsmith.checkpoint import LayerSpec, ModelSpec, WeightName, weight_shapes
from warpsmith.model.arena import Arena
from warpsmith.ops.linear.folded_router import WIDEST_INPUT, FoldedRouter

MAX_BYTES = 2_500_000  # more would take as long to read as the launch that they save


class Fold(NamedTuple):
    experts: int
    hidden: int
    width: int  # of the output projection's input
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.experts * (torch.float32.itemsize * self.hidden + self.dtype.itemsize * self.width)

    def place(self, arena: Arena) -> FoldedRouter:
        of_residual = arena.plain((self.experts, self.hidden), torch.float32)
        return FoldedRouter(of_residual, arena.plain((self.experts, self.width), self.dtype))


def folds(spec: ModelSpec, dtype: torch.dtype) -> dict[int, Fold]:
    """By layer, on a device that has kernels."""
    shapes = weight_shapes(spec)
    possible = {
        index: Fold(layer.mixtures[0].experts, spec.hidden, shapes[WeightName("output", index)][1], dtype)
        for index, layer in enumerate(spec.layers)
        if _can_fold(layer) and WeightName("output_bias", index) not in shapes
    }
    return {index: own for index, own in possible.items() if own.width <= WIDEST_INPUT and own.nbytes <= MAX_BYTES}


def folded_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    return sum(own.nbytes for own in folds(spec, dtype).values())


def _can_fold(layer: LayerSpec) -> bool:
    """Its one router is linear in attention's result, and its choice needs only the order of its logits."""
    mixture, *others = layer.mixtures
    is_linear = mixture.scoring is not None and not (others or layer.sandwiched or mixture.router_bias)
    return is_linear and not mixture.selection_bias and mixture.top_groups == mixture.groups
