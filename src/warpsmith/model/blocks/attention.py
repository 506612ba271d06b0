"""Multi-head and grouped-query attention, over a paged KV cache."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import AttentionSpec, WeightDef
from warpsmith.model import kv_scales
from warpsmith.model.blocks.block import Declarations, Mixer, norm_weight, output_projection, projection
from warpsmith.model.cache import CacheKind, CacheSpec, LayerCache
from warpsmith.ops.attention import Heads, SelfAttention, append_kv, attend, check_head_dim, needs_spans
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


@dataclass(frozen=True)
class Attention(Mixer):
    OUTPUT = "attention.output"

    qkv_bias: Tensor | None
    attention: SelfAttention

    def mix(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        keys, values = cache
        qkv = project(x, self.qkv, self.qkv_bias, norm=norm, dtype=self.dtype)
        return attend(qkv, self.attention, keys, values, batch)

    def append(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> None:
        keys, values = cache
        append_kv(project(x, self.qkv, self.qkv_bias, norm=norm, dtype=self.dtype), self.attention, keys, values, batch)

    @staticmethod
    def weights(spec: AttentionSpec, hidden: int) -> Declarations:
        queries, keys = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        yield from projection("attention.query", queries * (1 + spec.gated), hidden, spec.qkv_bias, "attention.qkv")
        yield from projection("attention.key", keys, hidden, spec.qkv_bias, "attention.qkv")
        if not spec.keys_as_values:
            yield from projection("attention.value", keys, hidden, spec.qkv_bias, "attention.qkv")
        if spec.qk_norm:
            yield "attention.query_norm", norm_weight(spec.head_dim if spec.qk_norm == "head" else queries)
            yield "attention.key_norm", norm_weight(spec.head_dim if spec.qk_norm == "head" else keys)
        if spec.sinks:
            yield "attention.sinks", WeightDef((spec.num_heads,), torch.float32)
        yield from output_projection("attention.output", hidden, queries, spec.output_bias)

    @staticmethod
    def cache_spec(spec: AttentionSpec, dtype: torch.dtype, cache_dtype: torch.dtype) -> CacheSpec:
        page = (spec.num_kv_heads, PAGE_TOKENS, spec.head_dim), cache_dtype
        return CacheSpec(CacheKind.WINDOWED if spec.window else CacheKind.PAGED, (page, page), spec.window or 0)

    @staticmethod
    def check_for_kernels(spec: AttentionSpec, cache_dtype: torch.dtype) -> None:
        check_head_dim(spec.head_dim, cache_dtype)

    @classmethod
    def load(cls, load: "Loader", spec: AttentionSpec) -> Self:
        return cls(
            dtype=load.dtype,
            qkv=load.stack("attention.qkv"),
            qkv_bias=load.tensor("attention.qkv_bias") if spec.qkv_bias else None,
            attention=SelfAttention(
                Heads(spec.num_heads, spec.num_kv_heads, spec.head_dim, spec.gated, spec.keys_as_values),
                spec.scale,
                load.window_rope if spec.window else load.rope,
                query_norm=load.norm("attention.query_norm") if spec.qk_norm else None,
                key_norm=load.norm("attention.key_norm") if spec.qk_norm else None,
                clip=spec.clip,
                window=spec.window,
                sinks=load.tensor("attention.sinks") if spec.sinks else None,
                value_epsilon=load.model.norm_epsilon if spec.value_norm else None,
            ),
            output=load.weight("attention.output"),
            output_bias=load.tensor("attention.output_bias") if spec.output_bias else None,
        )

    def with_kv_scales(self, norm: Norm) -> Self:
        attention, heads = self.attention, self.attention.heads
        bound = kv_scales.projection_bound(norm, self.qkv, self.qkv_bias)
        keys, values = (part[0].amax(1) for part in heads.split(bound[None, : heads.total * heads.head_dim])[2:])
        if attention.key_norm is not None:
            keys = kv_scales.norm_bound(attention.key_norm).view(-1, heads.head_dim).amax(1).expand_as(keys)
        if attention.value_epsilon is not None:
            values = torch.full_like(values, math.sqrt(heads.head_dim))
        limit = attention.clip or math.inf
        bounds = kv_scales.rotated_bound(keys.clamp(max=limit), attention.rope), values.clamp(max=limit)
        return replace(self, attention=replace(attention, cache_scales=kv_scales.scale_for(torch.stack(bounds))))

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        return needs_spans(gpu, self.attention)
