"""The tiles of a dense product."""

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.tiles import TILE_ROWS, TILE_RUNS, Tiles, ceil_div, even_depth, power_of_two, warp_tiles


def one_token_tiles(gpu: jit.Gpu, height: int, width: int, reader: Reader, normed: bool) -> Tiles:
    return warp_tiles(gpu, height, width, reader, normed=normed)


def tensor_tiles(gpu: jit.Gpu, height: int, width: int, reader: Reader) -> Tiles:
    lines, most_depth = ceil_div(width // reader.run, TILE_RUNS), 32 // reader.run
    team = power_of_two(lines / most_depth, 8)
    tiles = power_of_two(height * 1.1 * team / 8 / TILE_ROWS / gpu.multiprocessors, 4)
    return Tiles(tiles * TILE_ROWS, team, 8, even_depth(ceil_div(lines, team), most_depth))
