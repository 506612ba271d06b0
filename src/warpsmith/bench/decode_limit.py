"""The bytes that one decode step must move, from the experts that its tokens really select."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.decoder_weights import bytes_to_read
from warpsmith.checkpoint import AttentionSpec, DeltaSpec, ModelSpec
from warpsmith.engine.pages import pages_for
from warpsmith.model import Decoder, state_bytes, token_bytes
from warpsmith.ops.attention import Batch, Span
from warpsmith.ops.delta import Slots
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project
from warpsmith.ops.route import choose

# For each (layer, mixture) that chooses among experts: its ids, [sequences, positions, top_k].
Choices = dict[tuple[int, int], Tensor]


@torch.inference_mode()
def choices(decoder: Decoder, sequences: Sequence[list[int]], positions: Sequence[int]) -> Choices:
    """Replay finished sequences to see their routing, which a timed step never shows the host."""
    each = [_routing(decoder, tokens) for tokens in sequences]
    return {place: torch.stack([ids[place] for ids in each]).cpu()[:, list(positions)] for place in each[0]}


def distinct_experts(spec: ModelSpec, chosen: Choices, batch: int) -> dict[tuple[int, int], float]:
    """How many experts of each mixture the first `batch` sequences select in a step, on average."""
    return {
        (layer, mixture): statistics.fmean(
            measure.distinct_experts(step, spec.layers[layer].mixtures[mixture].experts)
            for step in ids[:batch].unbind(1)
        )
        for (layer, mixture), ids in chosen.items()
    }


def step_bytes(decoder: Decoder, batch: int, positions: Sequence[int], distinct: dict[tuple[int, int], float]) -> float:
    """The mean over `positions`: every weight but the unselected experts and embeddings, and the KV cache.

    A recurrent state counts twice, since all of it is written back.
    """
    spec = decoder.spec
    total = bytes_to_read((decoder.layers, decoder.final_norm, decoder.head))
    if decoder.head is not decoder.embedding:
        total += bytes_to_read(decoder.embedding) * batch / spec.vocabulary
    for (index, place), count in distinct.items():
        unselected = 1 - count / spec.layers[index].mixtures[place].experts
        total -= unselected * bytes_to_read(decoder.layers[index].mixtures[place].experts)
    for attention in (layer.attention for layer in spec.layers):
        if not isinstance(attention, DeltaSpec):
            window = attention.window if isinstance(attention, AttentionSpec) else None
            keys = statistics.fmean(min(at + 1, window or at + 1) for at in positions)
            total += batch * keys * token_bytes(attention, decoder.cache_dtype)
    return total + 2 * batch * state_bytes(spec, decoder.dtype)


def _routing(decoder: Decoder, tokens: list[int]) -> dict[tuple[int, int], Tensor]:
    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    pages, slots = pages_for(len(tokens)), Slots(integers([0]), integers([0, len(tokens)]))
    batch = Batch(integers(range(len(tokens))), integers(range(pages))[None], (Span(0, len(tokens)),), slots=slots)
    x = embed(decoder.embedding, integers(tokens), decoder.spec.embedding_scale)
    ids = {}
    for index, layer in enumerate(decoder.layers):
        x = layer.attend(x, batch, layer.new_cache(pages, 1, decoder.cache_dtype))
        for place, (mixture, norm) in enumerate(zip(layer.mixtures, layer.mixture_norms, strict=True)):
            if mixture.router is not None and mixture.routing is not None and mixture.router.shape[0] > 1:
                router, bias, own_norm = mixture.router, mixture.router_bias, mixture.router_norm or norm
                logits = project(x, router, bias, norm=own_norm, dtype=layer.dtype, out_dtype=x.dtype)
                ids[index, place], _ = choose(logits, mixture.routing)
        x = layer.feed_forward(x)
    return ids
