"""Which of the two schedules runs a layer, and in what tiles. Both follow from shapes alone."""

from enum import Enum
from typing import NamedTuple

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import ceil_div, power_of_two
from warpsmith.ops import staged
from warpsmith.ops.tiles import (
    LOADS_IN_FLIGHT,
    MAX_STAGED,
    TILE_ROWS,
    TILE_RUNS,
    TILE_TOKENS,
    Tiles,
    even_depth,
    warp_tiles,
)
from warpsmith.ops.tunable import case_of, tuned_tile_product, tuned_warp_product

MAX_REPEATS = 1.25  # reads of each distinct expert, up to which L2 absorbs the warp schedule's repeats
MAX_WARP_PAIRS = 512  # more than this, and the tile schedule's grouping costs nothing by comparison
MAX_PAIRS = 1024  # in one launch of the tile schedule
PRODUCTS_BYTES = 64 * 1024  # skinny_down's shared memory for them; any supported GPU has that beside its groups


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


class Bucket(Enum):
    """Token counts that share their kernels."""

    FUSED = "normed"  # one token, normalised on the way in
    ONE = "one"
    FEW = "few"  # experts hardly repeat
    SPARSE = "one_tile"  # they do, but one tile holds nearly every expert's tokens
    CROWDED = "multi_tile"

    @property
    def schedule(self) -> str:
        return "skinny" if self in (Bucket.SPARSE, Bucket.CROWDED) else "gemv"


def bucket(gpu: jit.Gpu, shape: Shape, tokens: int, normed: bool = False) -> Bucket:
    """It assumes uniform routing. Any other gives the same results."""
    if tokens == 1:
        return Bucket.FUSED if normed else Bucket.ONE
    pairs = tokens * shape.top_k
    distinct = shape.experts * (1 - max(0, 1 - shape.top_k / shape.experts) ** tokens)
    if pairs <= min(MAX_REPEATS * distinct, MAX_WARP_PAIRS):
        return Bucket.FEW
    if not gpu.has_tensor_cores and pairs <= staged.WARP_REPEATS * shape.experts:
        return Bucket.FEW
    return Bucket.SPARSE if 2 * pairs <= TILE_TOKENS * shape.experts else Bucket.CROWDED


def reads_in_place(gpu: jit.Gpu, shape: Shape, tokens: int) -> bool:
    """Whether absent experts are read where they lie. More tokens would read nearly all of them, and some twice."""
    if bucket(gpu, shape, tokens).schedule == "gemv":
        return True
    return gpu.has_tensor_cores and tokens * shape.top_k <= min(MAX_PAIRS, 2 * TILE_TOKENS * shape.experts)


def takes_shared(gpu: jit.Gpu, shape: Shape, tokens: int, slots: int) -> bool:
    """Whether the launches of a layer take a shared expert of so many slots, which each token then reads for itself."""
    few_repeats = tokens == 1 or shape.top_k + slots <= MAX_REPEATS * shape.top_k
    return few_repeats and bucket(gpu, shape, tokens).schedule == "gemv"


def tile_tokens(shape: Shape, down: Tiles) -> int:
    """The most tokens for one launch of the tile schedule."""
    return min(MAX_PAIRS, PRODUCTS_BYTES // pair_bytes(down)) // shape.top_k


def pair_bytes(down: Tiles) -> int:
    return 4 * down.warps_per_row * down.rows


def tiles(
    gpu: jit.Gpu, shape: Shape, gate_up: Reader, down: Reader, bucket: Bucket, shared: int = 0
) -> tuple[Tiles, Tiles]:
    """Of the two launches, with so many slots of a `shared` expert."""
    shape = shape._replace(top_k=shape.top_k + shared)
    cases = [case_of(reader, shape, bucket.value) for reader in (gate_up, down)]
    if bucket.schedule == "gemv":
        inner, normed = shape.top_k * shape.inner, bucket is Bucket.FUSED
        first = warp_tiles(gpu, inner, shape.hidden, gate_up, normed=normed, matrices=2)
        if (
            shared == 1 and first.rows == first.warps_per_row == 1
        ):  # the usual grid fills the GPU once, so it must not grow
            first = first._replace(warps=first.warps + 1)
        second = warp_tiles(gpu, shape.hidden, inner - shared * shape.inner, down)  # it takes the shared runs apart
        second = second._replace(smem_input=second.smem_input and inner <= MAX_STAGED)
        if gpu.arch.startswith("gfx") and down.run > 8 and second.rows > 2:  # with three runs of each row, clang spills
            second = second._replace(loads_in_flight=min(second.loads_in_flight, 2))
        return (
            tuned_warp_product(
                gpu,
                "gemv_gate_up",
                cases[0],
                first,
                shape.hidden,
                gate_up,
                normed=normed,
                matrices=2,
                restaged=shared > 0,
            ),
            tuned_warp_product(gpu, "gemv_down", cases[1], second, inner, down),
        )

    first, second = _tile_gate_up(shape, gate_up), _tile_down(gpu, shape, down)
    if bucket is Bucket.SPARSE:  # packed weights then need not stay decoded, which leaves registers to load ahead
        first, second = (
            own._replace(loads_in_flight=1, token_tiles=1, prefetch_next=True) if reader.run > 8 else own
            for own, reader in ((first, gate_up), (second, down))
        )

    def whole_slabs(own: Tiles) -> bool:
        return own.warps_per_row == 1 and shape.inner % own.rows == 0

    def holds_a_token(own: Tiles) -> bool:
        return tile_tokens(shape, own) > 0

    return (
        tuned_tile_product(gpu, "skinny_gate_up", cases[0], first, shape.hidden, gate_up, whole_slabs, matrices=2),
        tuned_tile_product(gpu, "skinny_down", cases[1], second, shape.inner, down, holds_a_token),
    )


def _tile_gate_up(shape: Shape, reader: Reader) -> Tiles:
    depth = even_depth(ceil_div(shape.hidden // reader.run, TILE_RUNS), 32 // reader.run)
    return Tiles(rows=2 * TILE_ROWS, warps_per_row=1, warps=12, loads_in_flight=depth)


def _tile_down(gpu: jit.Gpu, shape: Shape, reader: Reader) -> Tiles:
    """One block a multiprocessor where the rows allow it, and enough experts or parts of them for every warp."""
    warps, lines = 12, ceil_div(shape.inner // reader.run, TILE_RUNS)
    tiles = min(8 if reader.run == 8 else 4, ceil_div(shape.hidden, TILE_ROWS * gpu.num_sms))
    depth = even_depth(lines, min(32 // reader.run, LOADS_IN_FLIGHT // tiles))
    team = power_of_two(min(2 * warps / shape.experts, lines / depth), 16)
    return Tiles(tiles * TILE_ROWS, team, warps, depth)
