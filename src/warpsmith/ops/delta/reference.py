"""Gated DeltaNet in plain PyTorch and FP32: the specification, and the CPU's back end."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.delta.layer import LENGTH_EPSILON, DeltaHeads, DeltaState, GatedDelta

CHUNK_TOKENS = 64


def recur(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    assert batch.state_slots is not None
    positions = batch.positions
    output = projected.new_zeros(len(projected), layer.heads.values)
    starts = list(range(len(projected) + 1)) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    snapshots = [] if batch.snapshots is None else batch.snapshots.tolist()
    copies = {row + 1: slot for row, slot in enumerate(snapshots) if slot >= 0}
    for slot, (start, stop) in zip(batch.state_slots.tolist(), itertools.pairwise(starts), strict=True):
        if start == stop or positions[start] < 0:
            continue
        recent, memory = state.recent[slot], state.memory[slot]
        cuts = {*range(start, stop, CHUNK_TOKENS), *(row for row in copies if start < row < stop), stop}
        for first, end in itertools.pairwise(sorted(cuts)):
            output[first:end] = _chunk(projected[first:end], layer, recent, memory, int(positions[first]))
            if end in copies:
                state.recent[copies[end]], state.memory[copies[end]] = recent, memory
    output[starts[-1] :] = output[starts[-1] - 1 : starts[-1]]
    return output


def _chunk(projected: Tensor, layer: GatedDelta, recent: Tensor, memory: Tensor, position: int) -> Tensor:
    """Successive tokens of one sequence, from `position` on."""
    heads = layer.heads
    if position == 0:
        recent.zero_()
        memory.zero_()
    channels, z, b, a = projected.float().split_with_sizes([heads.channels, heads.values, heads.value, heads.value], 1)
    mixed = functional.silu(_convolve(channels, layer.convolution, recent, position))
    queries, keys, values = mixed.split_with_sizes([heads.keys, heads.keys, heads.values], 1)
    recalled = _delta_rule(
        _unit(queries, heads) * heads.key_width**-0.5,
        _unit(keys, heads),
        values.view(len(values), heads.value, -1).transpose(0, 1),
        torch.sigmoid(b).T[:, :, None],
        (layer.decay_rate * functional.softplus(a + layer.decay_bias)).T[:, :, None],
        memory,
    )
    normed = torch.rms_norm(recalled, layer.norm.weight.shape, layer.norm.weight, layer.norm.epsilon)
    return normed.transpose(0, 1).flatten(1) * functional.silu(z)


def _convolve(channels: Tensor, weights: Tensor, recent: Tensor, position: int) -> Tensor:
    count, taps = len(channels), len(recent)
    inputs = torch.cat([recent.roll(-position, 0).float(), channels])
    recent.copy_(inputs[-taps:].roll(position + count, 0))
    return torch.stack([inputs[tap + 1 : tap + 1 + count] * weights[:, tap] for tap in range(taps)]).sum(0)


def _unit(x: Tensor, heads: DeltaHeads) -> Tensor:
    """[tokens, key heads * width] -> [value heads, tokens, width], of unit length."""
    x, group = x.view(len(x), heads.key, -1).transpose(0, 1), heads.value // heads.key
    x = x * (x.square().sum(-1, keepdim=True) + LENGTH_EPSILON).rsqrt()
    return x.repeat(group, 1, 1) if heads.tiled else x.repeat_interleave(group, 0)


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, strengths: Tensor, log_decays: Tensor, memory: Tensor
) -> Tensor:
    """All of a chunk at once; each argument but `memory` is [heads, tokens, width or 1].

    What a token writes depends linearly on what the tokens before it wrote, so the writes solve a triangular system.
    """
    # Summed for each pair of tokens: a difference of two long sums would lose a slow decay that follows a fast one.
    between = log_decays.expand(-1, -1, log_decays.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = log_decays.cumsum(1).exp()
    surprises = strengths * (values - since_start * (keys @ memory.mT))
    overlaps = strengths * between * (keys @ keys.mT)
    writes: Tensor = torch.linalg.solve_triangular(overlaps, surprises, upper=False, unitriangular=True)
    recalled = since_start * (queries @ memory.mT) + (between * (queries @ keys.mT)) @ writes
    memory.mul_(since_start[:, -1:]).baddbmm_(writes.mT * between[:, -1:], keys)
    return recalled
