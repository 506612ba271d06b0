"""Which kernel computes a dense product, and in what tiles."""

import functools
from pathlib import Path

import torch

from warpsmith import formats, jit
from warpsmith.formats import Reader, Weight
from warpsmith.jit.sizes import ceil_div, power_of_two
from warpsmith.ops import staged
from warpsmith.ops.checks import packed
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.linear.folded_router import BLOCK_EXPERTS, FoldedRouter
from warpsmith.ops.linear.on_core import launch_on_core
from warpsmith.ops.linear.staged import launch_staged
from warpsmith.ops.norm import Norm, input_arguments
from warpsmith.ops.tiles import (
    MAX_STAGED,
    PASS_TOKENS,
    TILE_ROWS,
    TILE_RUNS,
    TILE_TOKENS,
    Tiles,
    even_depth,
    warp_tiles,
)
from warpsmith.ops.tunable import case_of, tuned_tile_product, tuned_warp_product

HERE = Path(__file__).parent
MAX_PARTS = 3
STREAMING_TOKENS = PASS_TOKENS  # more would take `skinny_linear` a second pass over the weights
EARLY_SHARE = 0.15  # of L2, prefetched while the previous kernel runs. More would slow that one down.
NO_MATRIX = None, None, 0, 0
NO_ROUTER: jit.Argument = None, None, None


def _tensor_tiles(gpu: jit.Gpu, height: int, width: int, reader: Reader) -> Tiles:
    lines, max_depth = ceil_div(width // reader.run, TILE_RUNS), 32 // reader.run
    team = power_of_two(lines / max_depth, 8)
    tiles = power_of_two(height * 1.1 * team / 8 / TILE_ROWS / gpu.num_sms, 4)
    return Tiles(tiles * TILE_ROWS, team, 8, even_depth(ceil_div(lines, team), max_depth))


def _suits_tile_linear(token_tiles: int, tiles: Tiles) -> bool:
    """Whole teams and whole passes, whose partial sums fit in static shared memory."""
    sums = tiles.warps_per_row * token_tiles * TILE_TOKENS * (tiles.block_rows | TILE_ROWS)
    return tiles.warps % tiles.warps_per_row == 0 and tiles.token_tiles == token_tiles and sums <= MAX_STAGED


@functools.cache
def _plan(
    gpu: jit.Gpu,
    readers: tuple[Reader, ...],
    heights: tuple[int, ...],
    width: int,
    dtypes: tuple[torch.dtype, torch.dtype],
    token_tiles: int,
    normed: bool,
    settled: bool,
    experts: int = 0,
) -> tuple[jit.Kernel, int, int]:
    """The kernel, its blocks, and their threads. The warp product has no `token_tiles`, and may score `experts`."""
    (dtype, out_dtype), in_step = dtypes, formats.in_step(readers)
    parts = ", ".join(f"Part<{reader.name}, {height}>" for reader, height in zip(in_step, heights, strict=True))
    constants: dict[str, jit.Constant] = {"PARTS": parts, "WIDTH": width, "ELEMENT": dtype, "OUTPUT": out_dtype}
    widest = max(in_step, key=lambda reader: reader.bits)
    height = sum(heights)
    case = case_of(widest, (height, width), "normed" if normed else "plain")
    if not token_tiles:
        name, rule = "gemv_linear", warp_tiles(gpu, height, width, widest, normed=normed)
        tiles = tuned_warp_product(gpu, name, case, rule, width, widest, normed=normed)
        constants |= {"INPUT": torch.float32 if normed else dtype, "NORMED": normed}
        constants |= {"EXPERTS": experts, "BLOCK_EXPERTS": BLOCK_EXPERTS}
    else:
        name, rule = "skinny_linear", _tensor_tiles(gpu, height, width, widest)._replace(token_tiles=token_tiles)
        case += f" of {token_tiles * TILE_TOKENS}" * (token_tiles * TILE_TOKENS < PASS_TOKENS)
        tiles = tuned_tile_product(
            gpu, name, case, rule, width, widest, functools.partial(_suits_tile_linear, token_tiles)
        )
    blocks = sum(ceil_div(height, tiles.block_rows) for height in heights) + ceil_div(experts, BLOCK_EXPERTS)
    constants |= {"SETTLED": settled, "EARLY_BLOCKS": min(blocks, gpu.num_sms)}
    constants["EARLY_ROWS"] = min(height, int(EARLY_SHARE * gpu.l2_bytes * 8 / (width * widest.bits)))
    return gpu.kernel(HERE / f"{name}.cu", **constants, **tiles.constants()), blocks, tiles.threads


def launch(
    gpu: jit.Gpu,
    x: torch.Tensor,
    parts: tuple[Weight, ...],
    bias: torch.Tensor | None,
    dtypes: tuple[torch.dtype, torch.dtype],
    norm: Norm | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    weights_settled: bool = False,
    scored: tuple[FoldedRouter, torch.Tensor] | None = None,
) -> torch.Tensor:
    """`dtypes` are the model's and the result's. Settled weights are not the previous kernel's result.

    For one token, `scored` is a router and where its scores go.
    """
    (tokens, width), heights = x.shape, tuple(part.shape[0] for part in parts)
    y = x.new_empty((tokens, sum(heights)), dtype=dtypes[1])
    if tokens == 0:
        return y
    by_warps = tokens <= (1 if gpu.has_tensor_cores else staged.DENSE_WARP_TOKENS)
    if not by_warps and not gpu.has_tensor_cores:
        launch_staged(gpu, packed(x), parts, bias, y, residual, float(scale))
        return y
    if tokens > STREAMING_TOKENS:
        launch_on_core(gpu, packed(x), parts, bias, y, residual, float(scale))
        return y
    readers, matrices = zip(*map(formats.describe, parts), strict=True)
    token_tiles = 0 if by_warps else 1 << (ceil_div(tokens, TILE_TOKENS) - 1).bit_length()
    experts, router = 0, NO_ROUTER
    if scored:
        experts, router = scored[0].experts, (scored[0].of_residual, scored[0].of_input, scored[1])
    kernel, blocks, threads = _plan(
        gpu, readers, heights, width, dtypes, token_tiles, norm is not None, weights_settled, experts
    )
    kernel.launch(
        (blocks, tokens) if by_warps else blocks,
        threads,
        *(input_arguments(packed(x), norm) if by_warps else (packed(x), tokens)),
        (*matrices, *[NO_MATRIX] * (MAX_PARTS - len(parts))),
        bias_argument(bias),
        (y, residual),
        float(scale),
        *[router] * by_warps,
    )
    return y
