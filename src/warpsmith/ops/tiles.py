"""How a product is cut up among blocks, warps and lanes."""

from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div, power_of_two

LOADS_IN_FLIGHT = 16  # of 16 bytes each, a lane: 64 registers

MAX_STAGED = 11520  # activations that fit, in FP32, in the 48 KB of shared memory that any block may have

# These mirror tile_product.cuh.
TILE_ROWS = 4
TILE_RUNS = 8
TILE_TOKENS = 8
PASS_TOKENS = 32


class Tiles(NamedTuple):
    """The constants of `tiles.cuh`."""

    rows: int
    warps_per_row: int
    warps: int
    loads_in_flight: int
    smem_input: bool = False  # whether a warp product's activations go through shared memory
    groups_per_warp: int = 1  # in a warp, for a warp product whose rows are short
    token_tiles: int = PASS_TOKENS // TILE_TOKENS  # of a tile product, in one pass over the weights
    prefetch_next: bool = False  # whether a tile product loads the next batch before it decodes this one
    min_blocks_per_sm: int = 0  # if not 0, the blocks of a warp product that must fit on a multiprocessor

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.warps * self.groups_per_warp // self.warps_per_row * self.rows

    def constants(self) -> dict[str, int]:
        return {name.upper(): value for name, value in self._asdict().items()}


def even_depth(steps: int, most: int) -> int:
    """The depth, up to `most`, that covers `steps` in the fewest batches with the least left over."""
    return ceil_div(steps, ceil_div(steps, max(1, most)))


def warp_tiles(
    gpu: jit.Gpu, height: int, width: int, reader: Reader, *, normed: bool = False, matrices: int = 1
) -> Tiles:
    """For a warp product that reads `height` rows of each of `matrices`.

    With plain weights a lane takes few runs of many rows, which share its activations. With packed ones it takes
    three or more runs of few rows, so that it decodes one while the next arrives.
    """
    warps, runs, packed = 8, width // reader.run, reader.run > 8
    lanes = max(power_of_two(runs / 3, warps * WARP), 16) if packed else WARP * power_of_two(runs / WARP, warps)
    rows = power_of_two(height * lanes / (WARP * (14 if packed else 8) * gpu.num_sms), (4 if packed else 8) // matrices)
    depth = even_depth(ceil_div(runs, lanes), 2 if packed and matrices > 1 else 3)
    staged = normed or (width <= MAX_STAGED and (packed or lanes < warps * WARP))
    return Tiles(rows, ceil_div(lanes, WARP), warps, depth, staged, groups_per_warp=ceil_div(WARP, lanes))
