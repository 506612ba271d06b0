"""The forward pass. The residual stream is FP32; each norm and each addition is fused into a neighbour."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import ModelSpec
from warpsmith.formats import Weight
from warpsmith.model.cache import Cache, CacheSize, CacheSpec, LayerCache, cache_specs
from warpsmith.offload import ExpertPool
from warpsmith.ops.attention import LatentAttention, SelfAttention, attend, attend_latent, needs_spans
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.delta import DeltaState, GatedDelta, recur
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import Stack, project, project_and_score
from warpsmith.ops.linear.folded_router import FoldedRouter
from warpsmith.ops.moe import MoeLayer, feed_forward
from warpsmith.ops.norm import Norm, add_normed, fuses


@dataclass(frozen=True)
class LowRankQuery:
    """The second half of a query's projection."""

    norm: Norm
    up: Weight


@dataclass(frozen=True)
class Sandwich:
    """Gemma's norms after attention, after each of two mixtures and after their sum, and its scale on the stream."""

    attention_norm: Norm
    mixture_norms: tuple[Norm, ...]
    sum_norm: Norm
    scale: float


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Stack  # the rows of all that `attention` takes, in its order
    qkv_bias: Tensor | None
    low_rank_query: LowRankQuery | None
    attention: SelfAttention | LatentAttention | GatedDelta
    output: Weight
    output_bias: Tensor | None
    mixture_norms: tuple[Norm, ...]
    mixtures: tuple[MoeLayer, ...]
    sandwich: Sandwich | None
    residual_scale: float
    dtype: torch.dtype
    joins_shared: bool = False  # whether the second mixture is a shared expert that may run in the first's launches
    folded_router: FoldedRouter | None = None

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        router, scale = self.folded_router, self.residual_scale
        if router is None or not fuses(x) or (gpu := jit.gpu_for(x.device)) is None:
            return self.feed_forward(self.attend(x, batch, cache))
        x, scores = project_and_score(gpu, self._mix(x, batch, cache), self.output, x, scale, router)
        (mixture,), (norm,) = self.mixtures, self.mixture_norms
        return feed_forward(x, mixture, norm=norm, residual=x, scale=scale, dtype=self.dtype, scores=scores)

    def attend(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        dtype, mixed = self.dtype, self._mix(x, batch, cache)
        if self.sandwich is None:
            return project(mixed, self.output, self.output_bias, residual=x, scale=self.residual_scale, dtype=dtype)
        update = project(mixed, self.output, self.output_bias, dtype=dtype, out_dtype=torch.float32)
        return add_normed(x, update, self.sandwich.attention_norm)

    def feed_forward(self, x: Tensor) -> Tensor:
        dtype, branches = self.dtype, zip(self.mixtures, self.mixture_norms, strict=True)
        if sandwich := self.sandwich:
            updates = [feed_forward(x, mixture, norm=norm, dtype=dtype) for mixture, norm in branches]
            normed = tuple(zip(updates, sandwich.mixture_norms, strict=True))
            return add_normed(x, normed, sandwich.sum_norm, sandwich.scale)
        if self.joins_shared:
            (routed, norm), (shared, _) = branches
            return feed_forward(x, routed, shared=shared, norm=norm, residual=x, scale=self.residual_scale, dtype=dtype)
        total = x
        for mixture, norm in branches:
            total = feed_forward(x, mixture, norm=norm, residual=total, scale=self.residual_scale, dtype=dtype)
        return total

    def _mix(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        attention, low_rank, dtype = self.attention, self.low_rank_query, self.dtype
        out_dtype = torch.float32 if low_rank else dtype  # which is what a norm takes
        rows = project(x, self.qkv, self.qkv_bias, norm=self.attention_norm, dtype=dtype, out_dtype=out_dtype)
        if isinstance(attention, SelfAttention):
            return attend(rows, attention, cache[0], cache[1], batch)
        if isinstance(attention, GatedDelta):
            return recur(rows, attention, DeltaState(*cache), batch)
        query, latent = rows.tensor_split([-attention.rank - attention.rope.rotated], dim=1)
        if low_rank:
            query = project(query, low_rank.up, norm=low_rank.norm, dtype=dtype)
        return attend_latent(query, latent, attention, cache[0], batch)


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    dtype: torch.dtype
    cache_dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def pools(self) -> list[ExpertPool]:
        """Of the experts, if they do not all fit on the GPU."""
        return list(dict.fromkeys(own.table.pool for layer in self.layers for own in layer.mixtures if own.table))

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
        """int32 [T] -> float32 [T, hidden], adding the tokens to `cache`. A decode step can be captured."""
        x = embed(self.embedding, tokens, self.spec.embedding_scale)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x = layer.forward(x, batch, layer_cache)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [T, hidden] -> float32 [T, vocabulary]. Apart, since a prefill needs only its last row."""
        cap, dtype = self.spec.logit_cap, self.dtype
        scale = self.spec.logit_scale / (cap or 1.0)
        logits = project(hidden, self.head, norm=self.final_norm, scale=scale, dtype=dtype, out_dtype=torch.float32)
        # Zero times infinity is NaN, so the cap cannot hide an overflow from the sampler.
        return logits if cap is None else logits.tanh().mul_(cap).add_(logits, alpha=0)

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return cache_specs(self.spec, self.dtype, self.cache_dtype)

    def new_cache(self, size: CacheSize) -> Cache:
        return tuple(spec.allocate(size.count(spec.kind), self.device) for spec in self.cache_specs)

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        """Whether some layer prefills a long context slowly unless the host knows its length, as in a graph."""
        mixers = (layer.attention for layer in self.layers)
        return any(not isinstance(mixer, GatedDelta) and needs_spans(gpu, mixer) for mixer in mixers)
