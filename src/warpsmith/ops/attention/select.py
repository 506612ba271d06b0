"""Chooses the attention kernel for a call, and how that kernel cuts the call up among blocks and warps.

    one query a sequence                 decode_attention    DecodeConfig
    more, on Hopper, if the tiles fit    hopper_attention    PrefillConfig
    more, with tensor cores              prefill_attention   PrefillConfig
    more, without them; or no GPU        the reference

Each config comes from a rule, unless the tuning table has a better one.
"""

from functools import cache
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.jit.sizes import ceil_div
from warpsmith.jit.tensor_map import LINE_BYTES
from warpsmith.ops.attention.params import FP8, AttentionShape

# These mirror the headers in decode/.
TILE_KEYS = 16
MMA_HEADS = 8  # a block's heads are padded to a multiple of this,
SEGMENT_COLUMNS = 64  # and a head's columns to a multiple of this
DECODE_SMEM_STAGES = 2

# These mirror the headers in prefill/.
MMA_M = 16
WARPGROUP_WARPS = 4
HOPPER_STAGES = 2
MAX_BLOCK_DIM_V = 256  # wider values are split between two work tiles
HOPPER_SPARE_BYTES = 2048  # for aligning the tiles, and for the barriers

RESERVED_BYTES = 1024  # of an SM's shared memory, which the driver takes for each block


class DecodeConfig(NamedTuple):
    heads: int  # query heads in a block
    warps: int  # in a block
    keys_per_warp: int  # in its registers: a multiple of 16
    min_blocks_per_sm: int  # which caps their registers
    max_splits: int  # the most blocks that share one context (split-KV)
    split_kv_threshold: int  # a context of up to so many keys is not split
    smem_stages: int = 0  # tiles of MLA latents in shared memory, in place of `keys_per_warp`

    @property
    def kernel(self) -> str:
        return "decode_attention"


class PrefillConfig(NamedTuple):
    warps: int  # that issue MMAs; on Hopper a producer warpgroup comes on top
    m_tiles: int  # of 16 rows, for each warp
    block_n: int  # keys in a KV tile
    hopper: bool = False
    overlap: bool = False  # on Hopper, whether wgmma runs during the softmax
    # These two are FlashAttention-4's. Neither wins on an H100, so only a tuning table turns them on.
    polynomial: int = 0  # how many of every 16 exponentials come from a cubic
    rescale_threshold: int = 0  # if not 0, the output is rescaled only once row_max has grown by this, in base 2

    @property
    def kernel(self) -> str:
        return "hopper_attention" if self.hopper else "prefill_attention"

    @property
    def block_m(self) -> int:
        return self.warps * self.m_tiles * MMA_M


def has_kernel(gpu: jit.Gpu, decode_rows: int | None) -> bool:
    """Whether a kernel takes the call. If not, the reference does."""
    return decode_rows is not None or gpu.has_tensor_cores


@cache
def select(gpu: jit.Gpu, shape: AttentionShape, decode_rows: int | None) -> DecodeConfig | PrefillConfig:
    """The config for a call that `has_kernel`: a decode step of so many sequences, or with None a prefill."""
    if decode_rows is not None:
        return _decode_config(gpu, DecodeTraits.of(shape), decode_rows)
    return (_hopper_config(gpu, shape) if gpu.hopper else None) or _mma_config(gpu, shape)


# ---- Decode


