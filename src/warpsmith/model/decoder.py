"""The transformer: an embedding, layers of two blocks, and a head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import LayerSpec, ModelSpec, WeightDef, WeightName
from warpsmith.checkpoint.random_weights import EMBEDDING
from warpsmith.formats import Weight
from warpsmith.model.blocks import FFNS, MIXERS, Block, Body, Mixer, Moe
from warpsmith.model.blocks.block import Declarations, norm_weight
from warpsmith.model.blocks.hyper import input_weights
from warpsmith.model.blocks.ngrams import NgramEmbedding
from warpsmith.model.cache import Cache, CacheSize, CacheSpec, LayerCache
from warpsmith.model.cpu_fusion import FusedLayers, fuse_layers
from warpsmith.offload import ExpertPool
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project
from warpsmith.ops.norm import Norm


@dataclass(frozen=True)
class Layer:
    mixer: Block[Mixer]
    ffn: Block[Body]

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        x = self.mixer.forward(x, batch, cache)
        return self.ffn.forward(x, batch, cache)


def run_layers(layers: Sequence[Layer], x: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
    """Pass the residual stream, float32 [tokens, hidden], through layers that each have their part of `cache`."""
    for layer, layer_cache in zip(layers, cache, strict=True):
        x = layer.forward(x, batch, layer_cache)
    return x


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Weight
    dtype: torch.dtype
    cache_dtype: torch.dtype
    suppression: Tensor | None = field(default=None, kw_only=True)  # float32 [vocabulary], added to the logits

    def embed(self, tokens: Tensor) -> Tensor:
        """int32 [tokens] -> float32 [tokens, hidden]."""
        return embed(self.embedding, tokens, self.spec.embedding_scale)

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
        """int32 [tokens] -> float32 [tokens, hidden]. The tokens are added to `cache`. A CUDA graph can capture it."""
        if self.device.type == "cpu" and (fused := self._fused_layers):
            return fused.forward(self.embed(tokens), batch, cache)
        return run_layers(self.layers, self.embed(tokens), batch, cache)

    def expect(self, tokens: Sequence[int], span: Span) -> None:
        """Says that the next pass is likely to prefill this span of a sequence. It changes no result."""

    def trace(self, tokens: Tensor, batch: ForwardBatch, size: CacheSize) -> Iterator[tuple[Block[Body], Tensor]]:
        """Yields each block with the stream that it is about to read. Only one layer's cache exists at a time."""
        x, specs = self.embed(tokens), self.cache_specs

        def cache_at(place: int) -> LayerCache:
            return specs[place].allocate(size.count(specs[place].kind), self.device)

        for index, layer in enumerate(self.layers):
            x, cache = self._before_layer(index, x, tokens, batch, cache_at), cache_at(index)
            for block in layer.mixer, layer.ffn:
                yield block, x
                x = block.forward(x, batch, cache)

    def _before_layer(
        self, index: int, x: Tensor, tokens: Tensor, batch: ForwardBatch, cache_at: Callable[[int], LayerCache]
    ) -> Tensor:
        return x

    def head_input(self, hidden: Tensor) -> tuple[Tensor, Norm | None]:
        return hidden, self.final_norm

    def logits(self, hidden: Tensor) -> Tensor:
        """float32 [rows, hidden] -> float32 [rows, vocabulary]. A prefill needs this only for its last row."""
        cap, dtype = self.spec.logit_cap, self.dtype
        scale = self.spec.logit_scale / (cap or 1.0)
        x, norm = self.head_input(hidden)
        logits = project(x, self.head, norm=norm, scale=scale, dtype=dtype, out_dtype=torch.float32)
        # Zero times infinity is NaN, so the cap cannot hide an overflow from the sampler.
        logits = logits if cap is None else logits.tanh().mul_(cap).add_(logits, alpha=0)
        return logits if self.suppression is None else logits.add_(self.suppression)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def pools(self) -> list[ExpertPool]:
        """The pools of offloaded experts. There are none if all experts fit on the GPU."""
        tables = (layer.ffn.body.routed.table for layer in self.layers if isinstance(layer.ffn.body, Moe))
        return list(dict.fromkeys(table.pool for table in tables if table))

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return cache_specs(self.spec, self.dtype, self.cache_dtype)

    def new_cache(self, size: CacheSize) -> Cache:
        return tuple(spec.allocate(size.count(spec.kind), self.device) for spec in self.cache_specs)

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        """Whether some layer prefills a long context slowly unless the host knows its length, as in a graph."""
        return any(layer.mixer.body.needs_spans(gpu) for layer in self.layers)

    @cached_property
    def _fused_layers(self) -> FusedLayers | None:
        return fuse_layers(self)


# ---- What is known of a model before it is loaded


def cache_specs(model: ModelSpec, dtype: torch.dtype, cache_dtype: torch.dtype) -> tuple[CacheSpec, ...]:
    """What each layer caches, and then any n-gram embeddings. `cache_dtype` is that of cached keys and values."""
    mixers = (MIXERS[type(layer.mixer)].cache_spec(layer.mixer, dtype, cache_dtype) for layer in model.layers)
    return *mixers, *(NgramEmbedding.cache_spec(layer, model.hidden, dtype) for layer in model.layers if layer.ngrams)


def weight_defs(model: ModelSpec) -> dict[WeightName, WeightDef]:
    """Every weight of the model."""
    table = model.vocabulary, model.hidden
    definitions = {WeightName("embedding"): WeightDef(table, quantizable=True, random=EMBEDDING)}
    for index, layer in enumerate(model.layers):
        definitions |= {WeightName(role, index): each for role, each in _layer_weights(layer, model.hidden)}
    final = input_weights("final", model.layers[-1], model.hidden, injects=False)
    definitions |= {WeightName(role): each for role, each in final}
    if not model.tied:
        definitions[WeightName("head")] = WeightDef(table, quantizable=True)
    return definitions


def _layer_weights(spec: LayerSpec, hidden: int) -> Declarations:
    if spec.ngrams:
        yield from NgramEmbedding.weights(spec, hidden)
    yield from input_weights("mixer.pre", spec, hidden)
    yield from MIXERS[type(spec.mixer)].weights(spec.mixer, hidden)
    yield from input_weights("ffn.pre", spec, hidden)
    yield from FFNS[type(spec.ffn)].weights(spec.ffn, hidden)
    if spec.post_norms:
        yield "mixer.post_norm", norm_weight(hidden)
        yield "ffn.post_norm", norm_weight(hidden)
    if spec.stream_scale:
        yield "ffn.stream_scale", WeightDef((1,), torch.float32, random=1.0)
