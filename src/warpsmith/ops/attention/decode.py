"""The launch plan of decode attention, for the engine's step and for a public call."""

from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention.call import Call, scales_argument
from warpsmith.ops.attention.decode_tiles import Shape, Tiles, choose_tiles
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.prologue import Prologue, tables
from warpsmith.ops.batch import ForwardBatch

HERE = Path(__file__).parent
MERGE_THREADS = 128
CELL_VALUES = 4  # that one of them merges
MAX_SEQUENCES = 2**16 - 1  # in one launch: the second dimension of a grid

NO_TABLES = None, None, None
NO_LAYOUT = None, (0,) * 10


def attend(
    gpu: jit.Gpu,
    qkv: Tensor,
    attention: SelfAttention,
    keys: Tensor,
    values: Tensor,
    batch: ForwardBatch,
    tiles: Tiles | None = None,
    multi_token: bool = False,
) -> Tensor:
    """The engine's decode rows, from the projection. With `multi_token`, several rows may belong to one sequence."""
    heads, sequences = attention.heads, len(qkv)
    shape = Shape(heads.query, heads.key_value, heads.width, heads.width, keys.dtype, fused=True)
    tiles = tiles or choose_tiles(gpu, shape, sequences)
    context = min(attention.rope.context, batch.context)
    window = min(attention.window or context, context)
    # Splits that merge in the kernel count their arrivals under the row's last page, which such rows would share.
    splits = 1 if multi_token and shape.merges else _splits(shape, tiles, window)
    partials, counters = _scratch(qkv, shape, tiles, splits, keys)
    output = qkv.new_empty(sequences, heads.query * heads.width)
    prologue, sinks = Prologue.of(attention, qkv.dtype, keys.dtype), attention.sinks
    _step_kernel(gpu, shape, tiles, prologue, float(attention.scale), sinks is not None).launch(
        (shape.head_blocks(tiles.heads), sequences, splits),
        tiles.warps * WARP,
        qkv,
        tables(attention),
        batch.positions,
        batch.page_table,
        batch.page_table.stride(0),
        context,
        window,
        keys,
        values,
        partials,
        counters,
        output,
        NO_LAYOUT,
        (*map(scales_argument, (None, *attention.scales_of(keys))), sinks, None),
        1.0,
        shared=_shared_bytes(shape, tiles),
        pdl=not multi_token,  # it reads the cache early, and with multi_token the launch before it writes there
    )
    _merge(gpu, shape, tiles, partials, counters, output, None)
    return output


def attend_call(
    gpu: jit.Gpu, call: Call, output: Tensor, lse: Tensor | None, latent: bool = False, tiles: Tiles | None = None
) -> None:
    """Fill `call.results`, for one query a sequence. If `latent`, `call.v` is the leading columns of `call.k`."""
    q, k, v, table = call.q, call.k, call.v, call.page_table
    if len(q) > MAX_SEQUENCES:
        for rows in slice(MAX_SEQUENCES), slice(MAX_SEQUENCES, None):
            attend_call(gpu, _some(call, rows), output[rows], None if lse is None else lse[rows], latent, tiles)
        return
    shape = Shape(q.shape[1], k.shape[1], k.shape[3], v.shape[3], k.dtype, fused=False, latent=latent)
    tiles = tiles or choose_tiles(gpu, shape, len(q))
    window = min(call.window or call.capacity, call.capacity)
    splits = _splits(shape, tiles, window)
    partials, counters = _scratch(q, shape, tiles, splits, k)
    _call_kernel(gpu, shape, tiles, q.dtype, output.dtype, 0 if table is None else k.shape[2]).launch(
        (shape.head_blocks(tiles.heads), len(q), splits),
        tiles.warps * WARP,
        q,
        NO_TABLES,
        call.kv_lengths,
        table,
        0 if table is None else table.stride(0),
        call.capacity,
        window,
        k,
        v,
        partials,
        counters,
        output,
        (call.kv_starts, len(k), *(x.stride()[:3] for x in (q, k, v))),
        (*map(scales_argument, (call.q_scale, call.k_scale, call.v_scale)), call.sinks, lse),
        float(call.scale),
        shared=_shared_bytes(shape, tiles),
    )
    _merge(gpu, shape, tiles, partials, counters, output, lse)


def _some(call: Call, rows: slice) -> Call:
    names = "q", "kv_starts", "kv_lengths", *(("k", "v") if call.page_table is None else ("page_table",))
    return call._replace(**{name: x[rows] for name in names if (x := getattr(call, name)) is not None})