class DecodeTraits(NamedTuple):
    """What follows from a shape in the decode kernel, whatever its config."""

    shape: AttentionShape
    segments: int  # of a key or a value, whichever is wider
    warps_per_row: int  # that share out the columns of a tile
    last_block_merges: bool  # the splits of a context; if not, a launch of `merge_splits` does

    @staticmethod
    @cache
    def of(shape: AttentionShape) -> "DecodeTraits":
        segments = ceil_div(max(shape.head_dim, shape.head_dim_v), SEGMENT_COLUMNS)
        # A warp has the registers for four segments of keys and of values, or for three of latents with twice the
        # heads. Beside the RoPE of a wider row, it has room for only one.
        warps_per_row = ceil_div(segments, 3) if shape.latent else 1 if segments <= 4 else segments
        # Merging in the kernel saves a launch. But it needs counters that outlive the call, which only the engine's
        # layers have, and one block would take too long over very wide rows.
        return DecodeTraits(shape, segments, warps_per_row, (shape.fused_rope or shape.sparse) and warps_per_row == 1)

    @property
    def stage_bytes(self) -> int:
        """The size of a tile of latents in shared memory, for all warps."""
        columns = self.warps_per_row * ceil_div(self.segments, self.warps_per_row) * SEGMENT_COLUMNS
        return columns * TILE_KEYS * self.shape.kv_dtype.itemsize

    def head_blocks(self, heads: int) -> int:
        """The blocks for one sequence and split, if each has so many query heads."""
        return self.shape.kv_heads * ceil_div(self.shape.group, heads)

    def partial_bytes(self, heads: int) -> int:
        """The size of the kernel's `Partial`: each head's output, row_max and row_sum, in FP32."""
        columns = ceil_div(self.shape.head_dim_v, SEGMENT_COLUMNS) * SEGMENT_COLUMNS
        return ceil_div(heads, MMA_HEADS) * MMA_HEADS * (columns + 2) * torch.float32.itemsize

    def shared_bytes(self, config: DecodeConfig) -> int:
        """The dynamic shared memory, which holds the stages first and the warps' partial results afterwards."""
        partials = config.warps // self.warps_per_row * self.partial_bytes(config.heads)
        return max(partials, config.smem_stages * self.stage_bytes)

    def keys_per_split(self, config: DecodeConfig) -> int:
        """The keys that are worth one more split."""
        if self.warps_per_row > 1:
            return 6 * TILE_KEYS  # their rows are a few times the size of the partial result
        return config.warps * (config.keys_per_warp if self.last_block_merges else TILE_KEYS)

    def splits(self, config: DecodeConfig, keys: int) -> int:
        """The splits in the grid, if a query can see up to so many keys."""
        if keys <= config.split_kv_threshold:
            return 1
        return min(config.max_splits, ceil_div(keys, self.keys_per_split(config)))

    def fits(self, gpu: jit.Gpu, heads: int, warps: int) -> bool:
        partial = self.partial_bytes(heads)
        staged_queries = partial * self.segments // ceil_div(self.shape.head_dim_v, SEGMENT_COLUMNS)  # at most
        return warps // self.warps_per_row * partial + staged_queries <= gpu.shared_bytes

    def tuning_case(self, sequences: int) -> str:
        shape = self.shape
        words = [f"{shape.query_heads}x{shape.kv_heads}x{shape.head_dim}"]
        words += [f"values of {shape.head_dim_v}"] * (shape.head_dim_v != shape.head_dim) + ["latent"] * shape.latent
        words += ["FP8"] * (shape.kv_dtype == FP8) + ["sparse" if shape.sparse else "call"] * (not shape.fused_rope)
        return " ".join([*words, "one" if sequences == 1 else "few"])


