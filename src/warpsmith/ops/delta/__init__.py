"""A Gated DeltaNet layer, from its fused input projection to the input of its output projection."""

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.checks import check_activations, check_tensor, kernels_for, packed
from warpsmith.ops.cpu import cpu_for
from warpsmith.ops.delta import launch, reference, trial
from warpsmith.ops.delta.launch import check_for_kernels
from warpsmith.ops.delta.layer import L2_NORM_EPSILON, DeltaHeads, DeltaState, GatedDelta

__all__ = ["DeltaHeads", "DeltaState", "GatedDelta", "check_for_kernels", "gated_delta_rule"]


def gated_delta_rule(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    """Advances each sequence's state by the batch's tokens: [tokens, heads.columns] -> [tokens, heads.values].

    A slot must stand just before its sequence's first token here, or have logged the drafts up to it. At position 0 it
    may hold anything.

    Decode rows read the batch and the state while the Warpsmith kernel before them still runs. That kernel may write
    `projected`, but neither of those.
    """
    _check(projected, layer, state, batch)
    if (cpu := cpu_for(projected.device, projected.dtype)) and cpu.can_scan(layer.heads):
        return cpu.gated_delta_rule(projected, layer, state, batch, L2_NORM_EPSILON).to(projected.dtype)
    gpu = kernels_for(projected, projected.dtype)
    if gpu is None:
        return batch.map(lambda rows, part: reference.gated_delta_rule(rows, layer, state, part), projected)
    check_for_kernels(layer.heads)
    if any(tensor.data_ptr() % MAX_LOAD_BYTES for tensor in (*state[:3], layer.convolution, layer.norm.weight)):
        raise ArgumentError(f"the state, the convolution and the norm should be aligned to {MAX_LOAD_BYTES} bytes")
    return batch.map(lambda rows, part: _launch(gpu, rows, layer, state, part), projected)


def _launch(gpu: jit.Gpu, projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    """`batch` has only decode rows, or only prefill rows."""
    if not gpu.verified:
        gpu = trial.checked(gpu, layer, projected.dtype, decoding=batch.cu_seqlens_q is None, drafts=batch.width > 1)
    return launch.gated_delta_rule(gpu, packed(projected), layer, state, batch)


def _check(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> None:
    """Checks only shapes and layouts, since reading values would wait for the GPU."""
    tokens, sequences, device = len(batch.positions), len(batch.page_table), projected.device
    if batch.state_slots is None:
        raise ArgumentError("batch has no state_slots; a recurrent layer needs them")
    if batch.cu_seqlens_q is None and batch.snapshots is not None:
        raise ArgumentError("batch has snapshots; only a prefill takes them")
    check_activations("projected", projected, (tokens, layer.heads.columns))
    check_tensor("convolution", layer.convolution, layer.convolution.shape, [torch.float32], device)
    layout = zip(state._fields, state, layer.heads.slot_layout(projected.dtype), strict=True)
    tensors = (
        *((name, tensor, (len(state.conv_state), *shape), dtype) for name, tensor, (shape, dtype) in layout),
        ("positions", batch.positions, (tokens,), torch.int32),
        ("state_slots", batch.state_slots, (sequences,), torch.int32),
        ("cu_seqlens_q", batch.cu_seqlens_q, (sequences - batch.num_decode + 1,), torch.int32),
        ("snapshots", batch.snapshots, (tokens - batch.num_decode,), torch.int32),
    )
    for name, tensor, shape, dtype in tensors:
        if tensor is not None and not check_tensor(name, tensor, shape, [dtype], device).is_contiguous():
            raise ArgumentError(f"{name} has strides {tensor.stride()}; it should be contiguous")
