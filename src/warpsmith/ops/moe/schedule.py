"""Which of the two schedules runs a layer, and in what tiles. Both follow from shapes alone."""

from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.tiles import (
    LOADS_IN_FLIGHT,
    TILE_ROWS,
    TILE_RUNS,
    Tiles,
    ceil_div,
    even_depth,
    power_of_two,
    warp_tiles,
)

MOST_REPEATS = 1.25  # reads of each distinct expert, up to which L2 absorbs the warp schedule's repeats
MOST_WARP_PAIRS = 512  # more than this, and the tile schedule's grouping costs nothing by comparison
MOST_PAIRS = 1024  # in one launch of the tile schedule
PRODUCTS_BYTES = 64 * 1024  # tile_down's shared memory for them; any supported GPU has that beside its groups


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


def warp_tokens(shape: Shape) -> int:
    """The most tokens for the warp schedule, were the routing uniform."""

    def repeats(tokens: int) -> float:
        distinct = shape.experts * (1 - max(0, 1 - shape.top_k / shape.experts) ** tokens)
        return float(tokens * shape.top_k / distinct)

    tokens = 1
    while repeats(tokens + 1) <= MOST_REPEATS and (tokens + 1) * shape.top_k <= MOST_WARP_PAIRS:
        tokens += 1
    return tokens


def tile_tokens(shape: Shape, down: Tiles) -> int:
    """The most tokens for one launch of the tile schedule."""
    return min(MOST_PAIRS, PRODUCTS_BYTES // pair_bytes(down)) // shape.top_k


def pair_bytes(down: Tiles) -> int:
    return 4 * down.team * down.rows


def warp_gate_up(gpu: jit.Gpu, shape: Shape, reader: Reader, normed: bool) -> Tiles:
    return warp_tiles(gpu, shape.top_k * shape.inner, shape.hidden, reader, normed=normed, matrices=2)


def warp_down(gpu: jit.Gpu, shape: Shape, reader: Reader) -> Tiles:
    return warp_tiles(gpu, shape.hidden, shape.top_k * shape.inner, reader)


def tile_gate_up(gpu: jit.Gpu, shape: Shape, reader: Reader) -> Tiles:
    depth = even_depth(ceil_div(shape.hidden // reader.run, TILE_RUNS), 32 // reader.run)
    return Tiles(rows=2 * TILE_ROWS, team=1, warps=12, depth=depth)


def tile_down(gpu: jit.Gpu, shape: Shape, reader: Reader) -> Tiles:
    """One block a multiprocessor where the rows allow it, and enough experts or parts of them for every warp."""
    warps, lines = 12, ceil_div(shape.inner // reader.run, TILE_RUNS)
    tiles = min(8 if reader.run == 8 else 4, ceil_div(shape.hidden, TILE_ROWS * gpu.multiprocessors))
    depth = even_depth(lines, min(32 // reader.run, LOADS_IN_FLIGHT // tiles))
    team = power_of_two(min(2 * warps / shape.experts, lines / depth), 16)
    return Tiles(tiles * TILE_ROWS, team, warps, depth)
