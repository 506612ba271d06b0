"""Gated DeltaNet in plain PyTorch and FP32: the specification."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.delta.layer import L2_NORM_EPSILON, DeltaHeads, DeltaState, GatedDelta

CHUNK_TOKENS = 64


def gated_delta_rule(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    assert batch.state_slots is not None
    positions, decoding = batch.positions.tolist(), batch.cu_seqlens_q is None
    output = projected.new_zeros(len(projected), layer.heads.values)
    starts = range(0, len(projected) + 1, batch.width) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    snapshots = [] if batch.snapshots is None else batch.snapshots.tolist()
    copies = {row + 1: slot for row, slot in enumerate(snapshots) if slot >= 0}
    for slot, (start, stop) in zip(batch.state_slots.tolist(), itertools.pairwise(starts), strict=True):
        if start == (stop := start + sum(position >= 0 for position in positions[start:stop])):
            continue
        own = DeltaState(*(tensor[slot] for tensor in state))
        _resume(own, positions[start])
        cuts = {*range(start, stop, CHUNK_TOKENS), *(row for row in copies if start < row < stop), stop}
        for first, end in itertools.pairwise(sorted(cuts)):
            output[first:end], updates = _chunk(projected[first:end], layer, own, positions[first])
            certain = 1 if decoding else end - first
            _apply(own.ssm_state, updates[:, :certain])
            own.lengths.fill_(positions[first] + certain)
            own.log[:, : end - first - certain, : updates.shape[2]] = updates[:, certain:]
            if end in copies:
                for tensor, copied in zip(state, own, strict=True):
                    tensor[copies[end]] = copied
    output[starts[-1] :] = output[starts[-1] - 1 : starts[-1]]
    return output


def _resume(state: DeltaState, position: int) -> None:
    """Brings one slot to `position`."""
    if position == 0:
        state.conv_state.zero_()
        state.ssm_state.zero_()
    elif (accepted := position - int(state.lengths[0])) > 0:
        _apply(state.ssm_state, state.log[:, :accepted])


def _apply(ssm_state: Tensor, updates: Tensor) -> None:
    """S = decay * S + outer(u, key) for each token in turn. `updates` is [heads, tokens, ...], as in the log."""
    _, head_dim_v, head_dim_k = ssm_state.shape
    keys, u, rest = updates.tensor_split([head_dim_k, head_dim_k + head_dim_v], 2)
    until_end = functional.pad(rest[..., :1], (0, 0, 0, 1), value=1).flip(1).cumprod(1).flip(1)
    ssm_state.mul_(until_end[:, :1]).baddbmm_((u * until_end[:, 1:]).mT, keys)


def _chunk(projected: Tensor, layer: GatedDelta, state: DeltaState, position: int) -> tuple[Tensor, Tensor]:
    """The outputs of successive tokens of one sequence, from `position` on, and their updates to `ssm_state`."""
    heads = layer.heads
    channels, z, b, a = projected.float().split_with_sizes([heads.channels, heads.values, heads.value, heads.value], 1)
    mixed = functional.silu(_convolve(channels, layer.convolution, state.conv_state, position))
    queries, keys, values = mixed.split_with_sizes([heads.keys, heads.keys, heads.values], 1)
    output, updates = _delta_rule(
        _l2_norm(queries, heads) * heads.head_dim_k**-0.5,
        _l2_norm(keys, heads),
        values.view(len(values), heads.value, -1).transpose(0, 1),
        torch.sigmoid(b).T[:, :, None],
        (layer.decay_rate * functional.softplus(a + layer.decay_bias)).T[:, :, None],
        state.ssm_state,
    )
    normed = torch.rms_norm(output, layer.norm.weight.shape, layer.norm.weight, layer.norm.epsilon)
    gate = torch.sigmoid(z) if heads.sigmoid_gate else functional.silu(z)
    return normed.transpose(0, 1).flatten(1) * gate, updates


def _convolve(channels: Tensor, weights: Tensor, conv_state: Tensor, position: int) -> Tensor:
    count, ring, taps = len(channels), len(conv_state), weights.shape[1]
    inputs = torch.cat([conv_state.roll(-position, 0).float(), channels])
    conv_state.copy_(inputs[-ring:].roll(position + count, 0))
    inputs = inputs[ring + 1 - taps :]
    return torch.stack([inputs[tap : tap + count] * weights[:, tap] for tap in range(taps)]).sum(0)


def _l2_norm(x: Tensor, heads: DeltaHeads) -> Tensor:
    """[tokens, key heads * head_dim] -> [value heads, tokens, head_dim], of unit length."""
    x, group = x.view(len(x), heads.key, -1).transpose(0, 1), heads.value // heads.key
    x = x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()
    return x.repeat(group, 1, 1) if heads.tiled else x.repeat_interleave(group, 0)


def _delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, betas: Tensor, log_decays: Tensor, ssm_state: Tensor
) -> tuple[Tensor, Tensor]:
    """A chunk's outputs and updates. Each argument but `ssm_state` is [heads, tokens, head_dim or 1].

    What a token writes depends linearly on what the tokens before it wrote, so the writes solve a triangular system.
    """
    # Summed for each pair of tokens: a difference of two long sums would lose a slow decay that follows a fast one.
    between = log_decays.expand(-1, -1, log_decays.shape[1]).tril(-1).cumsum(1).exp().tril()
    since_start = log_decays.cumsum(1).exp()
    deltas = betas * (values - since_start * (keys @ ssm_state.mT))
    overlaps = betas * between * (keys @ keys.mT)
    writes: Tensor = torch.linalg.solve_triangular(overlaps, deltas, upper=False, unitriangular=True)
    output = since_start * (queries @ ssm_state.mT) + (between * (queries @ keys.mT)) @ writes
    return output, torch.cat([keys, writes, log_decays.exp()], 2)
