"""Gated DeltaNet, which keeps a recurrent state of one size for each sequence."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from warpsmith.checkpoint import GatedDeltaNetSpec, WeightDef
from warpsmith.checkpoint.load_plan import Normal, Uniform
from warpsmith.model.blocks.block import Declarations, Mixer, norm_weight, output_projection, projection
from warpsmith.model.cache import CacheKind, CacheSpec, LayerCache
from warpsmith.ops import delta
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.delta import DeltaHeads, DeltaState, GatedDelta, gated_delta_rule
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """The rows of `qkv` are the queries, keys and values, then the output's gates, beta and the decay."""

    OUTPUT = "delta.output"

    rule: GatedDelta

    def mix(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        qkv = project(x, self.qkv, norm=norm, dtype=self.dtype)
        return gated_delta_rule(qkv, self.rule, DeltaState(*cache), batch)

    @staticmethod
    def weights(spec: GatedDeltaNetSpec, hidden: int) -> Declarations:
        keys, values, heads = spec.key_dim, spec.value_dim, spec.num_value_heads
        for role, rows in ("query", keys), ("key", keys), ("value", values), ("gate", values):
            yield from projection(f"delta.{role}", rows, hidden, group="delta.qkv")
        for role in "beta", "decay":  # one row a head, which sets how fast its state changes: too few to quantise
            yield f"delta.{role}", WeightDef((heads, hidden), group="delta.qkv")
        yield "delta.convolution", WeightDef((2 * keys + values, spec.conv_kernel), torch.float32, random=Normal(0.5))
        yield "delta.decay_rate", WeightDef((heads,), torch.float32, random=Uniform(-1.0, 0.0))  # so no state grows
        yield "delta.decay_bias", WeightDef((heads,), torch.float32)
        yield "delta.norm", norm_weight(spec.value_head_dim)
        yield from output_projection("delta.output", hidden, values)

    @staticmethod
    def cache_spec(spec: GatedDeltaNetSpec, dtype: torch.dtype, cache_dtype: torch.dtype) -> CacheSpec:
        return CacheSpec(CacheKind.RECURRENT, _heads(spec).slot_layout(dtype))

    @staticmethod
    def check_for_kernels(spec: GatedDeltaNetSpec, cache_dtype: torch.dtype) -> None:
        delta.check_for_kernels(_heads(spec))

    @classmethod
    def load(cls, load: "Loader", spec: GatedDeltaNetSpec) -> Self:
        return cls(
            dtype=load.dtype,
            qkv=load.stack("delta.qkv"),
            rule=GatedDelta(
                _heads(spec),
                load.tensor("delta.convolution"),
                load.tensor("delta.decay_rate"),
                load.tensor("delta.decay_bias"),
                load.norm("delta.norm"),
            ),
            output=load.weight("delta.output"),
            output_bias=None,
        )


def _heads(spec: GatedDeltaNetSpec) -> DeltaHeads:
    heads, head_dims = (spec.num_key_heads, spec.num_value_heads), (spec.key_head_dim, spec.value_head_dim)
    return DeltaHeads(*heads, *head_dims, spec.conv_kernel, spec.tiled, spec.sigmoid_gate)
