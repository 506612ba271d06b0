"""The launch plan of attention for many queries: both products and the softmax in one kernel."""

import functools
import math
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention.call import MAX_ROWS, Call, scales_argument
from warpsmith.ops.attention.fused.tiles import MAX_VALUE_COLUMNS, WARPGROUP_WARPS, Form, Tiles, choose_tiles, shared_bytes

__all__ = ["Tiles", "attend", "choose_tiles"]

MIN_BOX_LINES = 16  # on smaller pages, TMA would take more instructions than plain copies
NO_MAP = (0,) * 16


def attend(gpu: jit.Gpu, call: Call, output: Tensor, lse: Tensor | None, tiles: Tiles | None = None) -> None:
    """Fill `call.results`. The call has been through `arguments.for_kernels`."""
    form, tiles = Form.of(call), tiles or choose_tiles(gpu, call)
    fields, works = _fields(gpu, call, output, lse, tiles)
    scale = call.scale * math.log2(math.e)
    if not tiles.hopper:
        kernel, shared = _kernel(gpu, form, tiles)
        kernel.launch(works, tiles.warps * WARP, fields, scale, shared=shared)
        return

    caches = [x if x.stride(0) else x[:1] for x in (call.k, call.v)]
    box_lines = math.gcd(form.page_size, tiles.keys)
    if box_lines < MIN_BOX_LINES or not all(map(jit.can_map, caches)):
        box_lines = 0
    maps = [gpu.tensor_map(x, 1, 1, box_lines) if box_lines else NO_MAP for x in caches]
    blocks = min(works, gpu.num_sms)
    taken = output.new_zeros(1, dtype=torch.int32) if works > blocks else None
    kernel, shared = _kernel(gpu, form, tiles, box_lines)
    kernel.launch(blocks, (WARPGROUP_WARPS + tiles.warps) * WARP, *maps, fields, scale, taken, shared=shared)


def _fields(gpu: jit.Gpu, call: Call, output: Tensor, lse: Tensor | None, tiles: Tiles) -> tuple[jit.Argument, int]:
    """The `Call` of work.cuh, and how many works it has."""
    (batches, _, queries, _), (pages, cache_heads, _, _) = call.q.shape, call.k.shape
    streams, rows = batches * cache_heads, queries * call.group
    row_tiles = ceil_div(rows, tiles.rows) if call.q_starts is None else rows // tiles.rows + call.sequences + 2
    stream_bytes = call.capacity * (call.k.shape[3] + call.v.shape[3]) * call.k.itemsize
    together = max(1, min(gpu.l2_bytes // 2 // max(stream_bytes, 1), streams))
    fields: tuple[jit.Argument, ...] = (
        *map(_view, (call.q, call.k, call.v, output, lse)),
        (call.sinks, call.kv_starts, call.kv_lengths, call.page_table, call.q_starts),
        *map(scales_argument, (call.q_scale, call.k_scale, call.v_scale)),
        (call.sequences, queries, cache_heads, call.capacity, pages),
        (call.window or MAX_ROWS, 0 if call.causal else MAX_ROWS),
        (streams, together, row_tiles),
    )
    return fields, streams * row_tiles * ceil_div(call.v.shape[3], MAX_VALUE_COLUMNS)


def _view(x: Tensor | None) -> jit.Argument:
    if x is None:
        return None, 0, 0, 0
    return x, x.stride(0), x.stride(1), x.stride(2)


@functools.cache
def _kernel(gpu: jit.Gpu, form: Form, tiles: Tiles, box_lines: int = 0) -> tuple[jit.Kernel, int]:
    macros = {name.upper(): value for name, value in (form._asdict() | tiles._asdict()).items()}
    source = Path(__file__).with_name("hopper_attention.cu" if tiles.hopper else "prefill_attention.cu")
    del macros["HOPPER"]
    shared = shared_bytes(form, tiles)
    return gpu.kernel(source, **macros, BOX_LINES=box_lines, SHARED_BYTES=shared), shared
