"""Launches the decode kernel, which has one query a sequence: for an `AttentionParams`, or with RoPE fused in."""

from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.params import AttentionParams, AttentionShape, scales_argument
from warpsmith.ops.attention.rope import Prologue, prologue_tables
from warpsmith.ops.attention.select import DecodeConfig, DecodeTraits, select
from warpsmith.ops.batch import MAX_DRAFTS, ForwardBatch

HERE = Path(__file__).parent
MERGE_THREADS = 128
PARTIAL_VEC = 4  # the output values that one of them merges
MAX_SEQUENCES = 2**16 - 1  # in one launch: the second dimension of a grid


def launch(gpu: jit.Gpu, config: DecodeConfig, params: AttentionParams, output: Tensor, lse: Tensor | None) -> None:
    """Fills `params.new_results()`. `params` has been through `for_kernels`."""
    if len(params.q) > MAX_SEQUENCES:
        for rows in slice(MAX_SEQUENCES), slice(MAX_SEQUENCES, None):
            launch(gpu, config, _some_sequences(params, rows), output[rows], None if lse is None else lse[rows])
        return
    _launch_strided(gpu, config, DecodeTraits.of(params.shape), params, output, lse)


def launch_sparse(gpu: jit.Gpu, params: AttentionParams, gates: Tensor | None, zeros: Tensor) -> Tensor:
    """The same for a layer of sparse attention, with its output `gates` and its split counters: [tokens, columns]."""
    shape, tokens = params.shape._replace(sparse=True), len(params.q)
    config, traits = select(gpu, shape, tokens), DecodeTraits.of(shape)
    assert isinstance(config, DecodeConfig)
    if traits.head_blocks(config.heads) * tokens > zeros.numel():  # then the GPU is full without splits
        config = config._replace(max_splits=1)
    output = params.q.new_empty(tokens, shape.query_heads * shape.head_dim_v)
    epilogue = gates, *((0, 0) if gates is None else gates.stride()[:2])
    _launch_strided(gpu, config, traits, params, output, None, zeros, epilogue)
    return output


def _launch_strided(
    gpu: jit.Gpu,
    config: DecodeConfig,
    traits: DecodeTraits,
    params: AttentionParams,
    output: Tensor,
    lse: Tensor | None,
    zeros: Tensor | None = None,
    *epilogue: jit.Argument,
) -> None:
    q, k, v, table = params.q, params.k, params.v, params.page_table
    window = min(params.window or params.capacity, params.capacity)
    grid = traits.head_blocks(config.heads), len(q), traits.splits(config, window)
    partials, counters = _split_scratch(q, traits, config, grid, zeros)
    scales = map(scales_argument, (params.q_scale, params.k_scale, params.v_scale))
    compiled(gpu, config, traits.shape).launch(
        grid,
        config.warps * WARP,
        (k, v, table, 0 if table is None else table.stride(0), *scales, params.sinks, output, partials, counters),
        params.capacity,
        window,
        (q, params.kv_starts, params.kv_lengths, len(k), *(x.stride()[:3] for x in (q, k, v)), lse),
        float(params.scale),
        *epilogue,
        shared=traits.shared_bytes(config),
    )
    _merge_splits(gpu, config, traits, partials, counters, output, lse)


def launch_with_rope(
    gpu: jit.Gpu,
    config: DecodeConfig,
    qkv: Tensor,
    attention: SelfAttention,
    keys: Tensor,
    values: Tensor,
    batch: ForwardBatch,
) -> Tensor:
    """Does `rope_and_append`, attention and the output gate in one launch, for decode rows and their drafts."""
    traits, heads = DecodeTraits.of(attention.decode_shape(qkv.dtype, keys.dtype)), attention.heads
    context = min(attention.rope.context, batch.context)
    window = min(attention.window or context, context)
    head_blocks, sequences = traits.head_blocks(config.heads), len(qkv)
    has_counters = head_blocks * sequences <= attention.split_counters.numel()  # or the GPU is full without splits
    grid = head_blocks, sequences, traits.splits(config, window) if has_counters else 1
    partials, counters = _split_scratch(qkv, traits, config, grid, attention.split_counters)
    output = qkv.new_empty(sequences, heads.query * heads.head_dim)
    prologue, sinks, table = Prologue.of(attention, qkv.dtype, keys.dtype), attention.sinks, batch.page_table
    scales = map(scales_argument, (None, *attention.scales_of(keys)))
    options = float(attention.scale), sinks is not None, batch.width > 1
    compiled_with_rope(gpu, config, traits.shape, prologue, *options).launch(
        grid,
        config.warps * WARP,
        (keys, values, table, table.stride(0), *scales, sinks, output, partials, counters),
        context,
        window,
        (qkv, batch.positions, prologue_tables(attention), batch.width, batch.first_key),
        shared=traits.shared_bytes(config),
    )
    _merge_splits(gpu, config, traits, partials, counters, output, None)
    return output