def _decode_config(gpu: jit.Gpu, traits: DecodeTraits, sequences: int) -> DecodeConfig:
    """A context gets as many splits as can be resident on the GPU at once."""
    shape, wide = traits.shape, traits.warps_per_row > 1
    heads, warps, keys_per_warp, min_blocks = _wide_block(gpu, traits) if wide else _narrow_block(gpu, traits)
    threshold = 192 if wide else 3 * warps * keys_per_warp
    if shape.kv_dtype == FP8 and gpu.has_tensor_cores and not shape.latent:
        keys_per_warp *= 2  # the same bytes in flight
        if traits.segments == 2 and min_blocks == 2:  # widening them needs more registers
            min_blocks, keys_per_warp = 1, 2 * keys_per_warp
    blocks = sequences * traits.head_blocks(heads)
    fills_gpu = gpu.num_sms // blocks * blocks >= 0.9 * gpu.num_sms
    if not (shape.fused_rope or wide) and min_blocks == 2 and keys_per_warp < 64 and fills_gpu and gpu.has_tensor_cores:
        min_blocks, keys_per_warp = 1, 2 * keys_per_warp  # half as many splits to merge, or none
    max_splits = min(max(min_blocks * gpu.num_sms // blocks, 1), 32 if traits.last_block_merges else 128)
    stages = _smem_stages(gpu, traits, heads, min_blocks)
    rule = DecodeConfig(heads, warps, keys_per_warp, min_blocks, max_splits, threshold, stages)

    knobs: dict[str, tuple[int, ...]]
    if wide:
        knobs = {"keys_per_warp": (16, 32, 48), "split_kv_threshold": (96, 192, 384)}
    else:
        knobs = {"warps": (4, 8, 16), "keys_per_warp": (16, 32, 64), "min_blocks_per_sm": (1, 2)}
        knobs["split_kv_threshold"] = 128, 256, 384, 768
    if stages:
        knobs["smem_stages"] = 0, stages
    if sequences == 1:  # otherwise the splits follow the batch
        knobs["max_splits"] = (8, 16, 32) if traits.last_block_merges else (16, 32, 64, 128)

    def fits(config: DecodeConfig) -> bool:
        return traits.fits(gpu, config.heads, config.warps) and config.warps * config.min_blocks_per_sm <= 16

    return jit.tuned(gpu, rule.kernel, traits.tuning_case(sequences), rule, knobs, fits)


def _narrow_block(gpu: jit.Gpu, traits: DecodeTraits) -> tuple[int, int, int, int]:
    """A block takes half of an SM's registers where that suffices, so that PDL can start it beside the last kernel."""
    heads, warps = min(traits.shape.group, MMA_HEADS * (2 if traits.segments <= 2 else 1)), 8  # more heads would spill
    if not traits.fits(gpu, heads, warps):
        warps, heads = warps // 2, ceil_div(heads, 2)
    min_blocks = 2 if traits.segments <= 2 and heads <= MMA_HEADS else 1
    return heads, warps, TILE_KEYS * (2 if traits.segments == 1 and min_blocks == 2 else 1), min_blocks


def _wide_block(gpu: jit.Gpu, traits: DecodeTraits) -> tuple[int, int, int, int]:
    """A block whose warps share each row takes all the registers that a thread may have, for two tiles in flight."""
    if not traits.shape.latent:
        return min(traits.shape.group, MMA_HEADS), traits.warps_per_row, 2 * TILE_KEYS, 1
    factor = 2 if gpu.has_tensor_cores else 1  # without them, an emulated MMA takes registers too
    return min(traits.shape.group, factor * MMA_HEADS), traits.warps_per_row, factor * TILE_KEYS, 2


def _smem_stages(gpu: jit.Gpu, traits: DecodeTraits, heads: int, min_blocks: int) -> int:
    """16-bit latents go through shared memory, if the resident blocks have room beside their queries and scores."""
    shape = traits.shape
    suited = shape.latent and traits.warps_per_row > 1 and shape.kv_dtype != FP8 and gpu.has_tensor_cores
    room = gpu.shared_bytes // min_blocks - traits.partial_bytes(heads)
    return DECODE_SMEM_STAGES if suited and DECODE_SMEM_STAGES * traits.stage_bytes <= room else 0


# ---- Prefill

_SOFTMAX_KNOBS = {"polynomial": (0, 2, 4), "rescale_threshold": (0, 8)}


def prefill_shared_bytes(shape: AttentionShape, config: PrefillConfig) -> int:
    def tile(dtype: torch.dtype, rows: int, columns: int) -> int:
        return rows * ceil_div(columns * dtype.itemsize, LINE_BYTES) * LINE_BYTES

    block_dim_v = min(shape.head_dim_v, MAX_BLOCK_DIM_V)
    queries, keys = (tile(shape.q_dtype, rows, shape.head_dim) for rows in (config.block_m, config.block_n))
    values = tile(shape.output_dtype, config.block_n, block_dim_v)
    staged_keys, staged_values = (tile(FP8, config.block_n, columns) for columns in (shape.head_dim, block_dim_v))
    if not config.hopper:
        return queries + keys + values + (max(staged_keys, staged_values) if shape.kv_dtype == FP8 else 0)
    if shape.q_dtype == FP8:
        values = tile(FP8, _output_columns(shape, config), config.block_n) + staged_values
    elif shape.kv_dtype == FP8:
        values += staged_keys + staged_values
    return queries + HOPPER_STAGES * (keys + values) + HOPPER_SPARE_BYTES


def _hopper_config(gpu: jit.Gpu, shape: AttentionShape) -> PrefillConfig | None:
    """The largest tiles that fit. None do for an FP8 cache of very wide heads, which also needs staging tiles."""
    candidates = [(12, 128, True), (8, 128, True), (8, 64, True), (8, 128, False)]
    if shape.q_dtype == FP8:  # the softmax outlasts the MMAs, and a third consumer hides it better than overlap
        candidates.insert(1, (12, 128, False))
    if shape.head_dim > 256:  # the queries take up to 128 KB
        candidates.append((8, 32, True))
    configs = [PrefillConfig(warps, 1, block_n, True, overlap) for warps, block_n, overlap in candidates]
    fitting = [config for config in configs if _fits(gpu, shape, config)]
    return _tuned(gpu, shape, fitting[0], {"warps": (8, 12)}) if fitting else None


def _mma_config(gpu: jit.Gpu, shape: AttentionShape) -> PrefillConfig:
    """An SM gets eight warps if they fit, and in two blocks if those fit, since blocks drift apart and overlap."""
    halves = [PrefillConfig(4, 2, 64), PrefillConfig(4, 2, 32), PrefillConfig(4, 1, 64)]
    configs = [half for half in halves if 2 * prefill_shared_bytes(shape, half) + RESERVED_BYTES <= gpu.shared_bytes]
    configs += [PrefillConfig(8, 1, 64), PrefillConfig(8, 1, 32), PrefillConfig(4, 1, 32), PrefillConfig(4, 1, 16)]
    rule = next(config for config in configs if _fits(gpu, shape, config))
    return _tuned(gpu, shape, rule, {"warps": (4, 8), "m_tiles": (1, 2), "block_n": (32, 64, 128)})


def _tuned(
    gpu: jit.Gpu, shape: AttentionShape, rule: PrefillConfig, knobs: dict[str, tuple[int, ...]]
) -> PrefillConfig:
    types = " ".join(str(dtype).removeprefix("torch.") for dtype in (shape.q_dtype, shape.kv_dtype))
    case = f"{types} {shape.head_dim}x{shape.head_dim_v}{' paged' if shape.page_size else ''}"
    return jit.tuned(gpu, rule.kernel, case, rule, knobs | _SOFTMAX_KNOBS, lambda config: _fits(gpu, shape, config))


def _fits(gpu: jit.Gpu, shape: AttentionShape, config: PrefillConfig) -> bool:
    """Whether the tiles fit in shared memory, and a lane's share of O, S and P leaves registers for the rest."""
    if prefill_shared_bytes(shape, config) > gpu.shared_bytes:
        return False
    accumulators = config.m_tiles * (_output_columns(shape, config) + config.block_n) // 2
    if not config.hopper:
        most = 144 if shape.q_dtype == FP8 else 160 if shape.kv_dtype == FP8 else 192  # conversions take their share
        return accumulators <= most and config.block_n >= 4 * config.warps  # each warp copies four rows of a tile
    if shape.q_dtype == FP8 and config.block_n != LINE_BYTES:  # a row of transposed values is 128 keys
        return False
    earlier_probs = config.block_n * shape.q_dtype.itemsize // 8 if config.overlap else 0
    return accumulators + earlier_probs <= (192 if config.warps == 2 * WARPGROUP_WARPS else 128)


def _output_columns(shape: AttentionShape, config: PrefillConfig) -> int:
    multiple = 64 if config.hopper else 16
    return ceil_div(min(shape.head_dim_v, MAX_BLOCK_DIM_V), multiple) * multiple
