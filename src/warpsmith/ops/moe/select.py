"""Which kernels compute an MoE layer, and what they fuse. `select` is the only place that decides."""

import functools
from enum import StrEnum
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.gemm.config import MAX_SMEM_FLOATS, MMA_TOKENS, PASS_TOKENS, gemv_can_normalise
from warpsmith.ops.gemm.gemm import token_bucket
from warpsmith.ops.gemm.imma import STEP_VALUES, imma_takes
from warpsmith.ops.gemm.simt_gemm import takes_dp4a
from warpsmith.ops.linear.select import MAX_IMMA_TOKENS, cublas_is_faster, skinny_passes_pay

MAX_REPEATS = 1.25  # reads of each distinct expert, up to which L2 absorbs the GEMV's repeated reads
MAX_GEMV_ASSIGNMENTS = 512  # with more, the skinny GEMM's sort costs nothing by comparison
MAX_SIMT_GEMV_REPEATS = 2  # tokens an expert, on average, up to which a GPU without tensor cores takes the GEMV
SKINNY_ASSIGNMENTS = 1024  # in one launch; twice as many for quantised weights, if a block has the shared memory
MAX_IN_PLACE_REPEATS = 2 * MMA_TOKENS  # more tokens an expert would read nearly all offloaded ones, and some twice
MAX_IMMA_REPEATS = 1.7  # reads of each distinct expert, up to which IMMA beats the skinny GEMM's one
MIN_IMMA_WEIGHTS = 64 << 20  # for one token; with fewer the launches bind, and the GEMV's are a little shorter
MAX_NARROW_VALUES = 48  # intermediate ones an SM, up to which a lone expert leaves half of the skinny GEMM's warps idle
MAX_WIDENING = 2  # of a shared expert's vectors, to keep step with the routed ones; more would take too many registers
_LARGE_SHARED_BYTES = 160 << 10

# On this GPU, `torch.grouped_mm` has instructions that our mainloops lack.
GROUPED_MM_ARCH, GROUPED_MM_ASSIGNMENTS, GROUPED_MM_EXPERTS = "sm_100", 2048, 1024


