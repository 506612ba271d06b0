"""N-gram embeddings in plain PyTorch: the specification, and the CPU's back end."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.ngram.layer import Ngrams, NgramShape, NgramState

MIN_SCORE = 1e-6


def hash_ngrams(tokens: Tensor, layer: Ngrams, state: NgramState, batch: ForwardBatch) -> Tensor:
    shape = layer.shape
    ids = tokens.new_zeros(len(tokens), shape.heads)
    for rows, slot, position in _sequences(batch):
        earlier = _earlier(state.tokens[slot], position, shape.ngram_size - 1, shape.boundary)
        ids[rows] = torch.from_numpy(hash_text(torch.cat([earlier, tokens[rows]]).tolist(), shape, layer.hash.tolist()))
    return ids


def hash_text(tokens: Sequence[int], shape: NgramShape, constants: Sequence[int]) -> np.ndarray:
    """int32 [tokens, heads], for all but the first tokens, whose longest n-gram would start before them."""
    multipliers, sizes, offsets = np.split(np.array(constants, np.uint64), [shape.ngram_size, -shape.heads])
    text, first = np.array(tokens, np.int64).astype(np.uint64), shape.ngram_size - 1
    mixed, ended, orders = text[first:] * multipliers[0], np.False_, []
    for age in range(1, shape.ngram_size):
        before = text[first - age : -age]
        ended = ended | (before == shape.boundary)
        mixed = mixed ^ np.where(ended, np.uint64(shape.boundary), before) * multipliers[age]
        orders.append(mixed)
    ids: np.ndarray = np.stack(orders, 1).repeat(shape.heads // first, 1) % sizes + offsets
    return ids.astype(np.int32)


def add_ngrams(
    streams: Tensor, projected: Tensor, tokens: Tensor, layer: Ngrams, state: NgramState, batch: ForwardBatch
) -> Tensor:
    shape = layer.shape

    def norm(x: Tensor, weight: Tensor) -> Tensor:
        return torch.rms_norm(x, [shape.hidden], eps=layer.epsilon) * weight.view(shape.streams, -1)

    keys, value = projected.float().view(len(streams), -1, shape.hidden).split_with_sizes([shape.streams, 1], 1)
    score = (norm(streams, layer.query_norm) * norm(keys, layer.key_norm)).sum(2, keepdim=True) / shape.hidden**0.5
    gated = (score.sign() * score.abs().clamp(min=MIN_SCORE).sqrt()).sigmoid() * value
    output: Tensor = streams + gated
    inputs = norm(gated, layer.conv_norm).flatten(1).to(projected.dtype)
    for rows, slot, position in _sequences(batch):
        known = torch.cat([_earlier(state.conv_state[slot], position, shape.history, 0), inputs[rows]])
        ages = range((shape.conv_kernel - 1) * shape.ngram_size, -1, -shape.ngram_size)
        taps = [known[shape.history - age : len(known) - age] for age in ages]
        convolved = torch.stack([tap * weights for tap, weights in zip(taps, layer.convolution.T, strict=True)]).sum(0)
        output[rows] += functional.silu(convolved).view(-1, shape.streams, shape.hidden)

        known_tokens = torch.cat([_earlier(state.tokens[slot], position, shape.history, 0), tokens[rows]])
        snapshots = [] if batch.snapshots is None else batch.snapshots[rows].tolist()
        copies = [(count, target) for count, target in enumerate(snapshots, 1) if target >= 0]
        for count, target in (*copies, (rows.stop - rows.start, slot)):
            kept = torch.arange(max(count - shape.ring, -shape.history), count)
            for ring, values in (state.tokens, known_tokens), (state.conv_state, known):
                ring[target, (position + kept) % shape.ring] = values[shape.history + kept]
    return output


def _sequences(batch: ForwardBatch) -> Iterator[tuple[slice, int, int]]:
    """Each sequence's rows, its slot, and its first position."""
    assert batch.state_slots is not None
    slots = batch.state_slots.tolist()
    for sequence, rows, span in batch.read_spans():
        yield rows, slots[sequence], span.start


def _earlier(ring: Tensor, position: int, count: int, filler: int) -> Tensor:
    """The `count` entries before `position`, with `filler` for those before the sequence."""
    entries = ring[torch.arange(position - count, position) % len(ring)]
    entries[: max(count - position, 0)] = filler
    return entries
