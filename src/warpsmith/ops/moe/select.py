"""Which kernels compute an MoE layer, and what they fuse. `select` is the only place that decides."""

import functools
from enum import StrEnum
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.gemm.config import MAX_SMEM_FLOATS, MMA_TOKENS, PASS_TOKENS, gemv_can_normalise
from warpsmith.ops.gemm.gemm import token_bucket
from warpsmith.ops.gemm.simt_gemm import takes_dp4a
from warpsmith.ops.linear.select import cublas_is_faster

MAX_REPEATS = 1.25  # reads of each distinct expert, up to which L2 absorbs the GEMV's repeated reads
MAX_GEMV_ASSIGNMENTS = 512  # with more, the skinny GEMM's sort costs nothing by comparison
MAX_SIMT_GEMV_REPEATS = 2  # tokens an expert, on average, up to which a GPU without tensor cores takes the GEMV
MAX_SKINNY_ASSIGNMENTS = 1024  # in one launch
MAX_IN_PLACE_REPEATS = 2 * MMA_TOKENS  # more tokens an expert would read nearly all offloaded ones, and some twice
MAX_WIDENING = 2  # of a shared expert's vectors, to keep step with the routed ones; more would take too many registers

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
    normed: bool = True  # in the engine, whether an RMS norm comes first


class Kind(StrEnum):
    REFERENCE = "reference"
    LINEAR = "linear"  # a dense MLP as three linear layers, each with a plan
    GROUPED_MM = "grouped_mm"  # PyTorch's
    GEMV = "gemv"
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
    bucket: Bucket | int = 0  # for a grouped GEMM, the tokens that its tiles are chosen for
    fuses_top_k: bool = False  # if not, `route` is a launch after the router
    fuses_shared: bool = False  # if not, a shared expert is a second layer
    gathers: bool = False  # whether offloaded experts are first copied to the device, and not read in place
    dp4a: tuple[bool, ...] = ()  # for each half of a SIMT GEMM, whether it takes int8 activations

    @property
    def fuses_norm(self) -> bool:
        return self.bucket is Bucket.NORMED


@functools.lru_cache(maxsize=1 << 14)
def select(gpu: jit.Gpu | None, layer: MoeTraits, tokens: int) -> Plan:
    """The plan for so many tokens. It compiles nothing. It assumes uniform routing; any other is only slower."""
    if layer.caller is Caller.DENSE and (gpu is None or cublas_is_faster(gpu, tokens)):
        return Plan(Kind.LINEAR)
    if gpu is None:
        return Plan(Kind.REFERENCE)

    experts, top_k, hidden, _ = layer.shape
    assignments = tokens * top_k
    distinct = experts * (1 - max(0, 1 - top_k / experts) ** tokens)
    few_repeats = assignments <= min(MAX_REPEATS * distinct, MAX_GEMV_ASSIGNMENTS)
    if tokens == 1 or few_repeats or (not gpu.has_tensor_cores and assignments <= MAX_SIMT_GEMV_REPEATS * experts):
        normed = layer.caller is not Caller.PUBLIC and layer.normed and gemv_can_normalise(tokens, hidden)
        bucket = Bucket.NORMED if normed else Bucket.ONE if tokens == 1 else Bucket.FEW
        return Plan(Kind.GEMV, bucket, layer.caller is Caller.ROUTED, _gemv_takes_shared(layer, tokens))

    # From here on, only the skinny GEMM can read offloaded experts in place.
    if not gpu.has_tensor_cores:
        dp4a = takes_dp4a(layer.readers[:2], tokens), takes_dp4a(layer.readers[2:], tokens)
        return Plan(Kind.SIMT_GEMM, gathers=layer.offloaded, dp4a=dp4a)
    if assignments <= min(MAX_SKINNY_ASSIGNMENTS, PASS_TOKENS * experts):  # with more it would read the weights twice
        bucket = Bucket.ONE_TILE if 2 * assignments <= MMA_TOKENS * experts else Bucket.MULTI_TILE
        return Plan(Kind.SKINNY_GEMM, bucket, gathers=layer.offloaded and assignments > MAX_IN_PLACE_REPEATS * experts)
    has_grouped_mm = gpu.arch == GROUPED_MM_ARCH and not gpu.restricted
    if has_grouped_mm and layer.plain_bf16 and assignments > GROUPED_MM_ASSIGNMENTS and experts < GROUPED_MM_EXPERTS:
        return Plan(Kind.GROUPED_MM, gathers=layer.offloaded)
    return Plan(Kind.GROUPED_GEMM, token_bucket(tokens), gathers=layer.offloaded)


def _gemv_takes_shared(layer: MoeTraits, tokens: int) -> bool:
    """Whether the GEMVs can compute the shared expert, and gain by it although each token then reads it again."""
    if layer.shared is None:
        return False
    (slots, shared), routed, (_, top_k, hidden, _) = layer.shared, layer.readers, layer.shape
    few_repeats = tokens == 1 or top_k + slots <= MAX_REPEATS * top_k
    # The first half keeps x in shared memory once for each length of vector. The second widens the shared vectors.
    one_layout = len({max(gate.vec, up.vec) for gate, up, _ in (shared, routed)}) == 1
    input_fits = one_layout or 2 * hidden <= MAX_SMEM_FLOATS
    return few_repeats and input_fits and shared[2].vec <= routed[2].vec <= MAX_WIDENING * shared[2].vec
