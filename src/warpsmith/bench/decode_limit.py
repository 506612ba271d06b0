"""The bytes that one decode step must read, from the experts that its tokens really select."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.decoder_weights import bytes_to_read
from warpsmith.checkpoint import ModelSpec
from warpsmith.engine.pages import pages_for
from warpsmith.model import Decoder
from warpsmith.ops.attention import Batch, Span
from warpsmith.ops.embed import embed
from warpsmith.ops.linear import project
from warpsmith.ops.route import route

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
    """The mean over `positions`: every weight but the unselected experts and embeddings, and the KV cache."""
    spec, dtype = decoder.spec, decoder.dtype
    total = bytes_to_read((decoder.layers, decoder.final_norm, decoder.head))
    if decoder.head is not decoder.embedding:
        total += bytes_to_read(decoder.embedding) * batch / spec.vocabulary
    for (index, place), count in distinct.items():
        unselected = 1 - count / spec.layers[index].mixtures[place].experts
        total -= unselected * bytes_to_read(decoder.layers[index].mixtures[place].experts)
    for layer in spec.layers:
        attention = layer.attention
        keys = statistics.fmean(min(at + 1, attention.window or at + 1) for at in positions)
        total += batch * keys * 2 * attention.key_value_heads * attention.width * dtype.itemsize
    return total


def _routing(decoder: Decoder, tokens: list[int]) -> dict[tuple[int, int], Tensor]:
    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    pages = pages_for(len(tokens))
    batch = Batch(integers(range(len(tokens))), integers(range(pages))[None], (Span(0, len(tokens)),))
    x = embed(decoder.embedding, integers(tokens), decoder.spec.embedding_scale)
    ids = {}
    for index, layer in enumerate(decoder.layers):
        cache = layer.new_cache(pages)
        attended = replace(layer, mixtures=()).forward(x, batch, cache)
        for place, mixture in enumerate(layer.mixtures):
            if mixture.router is not None and mixture.routing is not None and mixture.router.shape[0] > 1:
                logits = project(
                    attended,
                    mixture.router,
                    norm=layer.feed_forward_norm,
                    dtype=layer.dtype,
                    out_dtype=x.dtype,
                )
                ids[index, place], _ = route(logits, mixture.routing.top_k)
        x = layer.forward(x, batch, cache)
    return ids
