"""How a product is cut up among blocks, warps and lanes."""

from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader

WARP = 32
LOADS_IN_FLIGHT = 16  # of 16 bytes each, a lane: 64 registers

MOST_STAGED = 11520  # activations that fit, in FP32, in the 48 KB of shared memory that any block may have

# These mirror tile_product.cuh.
TILE_ROWS = 4
TILE_RUNS = 8
PASS_TOKENS = 32


class Tiles(NamedTuple):
    """The constants of `tiles.cuh`."""

    rows: int
    team: int
    warps: int
    depth: int
    staged: bool = False  # whether a warp product's activations go through shared memory

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.warps // self.team * self.rows

    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "TEAM": self.team, "WARPS": self.warps, "DEPTH": self.depth, "STAGED": self.staged}


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(value: float, most: int) -> int:
    """The largest power of two that is at most `value`, kept within 1 and `most`."""
    return 1 << (max(1, min(int(value), most)).bit_length() - 1)


def even_depth(steps: int, most: int) -> int:
    """The depth, up to `most`, that covers `steps` in the fewest batches with the least left over."""
    return ceil_div(steps, ceil_div(steps, max(1, most)))


def warp_tiles(
    gpu: jit.Gpu, height: int, width: int, reader: Reader, *, normed: bool = False, matrices: int = 1
) -> Tiles:
    """For a warp product that reads `height` rows of each of `matrices`. A lane gets few runs of many rows."""
    warps, steps = 8, ceil_div(width // reader.run, WARP)
    team = power_of_two(steps, warps)
    depth = even_depth(ceil_div(steps, team), 3)
    rows = power_of_two(height * team / warps / gpu.multiprocessors, 8 // matrices)
    staged = normed or (width <= MOST_STAGED and (team < warps or reader.run > 8))
    return Tiles(rows, team, warps, depth, staged)
