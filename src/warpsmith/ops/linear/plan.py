"""Which kernel computes a dense product, and in what tiles."""

import functools
from pathlib import Path

import torch

from warpsmith import formats, jit
from warpsmith.ops.checks import packed
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.norm import Norm, input_arguments
from warpsmith.ops.prefetch import upcoming
from warpsmith.ops.tiles import (
    LOADS_IN_FLIGHT,
    PASS_TOKENS,
    TILE_ROWS,
    TILE_RUNS,
    WARP,
    Tiles,
    ceil_div,
    even_depth,
    power_of_two,
)

HERE = Path(__file__).parent


def warp_tiles(gpu: jit.Gpu, height: int, runs: int) -> Tiles:
    steps = ceil_div(runs, WARP)
    team = power_of_two(steps, 8)
    rows = power_of_two(height * team / 8 / gpu.multiprocessors, 8)
    return Tiles(rows, team, 8, even_depth(ceil_div(steps, team), LOADS_IN_FLIGHT // rows))


def tensor_tiles(gpu: jit.Gpu, height: int, runs: int) -> Tiles:
    lines = ceil_div(runs, TILE_RUNS)
    team = power_of_two(lines / 4, 8)
    tiles = power_of_two(height * 1.1 / TILE_ROWS / gpu.multiprocessors, 4)
    return Tiles(tiles * TILE_ROWS, team, 8, even_depth(ceil_div(lines, team), 4))


@functools.cache
def _plan(
    gpu: jit.Gpu,
    reader: formats.Reader,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    one_token: bool,
    normed: bool,
) -> tuple[jit.Kernel, Tiles]:
    height, width = shape
    common = {"READER": reader.name, "ELEMENT": dtype, "OUTPUT": out_dtype, "HEIGHT": height, "WIDTH": width}
    if one_token:
        tiles = warp_tiles(gpu, height, width // reader.run)
        prologue = {"INPUT": torch.float32 if normed else dtype, "NORMED": normed}
        return gpu.kernel(HERE / "warp_linear.cu", **common, **prologue, **tiles.constants()), tiles
    tiles = tensor_tiles(gpu, height, width // reader.run)
    return gpu.kernel(HERE / "tile_linear.cu", **common, **tiles.constants()), tiles


def launch(
    gpu: jit.Gpu,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    prefetch: torch.Tensor | None = None,
    weights_settled: bool = False,
) -> torch.Tensor:
    """Only one token can be normalised on the way in. Settled weights load while the previous kernel runs."""
    tokens, height = x.shape[0], weight.shape[0]
    y = x.new_empty((tokens, height), dtype=out_dtype)
    if tokens == 0:
        return y
    reader, matrix = formats.describe(weight)
    kernel, tiles = _plan(gpu, reader, weight.shape, dtype, out_dtype, tokens == 1, norm is not None)
    inputs = input_arguments(packed(x), norm) if tokens == 1 else (packed(x), tokens)
    kernel.launch(
        ceil_div(height, tiles.block_rows) * ceil_div(tokens, PASS_TOKENS),
        tiles.threads,
        *inputs,
        matrix,
        bias_argument(bias),
        (y, residual),
        float(scale),
        upcoming(prefetch),
        dependent=weights_settled,
    )
    return y