class Shape(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


class Caller(StrEnum):
    """Who runs the layer, and so where its routing comes from."""

    PUBLIC = "public"  # `moe`, which is given the ids and their weights
    ROUTED = "routed"  # the engine, after a norm and with a router
    DENSE = "dense"  # the engine, after a norm and with one expert that every token takes


class SharedTraits(NamedTuple):
    """A shared expert that could be so many more slots of the routed experts."""

    slots: int
    readers: tuple[Reader, ...]


class MoeTraits(NamedTuple):
    """What the choice of kernels depends on."""

    shape: Shape
    readers: tuple[Reader, ...]  # of gate, up and down
    dtype: torch.dtype  # the model's
    caller: Caller = Caller.PUBLIC
    plain_bf16: bool = False  # whether all three are aligned BF16 tensors
    offloaded: bool = False
    shared: SharedTraits | None = None
    lone: bool = False  # whether the engine gives every token this one expert, at weight 1 or under a sigmoid
    normed: bool = True  # in the engine, whether an RMS norm comes first


class Kind(StrEnum):
    REFERENCE = "reference"
    LINEAR = "linear"  # a dense MLP as three linear layers, each with a plan
    STACKED = "stacked"  # a lone expert as two: gate, up and any router in one stack, and then down
    GROUPED_MM = "grouped_mm"  # PyTorch's
    GEMV = "gemv"
    IMMA = "imma"
    SKINNY_GEMM = "skinny_gemm"
    GROUPED_GEMM = "grouped_gemm"
    SIMT_GEMM = "simt_gemm"


class Bucket(StrEnum):
    """The token counts that share a config of the GEMV or the skinny GEMM. The tuning table has these names."""

    NORMED = "normed"  # one token, with the norm fused
    ONE = "one"
    FEW = "few"  # experts hardly repeat
    ONE_TILE = "one_tile"  # they do, but one tile of tokens holds nearly every expert's
    MULTI_TILE = "multi_tile"


class Plan(NamedTuple):
    """How a layer runs. Token counts with equal plans launch the same kernels, and any plan can be captured."""

    kind: Kind
    bucket: Bucket | int = 0  # for IMMA and the grouped GEMM, the tokens that their tiles are chosen for
    fuses_top_k: bool = False  # if not, `route` is a launch after the router
    fuses_shared: bool = False  # if not, a shared expert is a second layer
    gathers: bool = False  # whether offloaded experts are first copied to the device, and not read in place
    dp4a: tuple[bool, ...] = ()  # for each half of a SIMT GEMM, whether it takes int8 activations
    fuses_norm: bool = False  # if not, the engine's norm is a launch before the router


@functools.lru_cache(maxsize=1 << 14)
def select(gpu: jit.Gpu | None, layer: MoeTraits, tokens: int) -> Plan:
    """The plan for so many tokens. It compiles nothing. It assumes uniform routing; any other is only slower."""
    if layer.caller is Caller.DENSE and (gpu is None or cublas_is_faster(gpu, tokens)):
        return Plan(Kind.LINEAR)
    if gpu is None:
        return Plan(Kind.REFERENCE)

    experts, top_k, hidden, intermediate = layer.shape
    assignments = tokens * top_k
    distinct = experts * (1 - max(0, 1 - top_k / experts) ** tokens)
    few_repeats = assignments <= min(MAX_REPEATS * distinct, MAX_GEMV_ASSIGNMENTS)
    if layer.lone and gpu.has_tensor_cores and tokens > 1 and _stack_is_faster(gpu, layer.shape, tokens):
        return Plan(Kind.STACKED, token_bucket(tokens))
    large = tokens > 1 or 3 * top_k * hidden * intermediate >= MIN_IMMA_WEIGHTS
    if large and assignments <= MAX_IMMA_REPEATS * distinct and (plan := _imma_plan(gpu, layer, tokens)):
        return plan
    if tokens == 1 or few_repeats or (not gpu.has_tensor_cores and assignments <= MAX_SIMT_GEMV_REPEATS * experts):
        normed = layer.caller is not Caller.PUBLIC and layer.normed and gemv_can_normalise(tokens, hidden)
        bucket = Bucket.NORMED if normed else Bucket.ONE if tokens == 1 else Bucket.FEW
        return Plan(
            Kind.GEMV, bucket, layer.caller is Caller.ROUTED, _gemv_takes_shared(layer, tokens), fuses_norm=normed
        )

    # From here on, only the skinny GEMM can read offloaded experts in place.
    if not gpu.has_tensor_cores:
        dp4a = takes_dp4a(layer.readers[:2], tokens), takes_dp4a(layer.readers[2:], tokens)
        return Plan(Kind.SIMT_GEMM, gathers=layer.offloaded, dp4a=dp4a)
    most = min(skinny_assignments(gpu, layer), PASS_TOKENS * experts)  # with more it would read the weights twice
    if assignments <= most:
        bucket = Bucket.ONE_TILE if 2 * assignments <= MMA_TOKENS * experts else Bucket.MULTI_TILE
        return Plan(Kind.SKINNY_GEMM, bucket, gathers=layer.offloaded and assignments > MAX_IN_PLACE_REPEATS * experts)
    has_grouped_mm = gpu.arch == GROUPED_MM_ARCH and not gpu.restricted
    if has_grouped_mm and layer.plain_bf16 and assignments > GROUPED_MM_ASSIGNMENTS and experts < GROUPED_MM_EXPERTS:
        return Plan(Kind.GROUPED_MM, gathers=layer.offloaded)
    return Plan(Kind.GROUPED_GEMM, token_bucket(tokens), gathers=layer.offloaded)


def _stack_is_faster(gpu: jit.Gpu, shape: Shape, tokens: int) -> bool:
    """For a lone expert. The MoE kernels do not split K in their first half, so few rows leave most SMs idle."""
    if tokens > PASS_TOKENS:
        return skinny_passes_pay(gpu, 2 * shape.intermediate + 1, shape.hidden, tokens)
    return tokens <= MAX_IMMA_TOKENS or shape.intermediate <= MAX_NARROW_VALUES * gpu.num_sms


def skinny_assignments(gpu: jit.Gpu, layer: MoeTraits) -> int:
    """The most in one launch of the skinny GEMM. It dequantises faster than the grouped GEMM while tiles are short."""
    longer = layer.readers[0].is_quantized and MMA_TOKENS * layer.shape.experts >= 2 * SKINNY_ASSIGNMENTS
    return SKINNY_ASSIGNMENTS * (2 if longer and gpu.shared_bytes >= _LARGE_SHARED_BYTES else 1)


def _imma_plan(gpu: jit.Gpu, layer: MoeTraits, tokens: int) -> Plan | None:
    _, top_k, hidden, intermediate = layer.shape

    def takes(readers: tuple[Reader, ...], slots: int) -> bool:
        integers = readers[0] == readers[1] and all(reader.integer_codes for reader in readers)
        whole = intermediate % STEP_VALUES == 0
        return integers and whole and imma_takes(gpu, 1, hidden) and imma_takes(gpu, 1, slots * intermediate)

    if not takes(layer.readers, top_k):
        return None
    shared = layer.shared
    fuses_shared = shared is not None and _shared_gains(layer, tokens) and takes(shared.readers, top_k + shared.slots)
    normed = layer.caller is not Caller.PUBLIC and layer.normed and tokens <= MAX_IMMA_TOKENS  # as the router can
    return Plan(Kind.IMMA, token_bucket(tokens), layer.caller is Caller.ROUTED, fuses_shared, fuses_norm=normed)


def _shared_gains(layer: MoeTraits, tokens: int) -> bool:
    """Whether a shared expert is faster as more slots of the routed ones, although each token then reads it again."""
    top_k = layer.shape.top_k
    return layer.shared is not None and (tokens == 1 or top_k + layer.shared.slots <= MAX_REPEATS * top_k)


def _gemv_takes_shared(layer: MoeTraits, tokens: int) -> bool:
    if layer.shared is None or not _shared_gains(layer, tokens):
        return False
    shared, routed, hidden = layer.shared.readers, layer.readers, layer.shape.hidden
    # The first half keeps x in shared memory once for each length of vector. The second widens the shared vectors.
    one_layout = len({max(gate.vec, up.vec) for gate, up, _ in (shared, routed)}) == 1
    input_fits = one_layout or 2 * hidden <= MAX_SMEM_FLOATS
    return input_fits and shared[2].vec <= routed[2].vec <= MAX_WIDENING * shared[2].vec
