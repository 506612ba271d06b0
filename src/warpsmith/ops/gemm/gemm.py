"""The host's side of `gemm.cuh`: the GEMM's loaders, and its tile sizes from a small model of their cost."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.jit.sizes import WARP, ceil_div

BLOCK_K = 64
_LINE_BYTES = 128  # of one row of a K tile
_SPARE_BYTES = 2048  # the sm90 mainloop aligns its stages, and keeps its barriers behind them
_MAX_STAGES = 8
_MAX_DEQUANT_STAGES = 4  # the rest stays L1, through which a quantised weight's headers come
_SM80_STAGES = 3
_MAX_WARPGROUPS = 4  # which leaves each 128 registers
_LARGEST_BUCKET = 4096  # tokens, by which the largest tile has won

# What a Hopper SM does in one cycle. Only their ratio counts, which is not far off on other cards.
_MULTIPLY_ADDS = 2048
_L2_BYTES = 48


class Loader(NamedTuple):
    """One of `loaders.cuh`: its C++ type and the kernel's argument. It keeps no tensor alive."""

    name: str
    argument: jit.Fields
    dequantizes: bool = False

    @property
    def title(self) -> str:
        return formats.title_of(self.name)


def loader_of(gpu: jit.Gpu, matrix: Weight, rows: int) -> Loader:
    """The quickest way to load [N, K] or [experts, N, K], so many `rows` at a time."""
    if isinstance(matrix, Tensor):
        if gpu.hopper and jit.can_map(matrix):
            box = (rows,) if matrix.ndim == 2 else (1, rows)
            return Loader(f"TmaLoader<{len(box) + 1}>", gpu.tensor_map(matrix, *box))
        if formats.is_aligned(matrix):
            return cp_async_loader(matrix)
    reader, argument = formats.describe(matrix)
    return Loader(f"DequantLoader<{reader.name}, {matrix.shape[-1]}>", jit.Fields.of(argument), dequantizes=True)


def cp_async_loader(matrix: Tensor, assignments: Tensor | None = None, top_k: int = 0) -> Loader:
    """The loader of aligned rows. With `assignments` it gathers: row i is that of the token of assignments[i]."""
    argument = jit.Fields.of(formats.describe(matrix)[1], assignments)
    return Loader(f"CpAsyncLoader<{matrix.shape[-1]}, {top_k}>", argument)


class GemmShape(NamedTuple):
    """So many GEMMs, each with a result of about `m` by `n`."""

    groups: int
    m: int
    n: int
    paired: bool = False  # whether a tile's halves are the same columns of two results


class GemmConfig(NamedTuple):
    """The constants of `gemm_config.cuh`."""

    hopper: bool  # whether the mainloop is that for sm90, or that for sm80
    block_m: int
    block_n: int
    stages: int
    producer_groups: int = 1  # warpgroups, on sm90

    @property
    def threads(self) -> int:
        if self.hopper:
            return 4 * WARP * (self.producer_groups + self.block_m // 64)
        return WARP * self.block_m // 32 * self.block_n // 64

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * _LINE_BYTES + _SPARE_BYTES * self.hopper

    def tiles(self, shape: GemmShape) -> int:
        block_n = self.block_n // 2 if shape.paired else self.block_n
        return shape.groups * ceil_div(shape.m, self.block_m) * ceil_div(shape.n, block_n)


class GemmKernel(NamedTuple):
    """A compiled GEMM, and its persistent grid."""

    kernel: jit.Kernel
    config: GemmConfig
    max_blocks: int

    def launch(self, tiles: int, *arguments: jit.Argument) -> None:
        """Launches enough blocks for at most so many tiles."""
        config = self.config
        self.kernel.launch(min(tiles, self.max_blocks), config.threads, *arguments, shared=config.shared_bytes)


@functools.cache
def gemm_kernel(
    gpu: jit.Gpu, source: Path, config: GemmConfig, dtype: torch.dtype, dequantizes: bool, /, **constants: jit.Constant
) -> GemmKernel:
    # On sm80 a second block hides the first one's barriers, but leaves too few registers for dequantising.
    two_blocks = not (config.hopper or dequantizes) and 2 * config.shared_bytes < gpu.shared_bytes
    constants |= {name.upper(): value for name, value in config._asdict().items()}
    kernel = gpu.kernel(source, ELEMENT=dtype, MIN_BLOCKS_PER_SM=2 if two_blocks else 1, **constants)
    return GemmKernel(kernel, config, gpu.num_sms * max(1, kernel.resident_blocks(config.threads, config.shared_bytes)))


def token_bucket(tokens: int) -> int:
    """The next power of two, which stands for all the token counts that share their kernels."""
    return min(1 << (tokens - 1).bit_length(), _LARGEST_BUCKET)


@functools.cache
def tuned_gemm(
    gpu: jit.Gpu, kernel: str, key: str, shape: GemmShape, quantized: bool = False, block_m: int | None = None
) -> GemmConfig:
    """The tuning table's config, or else the cheapest by the cost model. `key` names the operands."""
    hopper = gpu.hopper
    heights = (block_m,) if block_m else (64, 128)
    widths = (64, 128, 256)[shape.paired : 3 if hopper else 2]
    max_stages = _SM80_STAGES if not hopper else _MAX_DEQUANT_STAGES if quantized else _MAX_STAGES

    def deepest(m: int, n: int) -> GemmConfig:
        room = gpu.shared_bytes - _SPARE_BYTES * hopper
        return GemmConfig(hopper, m, n, min(room // ((m + n) * _LINE_BYTES), max_stages))

    def cycles(config: GemmConfig) -> float:
        """The time of one K tile, times the waves of tiles."""
        m, n = config.block_m, config.block_n
        bound = max(m * n * BLOCK_K / _MULTIPLY_ADDS, (m + n) * _LINE_BYTES / _L2_BYTES)
        return ceil_div(config.tiles(shape), gpu.num_sms) * bound

    rule = min((deepest(m, n) for m in heights for n in widths), key=cycles)
    knobs = {"block_m": heights, "block_n": widths, "stages": (2, 3, 4, 6)}
    key = f"{key} {'x'.join(map(str, shape[:3]))} {'wgmma' if hopper else 'mma'}"
    config = jit.tuned(gpu, kernel, key, rule, knobs, lambda config: config.shared_bytes <= gpu.shared_bytes)
    if hopper and quantized:
        return config._replace(producer_groups=min(_MAX_WARPGROUPS - config.block_m // 64, config.stages))
    return config
