"""The bytes that one decode step must move, from the experts that its tokens really select."""

import statistics
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from warpsmith import measure
from warpsmith.bench.decoder_weights import bytes_to_read
from warpsmith.checkpoint import GatedDeltaNetSpec, ModelSpec, MoeSpec, SparseAttentionSpec
from warpsmith.model import CacheSize, CacheSpec, Decoder
from warpsmith.model.blocks import Moe
from warpsmith.model.blocks.sparse_attention import index_shape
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
    total = bytes_to_read(decoder)
    if decoder.head is not decoder.embedding:
        total -= bytes_to_read(decoder.embedding) * (1 - batch / spec.vocabulary)
    for index, count in distinct.items():
        unselected = 1 - count / _experts(spec, index)
        total -= unselected * bytes_to_read(cast("Moe", decoder.layers[index].ffn.body).routed.experts)
    for layer, cache in zip(spec.layers, decoder.cache_specs, strict=False):
        total += batch * statistics.fmean(_cache_bytes(layer.mixer, cache, at + 1) for at in positions)
    return total


def _cache_bytes(mixer: object, cache: CacheSpec, length: int) -> float:
    """That a step moves for one sequence in one layer."""
    if isinstance(mixer, GatedDeltaNetSpec):  # without the room for drafts
        ((_, channels), dtype), ssm_state = cache.tensors[:2]
        return 2 * cache._replace(tensors=(((mixer.conv_kernel, channels), dtype), ssm_state)).nbytes
    if not isinstance(mixer, SparseAttentionSpec):
        return cache.nbytes * min(length, cache.window or length) / PAGE_TOKENS
    chosen = min(length, index_shape(mixer).most_keys)
    kv, group_keys = cache.part(slice(2)).nbytes, cache.part(slice(3, 4)).nbytes
    return (kv * chosen + group_keys * (length if chosen < length else 0)) / PAGE_TOKENS


def _experts(spec: ModelSpec, layer: int) -> int:
    return cast("MoeSpec", spec.layers[layer].ffn).experts


def _routing(decoder: Decoder, tokens: list[int]) -> dict[int, Tensor]:
    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=decoder.device)

    size = CacheSize(pages_for(len(tokens)), slots=1)
    batch = ForwardBatch.of_spans([Span(0, len(tokens))], integers(range(size.pages))[None], state_slots=integers([0]))
    ids = {}
    for count, (block, stream) in enumerate(decoder.trace(integers(tokens), batch, size)):
        if isinstance(moe := block.body, Moe):
            x, norm = block.input_of(stream)
            ids[count // 2], _ = route_tokens(x, moe.routed, norm=norm, dtype=moe.dtype)
    return ids
