"""Launches the kernels of a Gated DeltaNet layer: one for decode rows, and two for prefill rows."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.batch import MAX_DRAFTS, PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.delta.layer import L2_NORM_EPSILON, DeltaHeads, DeltaState, GatedDelta

HEAD_DIMS = (32, 64, 128)  # a block holds a head's state in its registers
HEAD_MULTIPLE = 4  # of value heads, which keeps the rows of the projection aligned
STEP_THREADS = 8 * WARP
CHUNK_THREADS = 4 * WARP


class DeltaShape(NamedTuple):
    """What the kernels are compiled for. The layers of a model differ only in their tables, and share one."""

    heads: DeltaHeads
    element: torch.dtype
    epsilon: float

    @property
    def operands_bytes(self) -> int:
        """The size of the kernels' `ChunkOperands`."""
        columns = self.heads.head_dim_v + 3 * self.heads.head_dim_k + 3 * PAGE_TOKENS
        return PAGE_TOKENS * columns * self.element.itemsize + MAX_LOAD_BYTES

    @property
    def scan_bytes(self) -> int:
        """The size of the scan's `SharedStorage`."""
        return self.operands_bytes + PAGE_TOKENS * (self.heads.head_dim_v + 4) * torch.float32.itemsize


def check_for_kernels(heads: DeltaHeads) -> None:
    if heads.head_dim_k not in HEAD_DIMS or heads.head_dim_v not in HEAD_DIMS or heads.value % HEAD_MULTIPLE:
        raise ArgumentError(
            f"recurrent heads are {heads}; on a GPU each head_dim should be one of {HEAD_DIMS}, "
            f"and the value heads a multiple of {HEAD_MULTIPLE}"
        )


def gated_delta_rule(
    gpu: jit.Gpu, projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch
) -> Tensor:
    heads, tokens, sequences = layer.heads, len(projected), len(batch.page_table)
    shape = DeltaShape(heads, projected.dtype, float(layer.norm.epsilon))
    shared = projected, (layer.convolution, layer.decay_rate, layer.decay_bias, layer.norm.weight), tuple(state)
    output = projected.new_empty(tokens, heads.values)
    if batch.cu_seqlens_q is None:
        step_kernel(gpu, shape, batch.width > 1).launch(
            (heads.value, sequences), STEP_THREADS, *shared, batch.positions, batch.state_slots, batch.width, output
        )
        return output

    # In a graph only the device knows the sequences, each of which may start and end inside a chunk.
    chunks = ceil_div(tokens, PAGE_TOKENS) + 2 * sequences if batch.spans is None else sum(map(_chunks, batch.spans))
    operands = projected.new_empty(chunks, heads.value, shape.operands_bytes, dtype=torch.uint8)
    batch_argument = batch.positions, batch.state_slots, batch.cu_seqlens_q, batch.snapshots, sequences
    prepare, scan = prefill_kernels(gpu, shape)
    prepare.launch((chunks, heads.value), CHUNK_THREADS, *shared, batch_argument, operands)
    threads = heads.head_dim_v // 16 * WARP
    scan.launch(
        (heads.value, sequences), threads, *shared, batch_argument, operands, tokens, output, shared=shape.scan_bytes
    )
    return output


@cache
def step_kernel(gpu: jit.Gpu, shape: DeltaShape, drafts: bool) -> jit.Kernel:
    return _kernel(gpu, "delta_step.cu", shape, THREADS=STEP_THREADS, MAX_WIDTH=1 + drafts * MAX_DRAFTS)


@cache
def prefill_kernels(gpu: jit.Gpu, shape: DeltaShape) -> tuple[jit.Kernel, jit.Kernel]:
    chunk = {"CHUNK_TOKENS": PAGE_TOKENS, "OPERANDS_BYTES": shape.operands_bytes}
    return (
        _kernel(gpu, "delta_chunks.cu", shape, **chunk, THREADS=CHUNK_THREADS),
        _kernel(gpu, "delta_scan.cu", shape, **chunk, SHARED_BYTES=shape.scan_bytes),
    )


def _kernel(gpu: jit.Gpu, name: str, shape: DeltaShape, **macros: int) -> jit.Kernel:
    heads = shape.heads
    return gpu.kernel(
        Path(__file__).with_name(name),
        ELEMENT=shape.element,
        KEY_HEADS=heads.key,
        VALUE_HEADS=heads.value,
        HEAD_DIM_K=heads.head_dim_k,
        HEAD_DIM_V=heads.head_dim_v,
        CONV_KERNEL=heads.conv_kernel,
        MAX_DRAFTS=MAX_DRAFTS,
        TILED=heads.tiled,
        SIGMOID_GATE=heads.sigmoid_gate,
        QUERY_SCALE=heads.head_dim_k**-0.5,
        L2_NORM_EPSILON=L2_NORM_EPSILON,
        NORM_EPSILON=shape.epsilon,
        **macros,
    )


def _chunks(span: Span) -> int:
    return ceil_div(span.stop, PAGE_TOKENS) - span.start // PAGE_TOKENS if span.length else 0
