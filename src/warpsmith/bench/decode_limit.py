"""The bytes that one decode step must move, from the experts that its tokens really select."""

import statistics
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.decoder_weights import bytes_to_read
from warpsmith.checkpoint import ModelSpec, MoeSpec
from warpsmith.model import CacheKind, CacheSize, Decoder
from warpsmith.model.blocks import Moe
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span, pages_for
from warpsmith.ops.moe import route_tokens

# For each layer that chooses among experts: its ids, [sequences, positions, top_k].
Choices = dict[int, Tensor]


@torch.inference_mode()
def choices(decoder: Decoder, sequences: Sequence[list[int]], positions: Sequence[int]) -> Choices:
    """Replay finished sequences to see their routing, which a timed step never shows the host."""
    each = [_routing(decoder, tokens) for tokens in sequences]
    return {layer: torch.stack([ids[layer] for ids in each]).cpu()[:, list(positions)] for layer in each[0]}


def distinct_experts(spec: ModelSpec, chosen: Choices, batch: int) -> dict[int, float]:
    """How many experts of each layer the first `batch` sequences select in a step, on average."""
    return {
        layer: statistics.fmean(measure.distinct_experts(step, _experts(spec, layer)) for step in ids[:batch].unbind(1))
        for layer, ids in chosen.items()
    }


def step_bytes(decoder: Decoder, batch: int, positions: Sequence[int], distinct: dict[int, float]) -> float:
    """The mean over `positions`: every weight but the unselected experts and embeddings, and the KV cache.

    A recurrent state counts twice, since all of it is written back.
    """
    spec = decoder.spec
    total = bytes_to_read((decoder.layers, decoder.final_norm, decoder.head))
    if decoder.head is not decoder.embedding:
        total += bytes_to_read(decoder.embedding) * batch / spec.vocabulary
    for index, count in distinct.items():
        unselected = 1 - count / _experts(spec, index)
        total -= unselected * bytes_to_read(cast("Moe", decoder.layers[index].ffn.body).routed.experts)
    for cache in decoder.cache_specs:
        pages = statistics.fmean(min(at + 1, cache.window or at + 1) for at in positions) / PAGE_TOKENS
        total += batch * cache.nbytes * (2 if cache.kind is CacheKind.RECURRENT else pages)
    return total


def _experts(spec: ModelSpec, layer: int) -> int:
    return cast("MoeSpec", spec.layers[layer].ffn).experts


def _routing(decoder: Decoder, tokens: list[int]) -> dict[int, Tensor]:
    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    size = CacheSize(pages_for(len(tokens)), slots=1)
    batch = ForwardBatch.of_spans([Span(0, len(tokens))], integers(range(size.pages))[None], state_slots=integers([0]))
    x = decoder.embed(integers(tokens))
    ids = {}
    for index, (layer, spec) in enumerate(zip(decoder.layers, decoder.cache_specs, strict=True)):
        cache = spec.allocate(size.count(spec.kind), decoder.device)
        x = layer.mixer.forward(x, batch, cache)
        if isinstance(moe := layer.ffn.body, Moe):
            ids[index], _ = route_tokens(x, moe.routed, norm=layer.ffn.pre_norm, dtype=moe.dtype)
        x = layer.ffn.forward(x, batch, cache)
    return ids
