"""How decode attention is cut up among blocks and warps."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.jit.sizes import ceil_div

# These mirror tile.cuh and partial.cuh.
TILE_KEYS = 16
BAND_HEADS = 8  # the kernel pads a block's heads to whole bands,
LINE_VALUES = 64  # and a head to whole lines

SHELVES = 2

_KNOBS = {"warps": (4, 8, 16), "warp_keys": (16, 32, 64), "resident": (1, 2), "solo_keys": (128, 256, 384, 768)}
_TEAM_KNOBS = {"warp_keys": (16, 32, 48), "solo_keys": (96, 192, 384)}


class Shape(NamedTuple):
    query_heads: int
    cache_heads: int
    width: int
    value_width: int
    stored: torch.dtype
    fused: bool  # with the engine's prologue
    latent: bool = False  # the values are the keys' leading columns

    @property
    def group(self) -> int:
        return self.query_heads // self.cache_heads

    @property
    def lines(self) -> int:
        return ceil_div(max(self.width, self.value_width), LINE_VALUES)

    @property
    def team(self) -> int:
        """The warps that share out the columns of a tile. One has the registers for four lines of keys and of values,
        or for three of latents with twice the heads. Beside a prologue of so wide a row, it has room for one."""
        if self.latent:
            return ceil_div(self.lines, 3)
        return 1 if self.lines <= 4 else self.lines

    @property
    def merges(self) -> bool:
        """Whether a context's last block merges its splits. That saves a launch, but needs counters that outlive the
        call, and takes one block too long if rows are very wide."""
        return self.fused and self.team == 1

    @property
    def shelf_bytes(self) -> int:
        """Of a tile of latents in shared memory, for the whole team."""
        return self.team * ceil_div(self.lines, self.team) * LINE_VALUES * TILE_KEYS * self.stored.itemsize

    def head_blocks(self, heads: int) -> int:
        return self.cache_heads * ceil_div(self.group, heads)

    def partial_bytes(self, heads: int) -> int:
        """The size of the kernel's `Partial`: each head's sums, peak and total, in FP32."""
        padded_heads = ceil_div(heads, BAND_HEADS) * BAND_HEADS
        return padded_heads * (ceil_div(self.value_width, LINE_VALUES) * LINE_VALUES + 2) * torch.float32.itemsize

    def case(self, sequences: int) -> str:
        words = [f"{self.query_heads}x{self.cache_heads}x{self.width}"]
        words += [f"values of {self.value_width}"] * (self.value_width != self.width) + ["latent"] * self.latent
        words += ["FP8"] * (self.stored.itemsize == 1) + ["call"] * (not self.fused)
        return " ".join([*words, "one" if sequences == 1 else "few"])


@dataclass(frozen=True)
class Tiles:
    heads: int  # query heads a block
    warps: int  # a block
    warp_keys: int  # that a warp holds in registers: a multiple of 16
    resident: int  # blocks that must fit on a multiprocessor, which caps their registers
    splits: int  # the most blocks that share one context
    solo_keys: int  # a context up to this long is not split
    shelves: int = 0  # tiles of latents in shared memory, in place of `warp_keys`

    def split_keys(self, shape: Shape) -> int:
        """The keys that are worth one more split."""
        if shape.team > 1:
            return 6 * TILE_KEYS  # their rows are a few times the size of the partial result
        return self.warps * (self.warp_keys if shape.merges else TILE_KEYS)


@cache
def choose_tiles(gpu: jit.Gpu, shape: Shape, sequences: int) -> Tiles:
    """As many splits as are resident at once."""
    heads, warps, warp_keys, resident = _team_block(gpu, shape) if shape.team > 1 else _block(gpu, shape)
    solo_keys = 192 if shape.team > 1 else 3 * warps * warp_keys
    if shape.stored.itemsize == 1 and gpu.has_tensor_cores and not shape.latent:
        warp_keys *= 2  # the same bytes in flight
        if shape.lines == 2 and resident == 2:  # widening them needs more registers
            resident, warp_keys = 1, 2 * warp_keys
    blocks = sequences * shape.head_blocks(heads)
    fills = gpu.num_sms // blocks * blocks >= 0.9 * gpu.num_sms
    if not shape.fused and shape.team == 1 and resident == 2 and warp_keys < 64 and fills and gpu.has_tensor_cores:
        resident, warp_keys = 1, 2 * warp_keys  # half as many splits to merge, or none
    splits = min(max(resident * gpu.num_sms // blocks, 1), 32 if shape.merges else 128)
    tiles = Tiles(heads, warps, warp_keys, resident, splits, solo_keys, _shelves(gpu, shape, heads, resident))
    knobs: dict[str, tuple[int, ...]] = dict(_TEAM_KNOBS if shape.team > 1 else _KNOBS)
    if tiles.shelves:
        knobs["shelves"] = 0, SHELVES
    if sequences == 1:  # otherwise the splits follow the batch
        knobs["splits"] = (8, 16, 32) if shape.merges else (16, 32, 64, 128)

    def fits(other: Tiles) -> bool:
        return _fits(gpu, shape, other.heads, other.warps) and other.warps * other.resident <= 16

    return jit.tuned(gpu, "decode_attention", shape.case(sequences), tiles, knobs, fits)


def _block(gpu: jit.Gpu, shape: Shape) -> tuple[int, int, int, int]:
    """Half a multiprocessor's registers where that suffices, so that it can start beside the previous kernel."""
    heads, warps = min(shape.group, BAND_HEADS * (2 if shape.lines <= 2 else 1)), 8  # more would spill their sums
    if not _fits(gpu, shape, heads, warps):
        warps, heads = warps // 2, ceil_div(heads, 2)
    resident = 2 if shape.lines <= 2 and heads <= BAND_HEADS else 1
    return heads, warps, TILE_KEYS * (2 if shape.lines == 1 and resident == 2 else 1), resident


def _team_block(gpu: jit.Gpu, shape: Shape) -> tuple[int, int, int, int]:
    """All the registers that a thread may have, and two tiles in flight."""
    if not shape.latent:
        return min(shape.group, BAND_HEADS), shape.team, 2 * TILE_KEYS, 1
    factor = 2 if gpu.has_tensor_cores else 1  # without them, products take registers of their own
    return min(shape.group, factor * BAND_HEADS), shape.team, factor * TILE_KEYS, 2


def _shelves(gpu: jit.Gpu, shape: Shape, heads: int, resident: int) -> int:
    """For 16-bit latents, where the resident blocks have the room beside their queries and scores."""
    suited = shape.latent and shape.team > 1 and shape.stored.itemsize == 2 and gpu.has_tensor_cores
    room = gpu.shared_bytes // resident - shape.partial_bytes(heads)
    return SHELVES if suited and SHELVES * shape.shelf_bytes <= room else 0


def _fits(gpu: jit.Gpu, shape: Shape, heads: int, warps: int) -> bool:
    staged_bytes = shape.partial_bytes(heads) * shape.lines // ceil_div(shape.value_width, LINE_VALUES)  # at most
    return warps // shape.team * shape.partial_bytes(heads) + staged_bytes <= gpu.shared_bytes
