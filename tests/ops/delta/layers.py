"""Random Gated DeltaNet layers, batches for them, and what transformers makes of them."""

import itertools

import torch
from torch.nn import functional
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as oracle

from tests.ops.compare import normal
from warpsmith.ops.batch import ForwardBatch, Span
from warpsmith.ops.delta import DeltaState, GatedDelta
from warpsmith.ops.norm import Norm


def random_layer(heads, device="cpu"):
    """Its heads range from remembering hundreds of tokens to forgetting at once.

    Its epsilon is near a head's usual mean square. With a tiny one, a head that forgets gives the sign of query . key,
    which any rounding can flip.
    """
    tables = (
        normal(heads.channels, heads.conv_kernel, deviation=0.5, dtype=torch.float32),
        -torch.logspace(-2.5, 1.2, heads.value),
        normal(heads.value, dtype=torch.float32),
    )
    gain = 1 + normal(heads.head_dim_v, deviation=0.2, dtype=torch.float32)
    return GatedDelta(heads, *(table.to(device) for table in tables), Norm(gain.to(device), 0.1 / heads.head_dim_k**2))


def spoiled_state(layer, slots, dtype):
    full, layout = layer.convolution.new_full, layer.heads.slot_layout(dtype)
    return DeltaState(
        *(full((slots, *shape), torch.nan if kind.is_floating_point else -9, dtype=kind) for shape, kind in layout)
    )


def integers(values, device):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def decode_batch(positions, slots, device="cpu", width=1):
    positions, slots = integers(positions, device), integers(slots, device)
    return ForwardBatch(positions, positions[::width, None], state_slots=slots, width=width)


def packed_batch(runs, device="cpu", snapshots=(), repeats=0):
    """`runs` are (slot, start, count), and `snapshots` are (row, slot)."""
    spans = tuple(Span(start, count) for _, start, count in runs)
    positions = [position for span in spans for position in range(span.start, span.stop)]
    positions += [-1] * repeats
    slots = integers((slot for slot, _, _ in runs), device)
    return ForwardBatch(
        integers(positions, device),
        slots[:, None],
        integers(itertools.accumulate((span.length for span in spans), initial=0), device),
        None if repeats else spans,
        state_slots=slots,
        snapshots=integers((dict(snapshots).get(row, -1) for row in range(len(positions))), device),
    )


def expected(projected, layer, dtype=torch.float32):
    """The output of a whole sequence and its last ssm_state, token by token through transformers' functions."""
    heads, tokens = layer.heads, len(projected)
    channels, z, b, a = projected.cpu().to(dtype).split([heads.channels, heads.values, heads.value, heads.value], 1)
    mixed = oracle.causal_conv1d_fn(channels.T[None], layer.convolution.cpu().to(dtype), activation="silu").mT
    queries, keys, values = mixed.split([heads.keys, heads.keys, heads.values], 2)
    served = [head % heads.key if heads.tiled else head * heads.key // heads.value for head in range(heads.value)]
    output, ssm_state = oracle.torch_recurrent_gated_delta_rule(
        queries.reshape(1, tokens, heads.key, -1)[:, :, served],
        keys.reshape(1, tokens, heads.key, -1)[:, :, served],
        values.reshape(1, tokens, heads.value, -1),
        g=layer.decay_rate.cpu() * functional.softplus(a + layer.decay_bias.cpu())[None],
        beta=b.sigmoid()[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    norm = oracle.Qwen3_5MoeRMSNormGated(heads.head_dim_v, layer.norm.epsilon).requires_grad_(False)
    norm.weight.copy_(layer.norm.weight)
    return norm(output[0], z.view(tokens, heads.value, -1)).flatten(1), ssm_state[0].mT