def _splits(shape: Shape, tiles: Tiles, window: int) -> int:
    return min(tiles.splits, ceil_div(window, tiles.split_keys(shape))) if window > tiles.solo_keys else 1


def _shared_bytes(shape: Shape, tiles: Tiles) -> int:
    return max(tiles.warps // shape.team * shape.partial_bytes(tiles.heads), tiles.shelves * shape.shelf_bytes)


def _scratch(x: Tensor, shape: Shape, tiles: Tiles, splits: int, keys: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The partial results and the counters of splits, for a sequence in each row of `x`."""
    if splits == 1:
        return None, None
    blocks = len(x), shape.head_blocks(tiles.heads)
    partials = x.new_empty(*blocks, splits, shape.partial_bytes(tiles.heads), dtype=torch.uint8)
    return partials, _arrivals(keys, blocks[1]) if shape.merges else x.new_empty(blocks, dtype=torch.int32)


def _merge(
    gpu: jit.Gpu,
    shape: Shape,
    tiles: Tiles,
    partials: Tensor | None,
    counts: Tensor | None,
    output: Tensor,
    lse: Tensor | None,
) -> None:
    if partials is not None and not shape.merges:
        sequences, head_blocks, splits, size = partials.shape
        grid = head_blocks, sequences, size // (MERGE_THREADS * CELL_VALUES * torch.float32.itemsize)
        kernel = _merge_kernel(gpu, shape, tiles.heads, output.dtype)
        kernel.launch(grid, MERGE_THREADS, partials, counts, splits, output, lse)


@cache
def _step_kernel(gpu: jit.Gpu, shape: Shape, tiles: Tiles, prologue: Prologue, scale: float, sinks: bool) -> jit.Kernel:
    return _kernel(
        gpu, shape, tiles, prologue.element, **prologue.macros(), QUERY=prologue.element, SCALE=scale, SINKS=sinks
    )


@cache
def _call_kernel(
    gpu: jit.Gpu, shape: Shape, tiles: Tiles, query: torch.dtype, element: torch.dtype, page_tokens: int
) -> jit.Kernel:
    return _kernel(gpu, shape, tiles, element, QUERY=query, PAGE_TOKENS=page_tokens, SCALE=1.0, SINKS=not shape.latent)


def _kernel(gpu: jit.Gpu, shape: Shape, tiles: Tiles, element: torch.dtype, **macros: jit.Constant) -> jit.Kernel:
    macros |= _block_macros(shape, tiles.heads, element)
    macros |= {"STORED": shape.stored, "WIDTH": shape.width}
    return gpu.kernel(
        HERE / "decode_attention.cu",
        **macros,
        FUSED=shape.fused,
        LATENT=shape.latent,
        MERGES=shape.merges,
        WARPS=tiles.warps,
        TEAM=shape.team,
        WARP_KEYS=tiles.warp_keys,
        SOLO_KEYS=tiles.solo_keys,
        SPLIT_KEYS=tiles.split_keys(shape),
        RESIDENT=tiles.resident,
        SHELVES=tiles.shelves,
    )


@cache
def _merge_kernel(gpu: jit.Gpu, shape: Shape, heads: int, element: torch.dtype) -> jit.Kernel:
    return gpu.kernel(HERE / "merge_splits.cu", **_block_macros(shape, heads, element), THREADS=MERGE_THREADS)


def _block_macros(shape: Shape, heads: int, element: torch.dtype) -> dict[str, jit.Constant]:
    return {
        "ELEMENT": element,
        "QUERY_HEADS": shape.query_heads,
        "CACHE_HEADS": shape.cache_heads,
        "BLOCK_HEADS": heads,
        "VALUE_WIDTH": shape.value_width,
        "PARTIAL_BYTES": shape.partial_bytes(heads),
    }


_ARRIVALS: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, int, int], Tensor]] = WeakKeyDictionary()


def _arrivals(keys: Tensor, head_blocks: int) -> Tensor:
    """Counters for each page of a cache. The kernel leaves them at zero, so a graph needs no node to clear
    them, and they live as long as the cache's memory, which any such graph needs too."""
    known = _ARRIVALS.setdefault(keys.untyped_storage(), {})
    key = keys.data_ptr(), len(keys), head_blocks
    if key in known:
        return known[key]
    counters = keys.new_zeros(len(keys), head_blocks, dtype=torch.int32)
    if not (keys.is_cuda and torch.cuda.is_current_stream_capturing()):  # or only that graph zeroes them
        known[key] = counters
    return counters
