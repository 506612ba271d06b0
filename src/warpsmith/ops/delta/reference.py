"""Gated DeltaNet in plain PyTorch and FP32: the specification, and the CPU's back end."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.delta.layer import L2_NORM_EPSILON, DeltaHeads, DeltaState, GatedDelta

CHUNK_TOKENS = 64


def gated_delta_rule(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    assert batch.state_slots is not None
    positions = batch.positions
    output = projected.new_zeros(len(projected), layer.heads.values)
    starts = list(range(len(projected) + 1)) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    snapshots = [] if batch.snapshots is None else batch.snapshots.tolist()
    copies = {row + 1: slot for row, slot in enumerate(snapshots) if slot >= 0}
    for slot, (start, stop) in zip(batch.state_slots.tolist(), itertools.pairwise(starts), strict=True):
        if start == stop or positions[start] < 0:
            continue
        conv_state, ssm_state = state.conv_state[slot], state.ssm_state[slot]
        cuts = {*range(start, stop, CHUNK_TOKENS), *(row for row in copies if start < row < stop), stop}
        for first, end in itertools.pairwise(sorted(cuts)):
            output[first:end] = _chunk(projected[first:end], layer, conv_state, ssm_state, int(positions[first]))
            if end in copies:
                state.conv_state[copies[end]], state.ssm_state[copies[end]] = conv_state, ssm_state
    output[starts[-1] :] = output[starts[-1] - 1 : starts[-1]]
    return output


def _chunk(projected: Tensor, layer: GatedDelta, conv_state: Tensor, ssm_state: Tensor, position: int) -> Tensor:
    """Runs the layer on successive tokens of one sequence, from `position` on."""
    heads = layer.heads
    if position == 0:
        conv_state.zero_()
        ssm_state.zero_()
    channels, z, b, a = projected.float().split_with_sizes([heads.channels, heads.values, heads.value, heads.value], 1)
    mixed = functional.silu(_convolve(channels, layer.convolution, conv_state, position))
    queries, keys, values = mixed.split_with_sizes([heads.keys, heads.keys, heads.values], 1)
    output = _delta_rule(
        _l2_norm(queries, heads) * heads.head_dim_k**-0.5,
        _l2_norm(keys, heads),
        values.view(len(values), heads.value, -1).transpose(0, 1),
        torch.sigmoid(b).T[:, :, None],
        (layer.decay_rate * functional.softplus(a + layer.decay_bias)).T[:, :, None],
        ssm_state,
    )
    normed = torch.rms_norm(output, layer.norm.weight.shape, layer.norm.weight, layer.norm.epsilon)
    return normed.transpose(0, 1).flatten(1) * (torch.sigmoid(z) if heads.sigmoid_gate else functional.silu(z))


def _convolve(channels: Tensor, weights: Tensor, conv_state: Tensor, position: int) -> Tensor:
    count, conv_kernel = len(channels), len(conv_state)
    inputs = torch.cat([conv_state.roll(-position, 0).float(), channels])
    conv_state.copy_(inputs[-conv_kernel:].roll(position + count, 0))
    return torch.stack([inputs[tap + 1 : tap + 1 + count] * weights[:, tap] for tap in range(conv_kernel)]).sum(0)


def _l2_norm(x: Tensor, heads: DeltaHeads) -> Tensor:
    """[tokens, key heads * head_dim] -> [value heads, tokens, head_dim], of unit length."""
    x, group = x.view(len(x), heads.key, -1).transpose(0, 1), heads.value // heads.key
    x = x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()
    return x.repeat(group, 1, 1) if heads.tiled else x.repeat_interleave(group, 0)


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor, ssm_state: Tensor
) -> Tensor:
    """Applies the delta rule to a whole chunk. Each argument but `ssm_state` is [heads, tokens, head_dim or 1].

    What a token writes depends linearly on what the tokens before it wrote, so the writes solve a triangular system.
    """
    # Summed for each pair of tokens: a difference of two long sums would lose a slow decay that follows a fast one.
    between = log_decays.expand(-1, -1, log_decays.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = log_decays.cumsum(1).exp()
    deltas = betas * (values - since_start * (keys @ ssm_state.mT))
    overlaps = betas * between * (keys @ keys.mT)
    writes: Tensor = torch.linalg.solve_triangular(overlaps, deltas, upper=False, unitriangular=True)
    output = since_start * (queries @ ssm_state.mT) + (between * (queries @ keys.mT)) @ writes
    ssm_state.mul_(since_start[:, -1:]).baddbmm_(writes.mT * between[:, -1:], keys)
    return output
