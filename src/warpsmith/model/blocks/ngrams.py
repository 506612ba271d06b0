"""Embeddings of the n-grams that end at each token, which are gated into the residual streams before a layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from warpsmith.checkpoint import LayerSpec, WeightDef, WeightName
from warpsmith.checkpoint.load_plan import Normal
from warpsmith.checkpoint.ngram_table import shards_of
from warpsmith.model.blocks.block import Declarations, norm_weight, projection
from warpsmith.model.cache import CacheKind, CacheSpec, LayerCache
from warpsmith.model.host_table import HostTable, Lookup, open_table
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.linear import Stack, project
from warpsmith.ops.ngram import Ngrams, NgramShape, NgramState, add_ngrams, hash_ngrams
from warpsmith.ops.ngram.reference import hash_text

if TYPE_CHECKING:
    from warpsmith.model.load import Loader

_NORMS = "ngrams.query_norm", "ngrams.key_norm", "ngrams.conv_norm"


@dataclass(frozen=True)
class NgramEmbedding:
    """The rows of `key_value` are a key for each stream, and then the value."""

    dtype: torch.dtype
    table: HostTable
    key_value: Stack
    ngrams: Ngrams
    constants: list[int]  # the host's copy of `ngrams.hash`

    def look_up(self, tokens: Tensor, batch: ForwardBatch, cache: LayerCache) -> Lookup:
        """Starts to fetch the tokens' rows of the table. It needs no stream, so it can come before the first layer."""
        return self.table.look_up(hash_ngrams(tokens, self.ngrams, NgramState(*cache), batch).flatten())

    def expect(self, tokens: Sequence[int], span: Span) -> None:
        """As `Decoder.expect`."""
        shape = self.ngrams.shape
        if span.start >= (earlier := shape.ngram_size - 1):
            self.table.expect(lambda: hash_text(tokens[span.start - earlier : span.stop], shape, self.constants))

    def forward(self, streams: Tensor, rows: Lookup, tokens: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        """The streams are float32 [tokens, streams, hidden]."""
        projected = project(rows().view(len(tokens), -1), self.key_value, dtype=self.dtype)
        return add_ngrams(streams, projected, tokens, self.ngrams, NgramState(*cache), batch)

    @staticmethod
    def weights(layer: LayerSpec, hidden: int) -> Declarations:
        assert layer.ngrams is not None
        spec, shape = layer.ngrams, _shape(layer, hidden)
        width, embedded = shape.streams * hidden, shape.heads * spec.head_dim
        yield "ngrams.table", WeightDef((spec.rows, spec.head_dim), on_host=True)
        yield from projection("ngrams.key", width, embedded, group="ngrams.key_value")
        yield from projection("ngrams.value", hidden, embedded, group="ngrams.key_value")
        yield from ((role, norm_weight(width)) for role in _NORMS)
        yield "ngrams.convolution", WeightDef((width, spec.conv_kernel), torch.float32, random=Normal(0.05))

    @staticmethod
    def cache_spec(layer: LayerSpec, hidden: int, dtype: torch.dtype) -> CacheSpec:
        shape = _shape(layer, hidden)
        rings = ((shape.ring,), torch.int32), ((shape.ring, shape.streams * hidden), dtype)
        return CacheSpec(CacheKind.RECURRENT, rings)

    @classmethod
    def load(cls, load: "Loader", layer: LayerSpec) -> Self:
        """It should come after any offloaded experts, which need the host's memory more."""
        assert layer.ngrams is not None
        spec, convolution = layer.ngrams, load.tensor("ngrams.convolution")
        constants = [*spec.multipliers, *spec.head_sizes, *spec.head_offsets]
        query, key, conv = map(load.tensor, _NORMS)
        shape, epsilon = _shape(layer, load.model.hidden), load.model.norm_epsilon
        shards = shards_of(load.plan.sources[WeightName("ngrams.table", load.layer)], spec)
        table = open_table(shards, load.dtype, convolution.device)
        ngrams = Ngrams(
            shape, torch.tensor(constants, device=convolution.device), query, key, conv, convolution, epsilon
        )
        return cls(load.dtype, table, load.stack("ngrams.key_value"), ngrams, constants)


def _shape(layer: LayerSpec, hidden: int) -> NgramShape:
    assert layer.ngrams is not None
    assert layer.hyper is not None
    spec = layer.ngrams
    sizes = len(spec.multipliers), len(spec.head_sizes), spec.conv_kernel
    return NgramShape(layer.hyper.streams, hidden, *sizes, spec.boundary)
