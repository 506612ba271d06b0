"""The tiles, other than its rule's, that a warp product or a tile product can run in."""

from collections.abc import Callable

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.tiles import LOADS_IN_FLIGHT, MAX_STAGED, TILE_ROWS, TILE_RUNS, Tiles

_WARPS = (4, 8, 12, 16)
_WARP_KNOBS = {
    "rows": (1, 2, 3, 4, 8, 20),
    "warps_per_row": (1, 2, 4, 8, 12),
    "warps": _WARPS,
    "loads_in_flight": (1, 2, 3, 4, 12),
    "smem_input": (False, True),
    "groups_per_warp": (1, 2, 4),
    "min_blocks_per_sm": (0, 2, 3),
}
_WARP_OWN = ("min_blocks_per_sm",)  # it caps the registers, which suits only the tiles that it was timed with
_TILE_KNOBS = {
    "rows": (4, 8, 12, 16, 32),
    "warps_per_row": (1, 2, 4, 8),
    "warps": _WARPS,
    "loads_in_flight": (1, 2, 3, 4),
    "token_tiles": (1, 2, 4),
    "prefetch_next": (False, True),
}
_MAX_WARP_LOADS = 24  # in flight, a lane: more would spill
_MAX_RESIDENT_THREADS = 1024  # which leaves each 64 registers
_MAX_TILE_WEIGHTS = 64  # of one row that a lane decodes at once, likewise


def case_of(reader: Reader, shape: tuple[int, ...], bucket: str) -> str:
    return f"{reader.title} {'x'.join(map(str, shape))} {bucket}"


def tuned_warp_product(
    gpu: jit.Gpu,
    kernel: str,
    case: str,
    rule: Tiles,
    width: int,
    reader: Reader,
    *,
    normed: bool = False,
    matrices: int = 1,
    restaged: bool = False,
) -> Tiles:
    """Activations that are `restaged`, in a second layout, leave less room for the teams' sums."""

    def fits(tiles: Tiles) -> bool:
        rows, lanes = matrices * tiles.rows, tiles.warps_per_row * WARP // tiles.groups_per_warp
        return (
            tiles.warps % tiles.warps_per_row == 0
            and tiles.min_blocks_per_sm * tiles.threads <= _MAX_RESIDENT_THREADS
            and 1 in (tiles.warps_per_row, tiles.groups_per_warp)
            and rows <= min(lanes, WARP)  # each sum ends in a lane of its own
            and rows * tiles.loads_in_flight <= _MAX_WARP_LOADS
            and tiles.loads_in_flight <= ceil_div(width // reader.run, lanes)
            and (width <= MAX_STAGED if tiles.smem_input else not normed)
            and not (restaged and 2 * width <= MAX_STAGED < 2 * width + tiles.threads)
        )

    return jit.tuned(gpu, kernel, case, rule, _WARP_KNOBS, fits, _WARP_OWN)


def tuned_tile_product(
    gpu: jit.Gpu,
    kernel: str,
    case: str,
    rule: Tiles,
    width: int,
    reader: Reader,
    suits: Callable[[Tiles], bool],
    *,
    matrices: int = 1,
) -> Tiles:
    """`suits` says what the kernel around the product asks of them."""

    def fits(tiles: Tiles) -> bool:
        return (
            matrices * tiles.rows // TILE_ROWS * tiles.loads_in_flight <= LOADS_IN_FLIGHT
            and tiles.loads_in_flight * reader.run <= _MAX_TILE_WEIGHTS
            and tiles.warps_per_row * tiles.loads_in_flight <= ceil_div(width // reader.run, TILE_RUNS)
            and suits(tiles)
        )

    return jit.tuned(gpu, kernel, case, rule, _TILE_KNOBS, fits)
