"""The bytes that one decode step must move, from the experts that its tokens really select."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.decoder_weights import bytes_to_read
from warpsmith.checkpoint import ModelSpec
from warpsmith.model import CacheKind, CacheSize, Decoder
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span, pages_for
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
    for cache in decoder.cache_specs:
        pages = statistics.fmean(min(at + 1, cache.window or at + 1) for at in positions) / PAGE_TOKENS
        total += batch * cache.nbytes * (2 if cache.kind is CacheKind.RECURRENT else pages)
    return total


def _routing(decoder: Decoder, tokens: list[int]) -> dict[tuple[int, int], Tensor]:
    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    size = CacheSize(pages_for(len(tokens)), slots=1)
    batch = ForwardBatch.of_spans([Span(0, len(tokens))], integers(range(size.pages))[None], state_slots=integers([0]))
    x = embed(decoder.embedding, integers(tokens), decoder.spec.embedding_scale)
    ids = {}
    for index, (layer, cache) in enumerate(zip(decoder.layers, decoder.cache_specs, strict=True)):
        x = layer.attend(x, batch, cache.allocate(size.count(cache.kind), decoder.device))
        for place, (mixture, norm) in enumerate(zip(layer.mixtures, layer.mixture_norms, strict=True)):
            if mixture.router is not None and mixture.routing is not None and mixture.router.shape[0] > 1:
                router, bias, own_norm = mixture.router, mixture.router_bias, mixture.router_norm or norm
                logits = project(x, router, bias, norm=own_norm, dtype=layer.dtype, out_dtype=x.dtype)
                ids[index, place], _ = choose(logits, mixture.routing)
        x = layer.feed_forward(x)
    return ids
