"""Launches the prefill kernels, which do Q @ K^T, the softmax and P @ V for many queries in one pass."""

import math
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention.params import MAX_ROWS, AttentionParams, AttentionShape, scales_argument
from warpsmith.ops.attention.select import MAX_BLOCK_DIM_V, WARPGROUP_WARPS, PrefillConfig, prefill_shared_bytes

MIN_BOX_ROWS = 16  # on smaller pages, TMA would take more instructions than `cp_async`
NO_TENSOR_MAP = (0,) * 16


def launch(gpu: jit.Gpu, config: PrefillConfig, params: AttentionParams, output: Tensor, lse: Tensor | None) -> None:
    """Fills `params.new_results()`. `params` has been through `for_kernels`."""
    shape = params.shape
    argument, work_tiles = _params_argument(gpu, config, params, shape, output, lse)
    scale = params.scale * math.log2(math.e)
    if not config.hopper:
        kernel, shared = compiled(gpu, config, shape)
        kernel.launch(work_tiles, config.warps * WARP, argument, scale, shared=shared)
        return

    caches = [x if x.stride(0) else x[:1] for x in (params.k, params.v)]
    box_rows = math.gcd(shape.page_size, config.block_n)
    if box_rows < MIN_BOX_ROWS or not all(map(jit.can_map, caches)):
        box_rows = 0
    maps = [gpu.tensor_map(x, 1, 1, box_rows) if box_rows else NO_TENSOR_MAP for x in caches]
    blocks = min(work_tiles, gpu.num_sms)
    tile_counter = output.new_zeros(1, dtype=torch.int32) if work_tiles > blocks else None
    kernel, shared = compiled(gpu, config, shape, box_rows)
    kernel.launch(blocks, (WARPGROUP_WARPS + config.warps) * WARP, *maps, argument, scale, tile_counter, shared=shared)


@cache
def compiled(gpu: jit.Gpu, config: PrefillConfig, shape: AttentionShape, box_rows: int = 0) -> tuple[jit.Kernel, int]:
    """The kernel, and its bytes of shared memory. A TMA box has `box_rows` keys; with 0 there is no TMA."""
    shared = prefill_shared_bytes(shape, config)
    kernel = gpu.kernel(
        Path(__file__).with_name(f"{config.kernel}.cu"),
        QUERY=shape.q_dtype,
        KV_ELEMENT=shape.kv_dtype,
        OUTPUT=shape.output_dtype,
        HEAD_DIM=shape.head_dim,
        HEAD_DIM_V=shape.head_dim_v,
        GROUP=shape.group,
        PAGE_SIZE=shape.page_size,
        WARPS=config.warps,
        M_TILES=config.m_tiles,
        BLOCK_N=config.block_n,
        OVERLAP=config.overlap,
        POLYNOMIAL=config.polynomial,
        RESCALE_THRESHOLD=config.rescale_threshold,
        BOX_ROWS=box_rows,
        SHARED_BYTES=shared,
    )
    return kernel, shared


def _params_argument(
    gpu: jit.Gpu,
    config: PrefillConfig,
    params: AttentionParams,
    shape: AttentionShape,
    output: Tensor,
    lse: Tensor | None,
) -> tuple[jit.Argument, int]:
    """The `AttentionParams` of work_tile.cuh, and how many work tiles it has."""
    batch, _, queries, _ = params.q.shape
    batch_heads, rows = batch * shape.kv_heads, queries * shape.group
    packed = params.cu_seqlens_q is not None
    row_tiles = rows // config.block_m + params.sequences + 2 if packed else ceil_div(rows, config.block_m)
    head_bytes = params.capacity * (shape.head_dim + shape.head_dim_v) * shape.kv_dtype.itemsize
    l2_group = max(1, min(gpu.l2_bytes // 2 // max(head_bytes, 1), batch_heads))
    page_table = None if params.page_table is None else params.page_table.contiguous()
    argument: tuple[jit.Argument, ...] = (
        *map(_view, (params.q, params.k, params.v, output, lse)),
        (params.sinks, params.kv_starts, params.kv_lengths, page_table, params.cu_seqlens_q),
        *map(scales_argument, (params.q_scale, params.k_scale, params.v_scale)),
        (params.sequences, queries, shape.kv_heads, params.capacity, len(params.k)),
        (params.window or MAX_ROWS, 0 if params.causal else MAX_ROWS),
        (batch_heads, l2_group, row_tiles),
    )
    return argument, batch_heads * row_tiles * ceil_div(shape.head_dim_v, MAX_BLOCK_DIM_V)


def _view(x: Tensor | None) -> jit.Argument:
    if x is None:
        return None, 0, 0, 0
    return x, x.stride(0), x.stride(1), x.stride(2)
