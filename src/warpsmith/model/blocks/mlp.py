"""A gated MLP. The kernels run it as an MoE layer with one expert and no router."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from warpsmith.checkpoint import MlpSpec, MoeSpec, WeightDef
from warpsmith.checkpoint.random_weights import RESIDUAL_WRITE
from warpsmith.model.blocks.block import Body, Declarations
from warpsmith.model.cache import LayerCache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.moe import Activation, Experts, MoeLayer, feed_forward
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


@dataclass(frozen=True)
class Mlp(Body):
    layer: MoeLayer

    def forward(
        self,
        x: Tensor,
        norm: Norm | None,
        batch: ForwardBatch,
        cache: LayerCache,
        residual: Tensor | None,
        scale: float,
    ) -> Tensor:
        return feed_forward(x, self.layer, norm=norm, residual=residual, scale=scale, dtype=self.dtype)

    @staticmethod
    def weights(spec: MlpSpec, hidden: int) -> Declarations:
        return expert_weights("mlp", spec, hidden)

    @staticmethod
    def check_for_kernels(spec: MlpSpec, cache_dtype: torch.dtype) -> None:
        """The kernels take every size that a config may have."""

    @classmethod
    def load(cls, load: "Loader", spec: MlpSpec) -> Self:
        return cls(load.dtype, MoeLayer(load_experts(load, "mlp", spec)))


def expert_weights(scope: str, spec: MlpSpec | MoeSpec, hidden: int, experts: int = 1) -> Declarations:
    """Declare the matrices of so many gated MLPs. Each expert's gate and up are neighbours in memory."""
    for role in "gate", "up":
        shape = experts, spec.intermediate, hidden
        yield f"{scope}.{role}", WeightDef(shape, quantizable=True, group=f"{scope}.gate_up")
    yield f"{scope}.down", WeightDef((experts, hidden, spec.intermediate), quantizable=True, random=RESIDUAL_WRITE)
    if spec.bias:
        for role, rows in ("gate", spec.intermediate), ("up", spec.intermediate), ("down", hidden):
            yield f"{scope}.{role}_bias", WeightDef((experts, rows))


def load_experts(load: "Loader", scope: str, spec: MlpSpec | MoeSpec, matrices: "Loader | None" = None) -> Experts:
    """Load what `expert_weights` declares. The three matrices may have a loader of their own."""
    matrices = matrices or load
    (gate, up), down = matrices.views(f"{scope}.gate_up"), matrices.weight(f"{scope}.down")
    biases = [load.tensor(f"{scope}.{role}_bias") for role in ("gate", "up", "down")] if spec.bias else []
    return Experts(gate, up, down, Activation(load.model.activation), *biases)
