"""The tiles of the matrix core, from a small model of their cost."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div

SLICE = 64  # terms in a stage
LINE_BYTES = 128
NARROWEST_TILE = 64
_SPARE_BYTES = 2048  # Hopper's core aligns its stages, and keeps its barriers behind them
_MAX_STAGES = 8
_MAX_DECODED_STAGES = 4  # the rest is L1, through which a packed weight's headers come
_LARGEST_BUCKET = 4096  # tokens, by which the largest tile has won

# A Hopper multiprocessor's, in one cycle. Only their ratio counts, which is not far off on other cards.
_PRODUCTS = 2048
_L2_BYTES = 48


class Work(NamedTuple):
    """So many products, each with a result of about `rows` by `columns`."""

    products: int
    rows: int
    columns: int
    paired: bool = False  # whether a tile's halves are the same columns of two matrices


class Core(NamedTuple):
    """The constants of `tile.cuh`."""

    hopper: bool
    block_m: int
    block_n: int
    stages: int

    @property
    def threads(self) -> int:
        return 4 * WARP * (1 + self.block_m // 64) if self.hopper else WARP * self.block_m // 32 * self.block_n // 64

    @property
    def shared_bytes(self) -> int:
        return self.stages * (self.block_m + self.block_n) * LINE_BYTES + _SPARE_BYTES * self.hopper

    def tiles(self, work: Work) -> int:
        columns = self.block_n // 2 if work.paired else self.block_n
        return work.products * ceil_div(work.rows, self.block_m) * ceil_div(work.columns, columns)

    def launch(self, gpu: jit.Gpu, kernel: jit.Kernel, tiles: int, *arguments: jit.Argument) -> None:
        """For at most so many tiles."""
        blocks = min(tiles, gpu.num_sms * _resident_blocks(kernel, self))
        kernel.launch(blocks, self.threads, *arguments, shared=self.shared_bytes)

    def kernel(self, gpu: jit.Gpu, source: Path, dtype: torch.dtype, **own: jit.Constant) -> jit.Kernel:
        return _kernel(self, gpu, source, dtype, *own.items())


@functools.cache
def _kernel(core: Core, gpu: jit.Gpu, source: Path, dtype: torch.dtype, *own: tuple[str, jit.Constant]) -> jit.Kernel:
    tiles = {"TILE_ROWS": core.block_m, "TILE_COLUMNS": core.block_n, "STAGES": core.stages}
    # A second block fills the first one's barriers, but leaves too few registers for decoding.
    decodes = any(str(value).startswith("DequantLoader") for _, value in own)
    resident = 2 if not (core.hopper or decodes) and 2 * core.shared_bytes < gpu.shared_bytes else 1
    return gpu.kernel(source, HOPPER=core.hopper, ELEMENT=dtype, RESIDENT=resident, **tiles, **dict(own))


@functools.cache
def _resident_blocks(kernel: jit.Kernel, core: Core) -> int:
    return max(1, kernel.resident_blocks(core.threads, core.shared_bytes))


def token_bucket(tokens: int) -> int:
    """Token counts that share their kernels stand for the next power of two."""
    return min(1 << (tokens - 1).bit_length(), _LARGEST_BUCKET)


@functools.cache
def choose_core(gpu: jit.Gpu, kernel: str, case: str, work: Work, height: int | None = None) -> Core:
    """`case` names the sources and shapes, for the tuning table. A tile's `height` may be given."""
    hopper = gpu.hopper
    heights = (height,) if height else (64, 128)
    widths = (NARROWEST_TILE, 128, 256)[work.paired : 3 if hopper else 2]

    def deepest(rows: int, columns: int) -> Core:
        room = gpu.shared_bytes - _SPARE_BYTES * hopper
        most = (
            3
            if not hopper
            else _MAX_STAGES
            if case.startswith(("Dense", "TmaLoader", "CpAsyncLoader"))
            else _MAX_DECODED_STAGES
        )
        return Core(hopper, rows, columns, min(room // ((rows + columns) * LINE_BYTES), most))

    def cycles(core: Core) -> float:
        """Of a slice in each wave of tiles."""
        bound = max(
            core.block_m * core.block_n * SLICE / _PRODUCTS, (core.block_m + core.block_n) * LINE_BYTES / _L2_BYTES
        )
        return ceil_div(core.tiles(work), gpu.num_sms) * bound

    rule = min((deepest(rows, columns) for rows in heights for columns in widths), key=cycles)
    knobs = {"block_m": heights, "block_n": widths, "stages": (2, 3, 4, 6)}
    case = f"{case} {'x'.join(map(str, work[:3]))} {'wgmma' if hopper else 'mma'}"
    return jit.tuned(gpu, kernel, case, rule, knobs, lambda core: core.shared_bytes <= gpu.shared_bytes)
