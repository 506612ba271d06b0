"""Launches the three stages of sparse attention. reference.py has the same functions."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention import decode
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.params import scales_argument
from warpsmith.ops.attention.rope import WARPS, Prologue, prologue_tables
from warpsmith.ops.attention.sparse import reference
from warpsmith.ops.attention.sparse.layer import Chosen, Indexer, IndexShape, SparseCache
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch

HERE = Path(__file__).parent

SCORE_WARPS, SCORE_BLOCKS_PER_SM = 4, 6
MMA_GROUPS = 16
PREFILL_TILE_ROWS = WARP  # that share one read of the groups' keys
TOP_THREADS = {True: 1024, False: 256}  # for decode rows, which are few, and for prefill rows
SCORE_VEC = 4


def stages(
    gpu: jit.Gpu | None,
) -> tuple[Callable[..., tuple[Tensor, Tensor]], Callable[..., Chosen], Callable[..., Tensor]]:
    """The three functions on a GPU, or with None their references."""
    if gpu is None:
        return reference.index_and_append, reference.choose, reference.attend_chosen
    return (
        functools.partial(index_and_append, gpu),
        functools.partial(choose, gpu),
        functools.partial(attend_chosen, gpu),
    )


def index_and_append(
    gpu: jit.Gpu, projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> tuple[Tensor, Tensor]:
    heads, shape, tokens = layer.heads, indexer.shape, len(projected)
    queries = projected.new_empty(tokens, heads.query, heads.head_dim)
    index_queries = projected.new_empty(tokens, shape.heads, shape.head_dim)
    prologue = Prologue.of(layer, projected.dtype, cache.keys.dtype)
    _append_kernel(gpu, prologue, shape, float(indexer.query_norm.epsilon), float(indexer.key_norm.epsilon)).launch(
        (tokens, ceil_div(heads.query + 2 * heads.key_value + shape.heads + 1, WARPS)),
        WARPS * WARP,
        projected,
        prologue_tables(layer),
        (indexer.query_norm.weight, indexer.key_norm.weight),
        _paged(batch),
        tuple(cache),
        queries,
        index_queries,
        *map(scales_argument, layer.scales_of(cache.keys)),
    )
    return queries, index_queries


def choose(
    gpu: jit.Gpu, index_queries: Tensor, shape: IndexShape, cache: SparseCache, batch: ForwardBatch, rows: range
) -> Chosen:
    groups, decoding, dtype = score_columns(shape, batch), batch.cu_seqlens_q is None, index_queries.dtype
    scores = index_queries.new_empty(len(rows), groups, dtype=torch.float32)
    if groups > shape.top_groups:
        tile_rows, key_tiles = batch.width if decoding else PREFILL_TILE_ROWS, 2 if shape.head_dim <= 128 else 1
        tiles, block_groups = ceil_div(len(rows), tile_rows), SCORE_WARPS * key_tiles * MMA_GROUPS
        splits = min(ceil_div(groups, block_groups), ceil_div(SCORE_BLOCKS_PER_SM * gpu.num_sms, tiles))
        _kernel(gpu, "index_scores", shape, dtype, THREADS=SCORE_WARPS * WARP, KEY_TILES=key_tiles).launch(
            (splits, tiles),
            SCORE_WARPS * WARP,
            *(index_queries, cache.group_keys, _paged(batch), rows.start, rows.stop, tile_rows, scores, groups),
        )
    chosen = Chosen(*(batch.positions.new_empty(len(rows), *more) for more in ((shape.top_groups + 1,), (), ())))
    _kernel(gpu, "top_groups", shape, dtype, THREADS=TOP_THREADS[decoding], KV_HEADS=cache.keys.shape[1]).launch(
        len(rows), TOP_THREADS[decoding], scores, groups, _paged(batch), rows.start, batch.first_key, tuple(chosen)
    )
    return chosen


def attend_chosen(
    gpu: jit.Gpu,
    queries: Tensor,
    projected: Tensor,
    layer: SelfAttention,
    shape: IndexShape,
    cache: SparseCache,
    chosen: Chosen,
) -> Tensor:
    gates = layer.heads.split(projected[:, : -shape.columns])[1]
    params = chosen.params(queries, layer, cache, shape.group_size)
    return decode.launch_sparse(gpu, params, gates, layer.split_counters)


def score_columns(shape: IndexShape, batch: ForwardBatch) -> int:
    """Room for the scores of a row's groups."""
    context = max(span.stop for span in batch.spans) if batch.spans else batch.context
    return ceil_div(context, shape.group_size * SCORE_VEC) * SCORE_VEC


def _paged(batch: ForwardBatch) -> jit.Argument:
    """A kernel's `PagedRows`."""
    return batch.rows, batch.page_table, batch.page_table.stride(0), batch.context


def _macros(shape: IndexShape) -> dict[str, jit.Constant]:
    return {f"INDEX_{name.upper()}": size for name, size in shape._asdict().items()} | {"PAGE_SIZE": PAGE_TOKENS}


@functools.cache
def _append_kernel(
    gpu: jit.Gpu, prologue: Prologue, shape: IndexShape, query_epsilon: float, key_epsilon: float
) -> jit.Kernel:
    macros = (
        prologue.macros() | _macros(shape) | {"INDEX_QUERY_EPSILON": query_epsilon, "INDEX_KEY_EPSILON": key_epsilon}
    )
    return gpu.kernel(HERE / "index_and_append.cu", **macros, WARPS=WARPS)


@functools.cache
def _kernel(gpu: jit.Gpu, name: str, shape: IndexShape, dtype: torch.dtype, **constants: int) -> jit.Kernel:
    return gpu.kernel(HERE / f"{name}.cu", ELEMENT=dtype, **_macros(shape), **constants)
