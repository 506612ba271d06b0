"""A Gated DeltaNet layer, from its fused input projection to the input of its output projection."""

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.ops.attention import Batch
from warpsmith.ops.checks import check_activations, check_tensor, kernels_for, packed
from warpsmith.ops.delta import plan, reference
from warpsmith.ops.delta.layer import DeltaHeads, DeltaState, GatedDelta
from warpsmith.ops.delta.plan import check_for_kernels
from warpsmith.ops.slots import Slots

__all__ = ["DeltaHeads", "DeltaState", "GatedDelta", "Slots", "check_for_kernels", "recur"]


def recur(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: Batch) -> Tensor:
    """Move each sequence's state on by the batch's tokens: [tokens, heads.columns] -> [tokens, heads.values].

    A slot must stand just before its sequence's first token here, unless that is at position 0. In a decode step, a
    negative position marks a padding row, which changes nothing and gives zeros.

    A decode step reads the batch and the state while the Warpsmith kernel before it still runs. That kernel may write
    `projected`, but neither of those.
    """
    slots = _check(projected, layer, state, batch)
    gpu = kernels_for(projected, projected.dtype)
    if gpu is None:
        return reference.recur(projected, layer, state, batch.positions, slots)
    check_for_kernels(layer.heads)
    if any(tensor.data_ptr() % MAX_LOAD_BYTES for tensor in (*state, layer.convolution, layer.norm.weight)):
        raise ArgumentError(f"the state, the convolution and the gain should be aligned to {MAX_LOAD_BYTES} bytes")
    return plan.recur(gpu, packed(projected), layer, state, batch, slots)


def _check(projected: Tensor, layer: GatedDelta, state: DeltaState, batch: Batch) -> Slots:
    """Only shapes and layouts: values would wait for the GPU."""
    slots, tokens, device = batch.slots, len(batch.positions), projected.device
    if slots is None or (slots.starts is None) != (batch.spans is None and not batch.chained):
        raise ArgumentError("batch should have slots, and they should have starts unless it is a plain decode step")
    if slots.starts is None and slots.snapshots is not None:
        raise ArgumentError("slots has snapshots; a plain decode step takes none")
    check_activations("projected", projected, (tokens, layer.heads.columns))
    check_tensor("convolution", layer.convolution, layer.convolution.shape, [torch.float32], device)
    sequences = tokens if slots.starts is None else len(slots.own)
    recent, memory = layer.heads.state_shapes(len(state.recent))
    tensors = (
        ("recent", state.recent, recent, projected.dtype),
        ("memory", state.memory, memory, torch.float32),
        ("positions", batch.positions, (tokens,), torch.int32),
        ("slots.own", slots.own, (sequences,), torch.int32),
        ("slots.starts", slots.starts, (sequences + 1,), torch.int32),
        ("slots.snapshots", slots.snapshots, (tokens,), torch.int32),
    )
    for name, tensor, shape, dtype in tensors:
        if tensor is not None and not check_tensor(name, tensor, shape, [dtype], device).is_contiguous():
            raise ArgumentError(f"{name} has strides {tensor.stride()}; it should be contiguous")
    return slots
