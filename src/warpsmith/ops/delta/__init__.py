"""A Gated DeltaNet layer, from its fused input projection to the input of its output projection."""

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.checks import check_activations, check_tensor, kernels_for, packed
from warpsmith.ops.delta import plan, reference
from warpsmith.ops.delta.layer import DeltaHeads, DeltaState, GatedDelta
from warpsmith.ops.delta.plan import check_for_kernels

__all__ = ["DeltaHeads", "DeltaState", "GatedDelta", "check_for_kernels", "recur"]


def recur(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    """Move each sequence's state on by the batch's tokens: [tokens, heads.columns] -> [tokens, heads.values].

    A slot must stand just before its sequence's first token here, unless that is at position 0.

    Decode rows read the batch and the state while the Warpsmith kernel before them still runs. That kernel may write
    `projected`, but neither of those.
    """
    _check(projected, layer, state, batch)
    gpu = kernels_for(projected, projected.dtype)
    if gpu is None:
        return batch.map(lambda rows, part: reference.recur(rows, layer, state, part), projected)
    check_for_kernels(layer.heads)
    if any(tensor.data_ptr() % MAX_LOAD_BYTES for tensor in (*state, layer.convolution, layer.norm.weight)):
        raise ArgumentError(f"the state, the convolution and the gain should be aligned to {MAX_LOAD_BYTES} bytes")
    return batch.map(lambda rows, part: plan.recur(gpu, packed(rows), layer, state, part), projected)


def _check(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> None:
    """Only shapes and layouts: values would wait for the GPU."""
    tokens, sequences, device = len(batch.positions), len(batch.page_table), projected.device
    if batch.state_slots is None:
        raise ArgumentError("batch has no state_slots; a recurrent layer needs them")
    if batch.cu_seqlens_q is None and batch.snapshots is not None:
        raise ArgumentError("batch has snapshots; only a prefill takes them")
    check_activations("projected", projected, (tokens, layer.heads.columns))
    check_tensor("convolution", layer.convolution, layer.convolution.shape, [torch.float32], device)
    recent, memory = layer.heads.state_shapes(len(state.recent))
    tensors = (
        ("recent", state.recent, recent, projected.dtype),
        ("memory", state.memory, memory, torch.float32),
        ("positions", batch.positions, (tokens,), torch.int32),
        ("state_slots", batch.state_slots, (sequences,), torch.int32),
        ("cu_seqlens_q", batch.cu_seqlens_q, (sequences - batch.num_decode + 1,), torch.int32),
        ("snapshots", batch.snapshots, (tokens - batch.num_decode,), torch.int32),
    )
    for name, tensor, shape, dtype in tensors:
        if tensor is not None and not check_tensor(name, tensor, shape, [dtype], device).is_contiguous():
            raise ArgumentError(f"{name} has strides {tensor.stride()}; it should be contiguous")
