"""The configs of the GEMV and the skinny GEMM: how each is cut up among warps and lanes, and what may be tuned."""

from collections.abc import Callable
from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import WARP, ceil_div, power_of_two

MAX_SMEM_FLOATS = 11520  # what fits, beside a kernel's other needs, in the 48 KB of static shared memory

_WARPS = (4, 8, 12, 16)


def macros(config: NamedTuple) -> dict[str, int]:
    return {name.upper(): value for name, value in config._asdict().items()}


def tuning_key(reader: Reader, shape: tuple[int, ...], bucket: str) -> str:
    return f"{reader.title} {'x'.join(map(str, shape))} {bucket}"


def even_batch(steps: int, most: int) -> int:
    """The batch size, up to `most`, that covers `steps` in the fewest batches with the least left over."""
    return ceil_div(steps, ceil_div(steps, max(1, most)))


# ---- GEMV


class GemvConfig(NamedTuple):
    """The `GemvConfig` of gemv.cuh. A group of lanes owns a few rows, and splits their K dimension."""

    rows: int  # of a group
    warps_per_row: int  # the warps in a group: split-K
    warps: int  # in a block
    loads_in_flight: int  # the vectors of each row that a lane has in flight
    smem_input: bool = False  # whether the activations pass through shared memory
    groups_per_warp: int = 1  # more than one where rows are short
    min_blocks_per_sm: int = 0  # a launch bound, if not 0

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.warps * self.groups_per_warp // self.warps_per_row * self.rows


_GEMV_KNOBS = {
    "rows": (1, 2, 3, 4, 8, 20),
    "warps_per_row": (1, 2, 4, 8, 12),
    "warps": _WARPS,
    "loads_in_flight": (1, 2, 3, 4, 12),
    "smem_input": (False, True),
    "groups_per_warp": (1, 2, 4),
    "min_blocks_per_sm": (0, 2, 3),
}
_GEMV_NOT_INHERITED = ("min_blocks_per_sm",)  # it caps the registers, which suits only the config it was timed with
_MAX_GEMV_LOADS = 24  # in flight in a lane; more would spill
_MAX_RESIDENT_THREADS = 1024  # of an SM, which leaves each 64 registers


def gemv_can_normalise(tokens: int, k: int) -> bool:
    """Whether a GEMV can fuse the RMS norm of its input, which must then fit in shared memory."""
    return tokens == 1 and k <= MAX_SMEM_FLOATS


def gemv_heuristic(
    gpu: jit.Gpu, n: int, k: int, reader: Reader, *, normed: bool = False, matrices: int = 1
) -> GemvConfig:
    """The default config of a GEMV that reads `n` rows of each of its `matrices`.

    With plain weights a lane takes few vectors of many rows, which share its activations. With quantised ones it takes
    three or more vectors of few rows, so that it dequantises one while the next arrives.
    """
    warps, vecs, quantized = 8, k // reader.vec, reader.is_quantized
    lanes = max(power_of_two(vecs / 3, warps * WARP), 16) if quantized else WARP * power_of_two(vecs / WARP, warps)
    warps_per_sm, max_rows = (14, 4) if quantized else (8, 8)
    return GemvConfig(
        rows=power_of_two(n * lanes / (WARP * warps_per_sm * gpu.num_sms), max_rows // matrices),
        warps_per_row=ceil_div(lanes, WARP),
        warps=warps,
        loads_in_flight=even_batch(ceil_div(vecs, lanes), 2 if quantized and matrices > 1 else 3),
        smem_input=normed or (k <= MAX_SMEM_FLOATS and (quantized or lanes < warps * WARP)),
        groups_per_warp=ceil_div(WARP, lanes),
    )


def tuned_gemv(
    gpu: jit.Gpu,
    kernel: str,
    key: str,
    rule: GemvConfig,
    k: int,
    reader: Reader,
    *,
    normed: bool = False,
    matrices: int = 1,
    two_inputs: bool = False,
) -> GemvConfig:
    """The tuning table's config, or else `rule`. With `two_inputs`, shared memory may hold x in a second layout."""

    def fits(config: GemvConfig) -> bool:
        rows, lanes = matrices * config.rows, config.warps_per_row * WARP // config.groups_per_warp
        return (
            config.warps % config.warps_per_row == 0
            and config.min_blocks_per_sm * config.threads <= _MAX_RESIDENT_THREADS
            and 1 in (config.warps_per_row, config.groups_per_warp)
            and rows <= min(lanes, WARP)  # each row's sum ends in a different lane
            and rows * config.loads_in_flight <= _MAX_GEMV_LOADS
            and config.loads_in_flight <= ceil_div(k // reader.vec, lanes)
            and (k <= MAX_SMEM_FLOATS if config.smem_input else not normed)
            and not (two_inputs and 2 * k <= MAX_SMEM_FLOATS < 2 * k + config.threads)  # no room for partial sums
        )

    return jit.tuned(gpu, kernel, key, rule, _GEMV_KNOBS, fits, _GEMV_NOT_INHERITED)


# ---- Skinny GEMM

# These three mirror skinny_gemm.cuh.
MMA_ROWS = 4
LINE_VECS = 8
MMA_TOKENS = 8

PASS_TOKENS = 32  # the most in one pass over the weights
MAX_SKINNY_LOADS = 16  # of 16 bytes each, in flight in a lane: 64 registers


class SkinnyConfig(NamedTuple):
    """The `SkinnyConfig` of skinny_gemm.cuh."""

    rows: int  # of a warp
    warps_per_row: int  # the warps that share those rows: split-K
    warps: int  # in a block
    loads_in_flight: int  # the vectors of each row that a lane has in flight
    token_tiles: int = PASS_TOKENS // MMA_TOKENS  # in one pass over the weights
    prefetch_next: bool = False  # whether a lane loads its next batch before it dequantises this one

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def block_rows(self) -> int:
        return self.warps // self.warps_per_row * self.rows


_SKINNY_KNOBS = {
    "rows": (4, 8, 12, 16, 32),
    "warps_per_row": (1, 2, 4, 8),
    "warps": _WARPS,
    "loads_in_flight": (1, 2, 3, 4),
    "token_tiles": (1, 2, 4),
    "prefetch_next": (False, True),
}
_MAX_SKINNY_WEIGHTS = 64  # of one row that a lane dequantises at once; more would spill


def lines_of(k: int, reader: Reader) -> int:
    """How many steps of the skinny GEMM or IMMA a row takes, at a cache line each."""
    return ceil_div(k // reader.vec, LINE_VECS)


def tuned_skinny(
    gpu: jit.Gpu,
    kernel: str,
    key: str,
    rule: SkinnyConfig,
    k: int,
    reader: Reader,
    suits_kernel: Callable[[SkinnyConfig], bool],
    *,
    matrices: int = 1,
) -> SkinnyConfig:
    """The tuning table's config, or else `rule`. `suits_kernel` has the demands of the kernel around the mainloop."""

    def fits(config: SkinnyConfig) -> bool:
        return (
            matrices * config.rows // MMA_ROWS * config.loads_in_flight <= MAX_SKINNY_LOADS
            and config.loads_in_flight * reader.vec <= _MAX_SKINNY_WEIGHTS
            and config.warps_per_row * config.loads_in_flight <= lines_of(k, reader)
            and suits_kernel(config)
        )

    return jit.tuned(gpu, kernel, key, rule, _SKINNY_KNOBS, fits)
