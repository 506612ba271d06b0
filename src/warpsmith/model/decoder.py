"""The forward pass. The residual stream is FP32; each norm and each addition is fused into a neighbour."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.checkpoint import ModelSpec
from warpsmith.formats import Weight
from warpsmith.ops.attention import PAGE_TOKENS, Batch, SelfAttention, attend
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import Stack, project
from warpsmith.ops.moe import Mixture, feed_forward
from warpsmith.ops.norm import Norm


class LayerCache(NamedTuple):
    keys: Tensor  # [pages, key-value heads, PAGE_TOKENS, width]
    values: Tensor


Cache = tuple[LayerCache, ...]


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Stack  # the query, key and value rows, in that order
    qkv_bias: Tensor | None
    attention: SelfAttention
    output: Weight
    output_bias: Tensor | None
    feed_forward_norm: Norm
    mixtures: tuple[Mixture, ...]
    residual_scale: float
    dtype: torch.dtype

    def forward(self, x: Tensor, batch: Batch, cache: LayerCache) -> Tensor:
        dtype, scale = self.dtype, self.residual_scale
        qkv = project(x, self.qkv, self.qkv_bias, norm=self.attention_norm, dtype=dtype)
        attended = attend(qkv, self.attention, cache.keys, cache.values, batch)
        x = project(attended, self.output, self.output_bias, residual=x, scale=scale, dtype=dtype)

        total, norm = x, self.feed_forward_norm
        for mixture in self.mixtures:
            total = feed_forward(x, mixture, norm=norm, residual=total, scale=scale, dtype=dtype)
        return total

    def new_cache(self, pages: int) -> LayerCache:
        heads = self.attention.heads
        shape = (pages, heads.key_value, PAGE_TOKENS, heads.width)
        # Attention ignores the slots past a sequence's end, so they need no clearing.
        keys = torch.empty(shape, dtype=self.dtype, device=self.output.device)
        return LayerCache(keys, torch.empty_like(keys))


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def forward(self, tokens: Tensor, batch: Batch, cache: Cache) -> Tensor:
        """int32 [T] -> float32 [T, hidden], adding the tokens to `cache`. A decode step can be captured."""
        x = embed(self.embedding, tokens, self.spec.embedding_scale)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer.forward(x, batch, layer_cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [T, hidden] -> float32 [T, vocabulary]. Apart, since a prefill needs only its last row."""
        scale = self.spec.logit_scale
        return project(hidden, self.head, norm=self.final_norm, scale=scale, dtype=self.dtype, out_dtype=torch.float32)

    def new_cache(self, pages: int) -> Cache:
        return tuple(layer.new_cache(pages) for layer in self.layers)
