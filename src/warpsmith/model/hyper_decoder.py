"""The decoder of a model with several residual streams. Its hidden state is all of them: [tokens, state_width]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from torch import Tensor

from warpsmith.model.blocks import Body
from warpsmith.model.blocks.hyper import HyperBlock, load_connection, mix_state, streams_of
from warpsmith.model.blocks.ngrams import NgramEmbedding
from warpsmith.model.cache import Cache, LayerCache
from warpsmith.model.decoder import Decoder
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.hyper import HyperConnection, Streams

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


class PlacedNgrams(NamedTuple):
    layer: int  # that they come before
    cache: int  # their place in a `Cache`
    embedding: NgramEmbedding


@dataclass(frozen=True, kw_only=True)
class HyperDecoder(Decoder):
    final_connection: HyperConnection  # its norm is `final_norm`
    ngrams: tuple[PlacedNgrams, ...]

    @classmethod
    def extending(cls, decoder: Decoder, load: "Loader") -> Self:
        """Load what such a model has beyond a `Decoder`."""
        layers = decoder.spec.layers
        ngrams = tuple(
            PlacedNgrams(index, cache, NgramEmbedding.load(replace(load, layer=index), layers[index]))
            for cache, index in enumerate((index for index, layer in enumerate(layers) if layer.ngrams), len(layers))
        )
        final = load_connection(load, "final", decoder.final_norm, injects=False)
        return cls(**vars(decoder), final_connection=final, ngrams=ngrams)

    def embed(self, tokens: Tensor) -> Tensor:
        """Every stream starts as the token's embedding."""
        return super().embed(tokens).repeat(1, self.final_connection.streams)

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
        lookups = [(each, each.embedding.look_up(tokens, batch, cache[each.cache])) for each in self.ngrams]
        streams = streams_of(self.embed(tokens), self.final_connection)
        for index, layer in enumerate(self.layers):
            for ngrams, rows in lookups:
                if ngrams.layer == index:
                    streams = Streams(
                        ngrams.embedding.forward(streams.summed(), rows, tokens, batch, cache[ngrams.cache])
                    )
            for block in layer.mixer, layer.ffn:
                streams = cast("HyperBlock[Body]", block).advance(streams, batch, cache[index])
        return streams.summed().flatten(1)

    def expect(self, tokens: Sequence[int], span: Span) -> None:
        for ngrams in self.ngrams:
            ngrams.embedding.expect(tokens, span)

    def head_input(self, hidden: Tensor) -> tuple[Tensor, None]:
        return mix_state(hidden, self.final_connection, self.dtype), None

    def _before_layer(
        self, index: int, x: Tensor, tokens: Tensor, batch: ForwardBatch, cache_at: Callable[[int], LayerCache]
    ) -> Tensor:
        for layer, place, embedding in self.ngrams:
            if layer == index:
                rows = embedding.look_up(tokens, batch, cache := cache_at(place))
                x = embedding.forward(streams_of(x, self.final_connection).values, rows, tokens, batch, cache).flatten(
                    1
                )
        return x
