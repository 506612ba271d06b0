"""How a call is cut up among blocks and warps, and which of the two kernels takes it."""

import functools
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.jit.sizes import ceil_div
from warpsmith.jit.tensor_map import LINE_BYTES
from warpsmith.ops.attention.call import FP8, Call

# These mirror the kernels' headers.
BAND_ROWS = 16
WARPGROUP_WARPS = 4
STAGES = 2
MAX_VALUE_COLUMNS = 256  # of a work: wider values are split between two
HOPPER_SPARE_BYTES = 2048  # for aligning the panels, and for the barriers
RESERVED_BYTES = 1024  # that the driver takes of a multiprocessor's shared memory for each block

SOFTMAX_KNOBS = {"polynomial": (0, 2, 4), "slack": (0, 8)}


class Form(NamedTuple):
    """All that a kernel knows of a call when it is compiled."""

    query: torch.dtype
    cache: torch.dtype
    output: torch.dtype
    key_width: int
    value_width: int
    group: int
    page_size: int  # 0 without a page table

    @staticmethod
    def of(call: Call) -> "Form":
        q, k, v = call[:3]
        page_size = 0 if call.page_table is None else k.shape[2]
        return Form(q.dtype, k.dtype, call.output_type, k.shape[3], v.shape[3], call.group, page_size)


class Tiles(NamedTuple):
    """The polynomial loses on an H100, and the slack gains nothing beyond the noise, so they start off."""

    warps: int  # that multiply
    bands: int  # of 16 rows, a warp
    keys: int  # a tile
    hopper: bool = False
    overlap: bool = False  # whether Hopper's kernel starts products that run during a softmax
    polynomial: int = 0  # the sixteenths of the exponentials that it takes
    slack: int = 0  # if not 0, sums are rescaled only when a row's maximum has grown by this power of two

    @property
    def rows(self) -> int:
        return self.warps * self.bands * BAND_ROWS

    @property
    def warpgroups(self) -> int:
        return self.warps // WARPGROUP_WARPS if self.hopper else 0


def choose_tiles(gpu: jit.Gpu, call: Call) -> Tiles:
    """They do not depend on any length, so that a server stops compiling."""
    return tiles_for(gpu, Form.of(call))


@functools.cache
def tiles_for(gpu: jit.Gpu, form: Form) -> Tiles:
    def fits(tiles: Tiles) -> bool:
        copies_whole_tiles = tiles.hopper or tiles.keys >= 4 * tiles.warps  # a warp copies four rows at a time
        return copies_whole_tiles and _fits_registers(form, tiles) and shared_bytes(form, tiles) <= gpu.shared_bytes

    types = " ".join(str(dtype).removeprefix("torch.") for dtype in (form.query, form.cache))
    case = f"{types} {form.key_width}x{form.value_width}{' paged' if form.page_size else ''}"
    if gpu.hopper:
        shapes = [(12, 128, True), (8, 128, True), (8, 64, True), (8, 128, False)]
        if form.key_width > MAX_VALUE_COLUMNS:  # whose queries take up to 128 KB
            shapes.append((8, 32, True))
        if form.query == FP8:  # the softmax outlasts the products, and a third warpgroup hides it better than overlap
            shapes.insert(1, (12, 128, False))
        if rule := next(filter(fits, (Tiles(warps, 1, keys, True, both) for warps, keys, both in shapes)), None):
            return jit.tuned(gpu, "hopper_attention", case, rule, {"warps": (8, 12), **SOFTMAX_KNOBS}, fits)

    # Eight warps a multiprocessor, in two blocks if they fit, since those drift apart and overlap.
    halves = filter(fits, [Tiles(4, 2, 64), Tiles(4, 2, 32), Tiles(4, 1, 64)])
    twice = [tiles for tiles in halves if 2 * shared_bytes(form, tiles) + RESERVED_BYTES <= gpu.shared_bytes]
    rule = next(filter(fits, [*twice, Tiles(8, 1, 64), Tiles(8, 1, 32), Tiles(4, 1, 32), Tiles(4, 1, 16)]))
    knobs = {"warps": (4, 8), "bands": (1, 2), "keys": (32, 64, 128), **SOFTMAX_KNOBS}
    return jit.tuned(gpu, "prefill_attention", case, rule, knobs, fits)


def shared_bytes(form: Form, tiles: Tiles) -> int:
    def slab(dtype: torch.dtype, lines: int, width: int) -> int:
        return lines * ceil_div(width * dtype.itemsize, LINE_BYTES) * LINE_BYTES

    queries, keys = (slab(form.query, lines, form.key_width) for lines in (tiles.rows, tiles.keys))
    value_width = min(form.value_width, MAX_VALUE_COLUMNS)
    values = slab(form.output, tiles.keys, value_width)
    narrow_keys, narrow_values = (slab(FP8, tiles.keys, width) for width in (form.key_width, value_width))
    if not tiles.hopper:
        return queries + keys + values + (max(narrow_keys, narrow_values) if form.cache == FP8 else 0)
    if form.query == FP8:
        values = slab(FP8, _columns(form, tiles), tiles.keys) + narrow_values
    elif form.cache == FP8:
        values += narrow_keys + narrow_values
    return queries + STAGES * (keys + values) + HOPPER_SPARE_BYTES


def _columns(form: Form, tiles: Tiles) -> int:
    multiple = 64 if tiles.hopper else 16
    return ceil_div(min(form.value_width, MAX_VALUE_COLUMNS), multiple) * multiple


def _fits_registers(form: Form, tiles: Tiles) -> bool:
    """A lane's sums and scores, and the weights of the tile before if they overlap, must leave room for the rest."""
    held = tiles.bands * (_columns(form, tiles) + tiles.keys) // 2
    if not tiles.hopper:
        return held <= (144 if form.query == FP8 else 160 if form.cache == FP8 else 192)  # conversions take their share
    if form.query == FP8 and tiles.keys != LINE_BYTES:  # transposed values have a line of keys
        return False
    weights = tiles.keys * form.query.itemsize // 8 if tiles.overlap else 0
    return held + weights <= (192 if tiles.warpgroups == 2 else 128)
