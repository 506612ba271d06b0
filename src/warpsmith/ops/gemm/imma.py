"""The config of the IMMA mainloop, which multiplies packed weights by a few tokens on the integer tensor cores."""

import math
from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.gemm.config import lines_of, macros

# These three mirror imma.cuh and planes.cuh.
TILE_ROWS = 16
PLANES = 3
STEP_VALUES = 32

_OTHER_SHARED_BYTES = 2048  # a kernel's static shared memory, at most
_SUMS_BYTES = 3616  # of a token, at most, in the configs of `imma_heuristic`


class ImmaConfig(NamedTuple):
    """The `ImmaConfig` of imma.cuh."""

    warps_per_row: int  # the warps that share a tile of rows: split-K
    warps: int  # in a block
    passes: int  # of each warp, each over another tile
    loads_in_flight: int  # the cache lines of each row that a warp has in flight
    min_blocks_per_sm: int = 2  # a launch bound

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.passes * self.warps // self.warps_per_row * TILE_ROWS

    def shared_bytes(self, tokens: int, k: int) -> int:
        """The size of `ImmaStorage`."""
        floats = tokens * (self.warps + self.warps_per_row * self.block_rows)
        return _plane_bytes(tokens, k) + 16 * ceil_div(floats, 4)

    def macros(self, tokens: int, k: int) -> dict[str, int]:
        return {"SHARED_BYTES": self.shared_bytes(tokens, k), **macros(self)}


_KNOBS = {
    "warps_per_row": (1, 2, 4, 8, 16),
    "warps": (4, 8, 16),
    "passes": (1, 2, 3, 4, 5, 6, 7),
    "loads_in_flight": (1, 2, 3),
    "min_blocks_per_sm": (1, 2, 3, 4),
}
_MAX_RESIDENT_THREADS = 768  # of an SM, which leaves each 80 registers


def _plane_bytes(tokens: int, k: int) -> int:
    columns, stride = 2 * ceil_div(PLANES * tokens, 2), 8 * ceil_div(k, 128) + 2
    return 16 * (columns * stride + tokens * k // STEP_VALUES)


def imma_takes(gpu: jit.Gpu, tokens: int, k: int, other_bytes: int = 0) -> bool:
    """Whether a block can hold the planes of so many tokens, beside `other_bytes` of shared memory."""
    needed = _plane_bytes(tokens, k) + tokens * _SUMS_BYTES + _OTHER_SHARED_BYTES + other_bytes
    return gpu.has_tensor_cores and k % STEP_VALUES == 0 and needed <= gpu.shared_bytes


def imma_heuristic(gpu: jit.Gpu, n: int, k: int, reader: Reader, jobs: int = 1) -> ImmaConfig:
    """The default config for `jobs` products of `n` rows each.

    A grid that is a little over a whole number of waves takes nearly a wave longer, so that decides a block's rows.
    """
    warps, lines = 8, lines_of(k, reader)

    def with_tiles(tiles: int) -> ImmaConfig:
        side_by_side = math.gcd(tiles, warps)
        return ImmaConfig(warps // side_by_side, warps, tiles // side_by_side, loads_in_flight=2)

    def cost(config: ImmaConfig) -> float:
        """In lines that a warp takes one after another, counting a block's start and end as three."""
        waves = jobs * ceil_div(n, config.block_rows) / (config.min_blocks_per_sm * gpu.num_sms)
        steps = config.passes * (ceil_div(lines, config.warps_per_row) + 0.25)
        return (math.ceil(waves) if waves < 3 else waves) * (steps + 3)

    return min(map(with_tiles, (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)), key=cost)


def tuned_imma(
    gpu: jit.Gpu, kernel: str, key: str, rule: ImmaConfig, tokens: int, k: int, other_bytes: int = 0
) -> ImmaConfig:
    """The tuning table's config, or else `rule`."""

    def fits(config: ImmaConfig) -> bool:
        return (
            config.warps % config.warps_per_row == 0
            and config.block_rows <= config.threads  # a thread stores one row
            and config.min_blocks_per_sm * config.threads <= _MAX_RESIDENT_THREADS
            and config.shared_bytes(tokens, k) + _OTHER_SHARED_BYTES + other_bytes <= gpu.shared_bytes
        )

    return jit.tuned(gpu, kernel, key, rule, _KNOBS, fits)
