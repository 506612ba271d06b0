"""The launch plan of a decode step."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention.batch import Batch
from warpsmith.ops.attention.layer import Heads, SelfAttention
from warpsmith.ops.attention.prologue import Prologue, tables
from warpsmith.ops.tiles import WARP, ceil_div

BAND_HEADS = 8  # the kernel pads a block's heads to whole bands,
LINE_VALUES = 64  # and a head to whole lines

_KNOBS = {"warps": (4, 8, 16), "warp_keys": (16, 32, 64), "resident": (1, 2), "solo_keys": (128, 256, 384, 768)}


@dataclass(frozen=True)
class Tiles:
    """How a step is cut up."""

    heads: int  # query heads a block
    warps: int  # a block
    warp_keys: int  # that a warp holds in registers: a multiple of 16
    resident: int  # blocks that must fit on a multiprocessor, which caps their registers
    splits: int  # the most blocks that share one context
    solo_keys: int  # a context up to this long is not split


@cache
def choose_tiles(gpu: jit.Gpu, heads: Heads, sequences: int) -> Tiles:
    """Half a multiprocessor's registers a block where that suffices, so that it can start beside the previous
    kernel, and as many splits as are resident at once."""
    lines = ceil_div(heads.width, LINE_VALUES)
    block_heads = min(heads.group, BAND_HEADS * (2 if lines <= 2 else 1))  # more would spill their sums
    warps = 8
    if (warps + 1) * _partial_bytes(block_heads, heads.width) > gpu.shared_bytes:  # one more bounds the staged rows
        warps, block_heads = warps // 2, ceil_div(block_heads, 2)
    resident = 2 if lines <= 2 and block_heads <= BAND_HEADS else 1
    blocks = sequences * heads.key_value * ceil_div(heads.group, block_heads)
    splits = min(max(resident * gpu.multiprocessors // blocks, 1), 32)  # one block must merge them all
    warp_keys = 32 if lines == 1 and resident == 2 else 16
    tiles = Tiles(block_heads, warps, warp_keys, resident, splits, solo_keys=3 * warps * warp_keys)
    case = f"{heads.query}x{heads.key_value}x{heads.width} {'one' if sequences == 1 else 'few'}"
    knobs = _KNOBS | {"splits": (8, 16, 32)} if sequences == 1 else _KNOBS  # otherwise they follow the batch

    def fits(other: Tiles) -> bool:
        shared = (other.warps + 1) * _partial_bytes(other.heads, heads.width)
        return shared <= gpu.shared_bytes and other.warps * other.resident <= 16

    return jit.tuned(gpu, "decode_attention", case, tiles, knobs, fits)


def attend(
    gpu: jit.Gpu,
    qkv: Tensor,
    attention: SelfAttention,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    tiles: Tiles | None = None,
) -> Tensor:
    heads, sequences = attention.heads, len(qkv)
    tiles = tiles or choose_tiles(gpu, heads, sequences)
    context = min(attention.rope.context, batch.context)
    window = min(attention.window or context, context)
    head_blocks = heads.key_value * ceil_div(heads.group, tiles.heads)
    # Splits meet at a counter of the page that their row writes, and chained rows write the same page.
    splits = 1 if batch.chained else min(tiles.splits, ceil_div(window, tiles.warps * tiles.warp_keys))
    partial_bytes = _partial_bytes(tiles.heads, heads.width)

    partials = arrivals = None
    if splits > 1 and window > tiles.solo_keys:
        partials = qkv.new_empty(sequences, head_blocks, splits, partial_bytes, dtype=torch.uint8)
        arrivals = _arrivals(keys, head_blocks)
    output = qkv.new_empty(sequences, heads.query * heads.width)
    kernel = _kernel(
        gpu,
        Prologue.of(attention, qkv.dtype),
        SCALE=float(attention.scale),
        BLOCK_HEADS=tiles.heads,
        WARPS=tiles.warps,
        WARP_KEYS=tiles.warp_keys,
        SOLO_KEYS=tiles.solo_keys,
        RESIDENT=tiles.resident,
        PARTIAL_BYTES=partial_bytes,
    )
    kernel.launch(
        (head_blocks, sequences, splits),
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
        arrivals,
        output,
        shared=tiles.warps * partial_bytes,
        dependent=not batch.chained,  # it reads the cache early, and the launch before a chain writes there
    )
    return output


@cache
def _kernel(gpu: jit.Gpu, prologue: Prologue, **macros: float) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("decode_attention.cu"), **prologue.macros(), **macros)


def _partial_bytes(heads: int, width: int) -> int:
    """The size of the kernel's `Partial`: each head's sums, peak and total, in FP32."""
    padded_heads = ceil_div(heads, BAND_HEADS) * BAND_HEADS
    return padded_heads * (ceil_div(width, LINE_VALUES) * LINE_VALUES + 2) * torch.float32.itemsize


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
