"""A block between several residual streams, with a hyper-connection in place of its norm."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from warpsmith.checkpoint import LayerSpec, WeightDef
from warpsmith.model.blocks.block import Block, BodyT, Declarations, norm_weight, projection
from warpsmith.model.cache import LayerCache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.hyper import HyperConnection, Streams, mix_streams
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


@dataclass(frozen=True, kw_only=True)
class HyperBlock(Block[BodyT]):
    """streams + gates * body(mix of the streams). As one tensor, a token's streams follow one another."""

    connection: HyperConnection  # its norm is `pre_norm`

    def advance(self, streams: Streams, batch: ForwardBatch, cache: LayerCache) -> Streams:
        """`forward`, with the last sum left to the next block's first launch."""
        x, values, gates = mix_streams(streams, self.connection, self.body.dtype)
        return Streams(values, self.body.forward(x, None, batch, cache, None, 1.0), gates)

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        return self.advance(streams_of(x, self.connection), batch, cache).summed().flatten(1)

    def input_of(self, x: Tensor) -> tuple[Tensor, None]:
        return mix_state(x, self.connection, self.body.dtype), None

    @property
    def bounding_norm(self) -> Norm:
        """The input is a mean of normalised streams, each times gates that are below 1."""
        return Norm(self.pre_norm.weight.view(self.connection.streams, -1).abs().amax(0), self.pre_norm.epsilon)


def streams_of(state: Tensor, connection: HyperConnection) -> Streams:
    return Streams(state.view(len(state), connection.streams, -1))


def mix_state(state: Tensor, connection: HyperConnection, dtype: torch.dtype) -> Tensor:
    """float32 [tokens, streams * hidden] -> `dtype` [tokens, hidden]."""
    return mix_streams(streams_of(state, connection), connection, dtype).x


def input_weights(scope: str, layer: LayerSpec, hidden: int, injects: bool = True) -> Declarations:
    """Declare what stands between the residual stream and a block or the head: a norm, or a hyper-connection."""
    if layer.hyper is None:
        yield f"{scope}_norm", norm_weight(hidden)
        return
    width = layer.hyper.streams * hidden
    yield f"{scope}_norm", norm_weight(width)
    yield from projection(f"{scope}_down", layer.hyper.rank, width)
    yield from projection(f"{scope}_up", width, layer.hyper.rank)
    if injects:
        yield f"{scope}_inject", WeightDef((layer.hyper.streams, width))


def load_connection(load: "Loader", scope: str, norm: Norm, injects: bool = True) -> HyperConnection:
    """Load what `input_weights` declares beside the norm."""
    inject = load.tensor(f"{scope}_inject") if injects else None
    streams = len(norm.weight) // load.model.hidden
    return HyperConnection(streams, norm, load.weight(f"{scope}_down"), load.weight(f"{scope}_up"), inject)