@cache
def compiled(gpu: jit.Gpu, config: DecodeConfig, shape: AttentionShape) -> jit.Kernel:
    return gpu.kernel(
        HERE / "decode_attention.cu", **_macros(config, shape), QUERY=shape.q_dtype, SINKS=not shape.latent
    )


@cache
def compiled_with_rope(
    gpu: jit.Gpu,
    config: DecodeConfig,
    shape: AttentionShape,
    prologue: Prologue,
    scale: float,
    sinks: bool,
    drafts: bool = False,
) -> jit.Kernel:
    macros = _macros(config, shape) | prologue.macros()
    return gpu.kernel(HERE / "decode_attention.cu", **macros, SCALE=scale, SINKS=sinks, MAX_DRAFTS=drafts * MAX_DRAFTS)


def _some_sequences(params: AttentionParams, rows: slice) -> AttentionParams:
    names = "q", "kv_starts", "kv_lengths", *(("k", "v") if params.page_table is None else ("page_table",))
    return params._replace(**{name: x[rows] for name in names if (x := getattr(params, name)) is not None})


def _split_scratch(
    like: Tensor, traits: DecodeTraits, config: DecodeConfig, grid: tuple[int, int, int], zeros: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None]:
    """The kernel's `partials` and `counters`. If the last block merges, the counters are the given `zeros`."""
    head_blocks, sequences, splits = grid
    if splits == 1:
        return None, None
    partials = like.new_empty(sequences, head_blocks, splits, traits.partial_bytes(config.heads), dtype=torch.uint8)
    return partials, zeros if traits.last_block_merges else like.new_empty(sequences, head_blocks, dtype=torch.int32)


def _merge_splits(
    gpu: jit.Gpu,
    config: DecodeConfig,
    traits: DecodeTraits,
    partials: Tensor | None,
    counts: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    if partials is not None and not traits.last_block_merges:
        sequences, head_blocks, splits, size = partials.shape
        grid = head_blocks, sequences, size // (MERGE_THREADS * PARTIAL_VEC * torch.float32.itemsize)
        _merge_kernel(gpu, config.heads, traits.shape).launch(
            grid, MERGE_THREADS, partials, counts, splits, output, lse
        )


@cache
def _merge_kernel(gpu: jit.Gpu, heads: int, shape: AttentionShape) -> jit.Kernel:
    return gpu.kernel(HERE / "merge_splits.cu", **_block_macros(heads, shape), THREADS=MERGE_THREADS)


def _macros(config: DecodeConfig, shape: AttentionShape) -> dict[str, jit.Constant]:
    traits = DecodeTraits.of(shape)
    return _block_macros(config.heads, shape) | {
        "KV_ELEMENT": shape.kv_dtype,
        "HEAD_DIM": shape.head_dim,
        "PAGE_SIZE": shape.page_size,
        "FUSED_ROPE": shape.fused_rope,
        "SPARSE": shape.sparse,
        "LATENT": shape.latent,
        "LAST_BLOCK_MERGES": traits.last_block_merges,
        "WARPS": config.warps,
        "WARPS_PER_ROW": traits.warps_per_row,
        "KEYS_PER_WARP": config.keys_per_warp,
        "KEYS_PER_SPLIT": traits.keys_per_split(config),
        "SPLIT_KV_THRESHOLD": config.split_kv_threshold,
        "MIN_BLOCKS_PER_SM": config.min_blocks_per_sm,
        "SMEM_STAGES": config.smem_stages,
    }


def _block_macros(heads: int, shape: AttentionShape) -> dict[str, jit.Constant]:
    return {
        "ELEMENT": shape.output_dtype,
        "QUERY_HEADS": shape.query_heads,
        "KV_HEADS": shape.kv_heads,
        "BLOCK_HEADS": heads,
        "HEAD_DIM_V": shape.head_dim_v,
        "PARTIAL_BYTES": DecodeTraits.of(shape).partial_bytes(heads),
    }
