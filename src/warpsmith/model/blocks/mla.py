"""DeepSeek's multi-head latent attention (MLA), which caches one latent and one RoPE key a token."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import MlaSpec, WeightDef
from warpsmith.formats import Weight
from warpsmith.model import kv_scales
from warpsmith.model.blocks.block import Declarations, Mixer, norm_weight, output_projection, projection
from warpsmith.model.cache import CacheKind, CacheSpec, LayerCache
from warpsmith.ops.attention import LatentAttention, append_latents, attend_latent, check_latent_dims, needs_spans
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


class QueryUp(NamedTuple):
    """The second half of a low-rank projection of the queries."""

    norm: Norm
    weight: Weight


@dataclass(frozen=True)
class Mla(Mixer):
    """The rows of `qkv` are the queries or their low-rank form, then the latent, then the RoPE key."""

    OUTPUT = "mla.output"

    qkv_bias: Tensor | None
    query_up: QueryUp | None
    attention: LatentAttention

    def mix(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        query, latent = self._project(x, norm)
        if up := self.query_up:
            query = project(query, up.weight, norm=up.norm, dtype=self.dtype)
        return attend_latent(query, latent, self.attention, cache[0], batch)

    def append(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> None:
        append_latents(self._project(x, norm)[1], self.attention, cache[0], batch)

    def _project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        """The queries or their low-rank form, and the latents with their RoPE keys."""
        out_dtype = torch.float32 if self.query_up else self.dtype  # which is what a norm takes
        qkv = project(x, self.qkv, self.qkv_bias, norm=norm, dtype=self.dtype, out_dtype=out_dtype)
        return qkv.tensor_split([-self.attention.kv_lora_rank - self.attention.rope.dim], dim=1)

    @staticmethod
    def weights(spec: MlaSpec, hidden: int) -> Declarations:
        if spec.q_lora_rank is None:
            yield from projection("mla.query", _query_rows(spec), hidden, group="mla.qkv")
        else:
            yield from projection("mla.query_down", spec.q_lora_rank, hidden, spec.bias, "mla.qkv")
            yield "mla.query_norm", norm_weight(spec.q_lora_rank)
            yield from projection("mla.query_up", _query_rows(spec), spec.q_lora_rank)
        yield from projection("mla.latent", spec.kv_lora_rank + spec.qk_rope_dim, hidden, spec.bias, "mla.qkv")
        yield "mla.latent_norm", norm_weight(spec.kv_lora_rank)
        # These two are applied head by head, which no reader of a quantised format does.
        yield "mla.key_up", WeightDef((spec.num_heads, spec.kv_lora_rank, spec.qk_nope_dim))
        yield "mla.value_up", WeightDef((spec.num_heads, spec.v_head_dim, spec.kv_lora_rank))
        yield from output_projection("mla.output", hidden, spec.num_heads * spec.v_head_dim, spec.bias)

    @staticmethod
    def cache_spec(spec: MlaSpec, dtype: torch.dtype, cache_dtype: torch.dtype) -> CacheSpec:
        return CacheSpec(CacheKind.PAGED, (((PAGE_TOKENS, spec.kv_lora_rank + spec.qk_rope_dim), cache_dtype),))

    @staticmethod
    def check_for_kernels(spec: MlaSpec, cache_dtype: torch.dtype) -> None:
        check_latent_dims(spec.kv_lora_rank, spec.qk_rope_dim, cache_dtype)

    @classmethod
    def load(cls, load: "Loader", spec: MlaSpec) -> Self:
        qkv, qkv_bias, query_up = load.stack("mla.qkv"), load.tensor("mla.qkv_bias") if spec.bias else None, None
        if spec.q_lora_rank:
            query_up = QueryUp(load.norm("mla.query_norm", spec.norm_epsilon), load.weight("mla.query_up"))
        elif qkv_bias is not None:  # a query that is projected in one step has none
            qkv_bias = torch.nn.functional.pad(qkv_bias, (_query_rows(spec), 0))
        return cls(
            dtype=load.dtype,
            qkv=qkv,
            qkv_bias=qkv_bias,
            query_up=query_up,
            attention=LatentAttention(
                spec.scale,
                load.rope,
                load.norm("mla.latent_norm", spec.norm_epsilon),
                load.tensor("mla.key_up"),
                load.tensor("mla.value_up"),
            ),
            output=load.weight("mla.output"),
            output_bias=load.tensor("mla.output_bias") if spec.bias else None,
        )

    def with_kv_scales(self, norm: Norm) -> Self:
        """The latent's scale moves from its norm into the two matrices that read it, in place."""
        attention, bound = self.attention, kv_scales.projection_bound(norm, self.qkv, self.qkv_bias)
        scale = kv_scales.scale_for(kv_scales.norm_bound(attention.latent_norm).max())
        attention.latent_norm.weight.div_(scale)
        attention.key_up.mul_(scale)
        attention.value_up.mul_(scale)
        rope_key = kv_scales.rotated_bound(bound[-attention.rope.dim :].max(), attention.rope)
        return replace(self, attention=replace(attention, rope_key_scale=float(kv_scales.scale_for(rope_key))))

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        return needs_spans(gpu, self.attention)


def _query_rows(spec: MlaSpec) -> int:
    return spec.num_heads * (spec.qk_nope_dim + spec.qk_rope_dim)
