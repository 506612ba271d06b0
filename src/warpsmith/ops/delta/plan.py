"""The launches of a Gated DeltaNet layer: one for a decode step, and two for packed tokens."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.delta.layer import LENGTH_EPSILON, DeltaHeads, DeltaState, GatedDelta

WIDTHS = (32, 64, 128)  # a block holds a head's memory in its registers
HEAD_MULTIPLE = 4  # of value heads, which keeps the rows of the projection aligned
STEP_THREADS = 8 * WARP
CHUNK_THREADS = 4 * WARP


class Layout(NamedTuple):
    """What the kernels are compiled for. The layers of a model differ only in their tables, and share one."""

    heads: DeltaHeads
    element: torch.dtype
    epsilon: float

    @property
    def packet_bytes(self) -> int:
        """The size of the kernels' `Packet`."""
        columns = self.heads.value_width + 3 * self.heads.key_width + 3 * PAGE_TOKENS
        return PAGE_TOKENS * columns * self.element.itemsize + MAX_LOAD_BYTES

    @property
    def scan_bytes(self) -> int:
        """The size of the scan's `Shared`."""
        return self.packet_bytes + PAGE_TOKENS * (self.heads.value_width + 4) * torch.float32.itemsize


def check_for_kernels(heads: DeltaHeads) -> None:
    if heads.key_width not in WIDTHS or heads.value_width not in WIDTHS or heads.value % HEAD_MULTIPLE:
        raise ArgumentError(
            f"recurrent heads are {heads}; on a GPU each width should be one of {WIDTHS}, "
            f"and the value heads a multiple of {HEAD_MULTIPLE}"
        )


def recur(gpu: jit.Gpu, projected: Tensor, layer: GatedDelta, state: DeltaState, batch: ForwardBatch) -> Tensor:
    heads, tokens, sequences = layer.heads, len(projected), len(batch.page_table)
    layout = Layout(heads, projected.dtype, float(layer.norm.epsilon))
    shared = projected, (layer.convolution, layer.decay_rate, layer.decay_bias, layer.norm.weight), tuple(state)
    output = projected.new_empty(tokens, heads.values)
    if batch.cu_seqlens_q is None:
        step_kernel(gpu, layout).launch(
            (heads.value, tokens), STEP_THREADS, *shared, batch.positions, batch.state_slots, output
        )
        return output

    # In a graph only the device knows the sequences, each of which may start and end inside a chunk.
    chunks = ceil_div(tokens, PAGE_TOKENS) + 2 * sequences if batch.spans is None else sum(map(_chunks, batch.spans))
    packets = projected.new_empty(chunks, heads.value, layout.packet_bytes, dtype=torch.uint8)
    places = batch.positions, batch.state_slots, batch.cu_seqlens_q, batch.snapshots, sequences
    prepare, scan = prefill_kernels(gpu, layout)
    prepare.launch((chunks, heads.value), CHUNK_THREADS, *shared, places, packets)
    threads = heads.value_width // 16 * WARP
    scan.launch((heads.value, sequences), threads, *shared, places, packets, tokens, output, shared=layout.scan_bytes)
    return output


@cache
def step_kernel(gpu: jit.Gpu, layout: Layout) -> jit.Kernel:
    return _kernel(gpu, "delta_step.cu", layout, THREADS=STEP_THREADS)


@cache
def prefill_kernels(gpu: jit.Gpu, layout: Layout) -> tuple[jit.Kernel, jit.Kernel]:
    chunk = {"CHUNK_TOKENS": PAGE_TOKENS, "PACKET_BYTES": layout.packet_bytes}
    return (
        _kernel(gpu, "delta_chunks.cu", layout, **chunk, THREADS=CHUNK_THREADS),
        _kernel(gpu, "delta_scan.cu", layout, **chunk, SHARED_BYTES=layout.scan_bytes),
    )


def _kernel(gpu: jit.Gpu, name: str, layout: Layout, **macros: int) -> jit.Kernel:
    heads = layout.heads
    return gpu.kernel(
        Path(__file__).with_name(name),
        ELEMENT=layout.element,
        KEY_HEADS=heads.key,
        VALUE_HEADS=heads.value,
        KEY_WIDTH=heads.key_width,
        VALUE_WIDTH=heads.value_width,
        TAPS=heads.taps,
        TILED=heads.tiled,
        QUERY_SCALE=heads.key_width**-0.5,
        LENGTH_EPSILON=LENGTH_EPSILON,
        NORM_EPSILON=layout.epsilon,
        **macros,
    )


def _chunks(span: Span) -> int:
    return ceil_div(span.stop, PAGE_TOKENS) - span.start // PAGE_TOKENS if span.length else 0
