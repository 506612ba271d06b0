"""Which kernel computes a linear layer. `select` is the only place that decides."""

import functools
from enum import StrEnum
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.gemm.config import MAX_SMEM_FLOATS, MMA_TOKENS, PASS_TOKENS, gemv_can_normalise
from warpsmith.ops.gemm.gemm import token_bucket
from warpsmith.ops.gemm.imma import imma_takes
from warpsmith.ops.gemm.simt_gemm import takes_dp4a

MAX_TOKENS_BEFORE_CUBLAS = 64  # more are bound by compute, where cuBLAS beats the sm80 mainloop
MAX_SIMT_GEMV_TOKENS = 8  # without tensor cores; each of them reads the weights, and those reads meet in the cache
MAX_IMMA_TOKENS = 4  # its work grows with each token, and the skinny GEMM's with each eight
MAX_PLAIN_IMMA_TOKENS = 2  # where it has no norm's launch to save
MAX_IMMA_BITS = 5  # wider formats are bound by memory either way, and IMMA reads their headers less well
MAX_SKINNY_PRODUCTS = 4 << 20  # multiply-adds an SM, in several passes of the skinny GEMM
MAX_SKINNY_TOKENS = 128
MIN_TALL_ROWS = 256  # an SM, which give each a whole tile of the GEMM
MAX_FEW_ROWS = 512  # of plain floats, as a router has, which the GEMV may read again for each of a few tokens


class LinearTraits(NamedTuple):
    """What the choice of a kernel and its compilation depend on. The weight is a stack of parts that share their K."""

    readers: tuple[Reader, ...]
    ns: tuple[int, ...]  # the rows of each part
    k: int
    dtype: torch.dtype  # the model's
    out_dtype: torch.dtype
    normed: bool = False  # whether an RMS norm comes first
    in_engine: bool = False  # if so, no kernel writes the weights, and cuBLAS may stand in
    router_experts: int = 0  # of a folded router, which only the GEMV and IMMA compute

    @property
    def float_rows(self) -> int:
        """The rows that IMMA cannot multiply."""
        return sum(n for reader, n in zip(self.readers, self.ns, strict=True) if not reader.integer_codes)

    @property
    def float_input_bytes(self) -> int:
        """The static shared memory in which the GEMV normalises x for those rows."""
        return 5 * self.k + 512 if self.normed and self.float_rows else 0


class Kind(StrEnum):
    REFERENCE = "reference"
    CUBLAS = "cublas"
    GEMV = "gemv"
    IMMA = "imma"
    SKINNY_GEMM = "skinny_gemm"
    GEMM = "gemm"
    SIMT_GEMM = "simt_gemm"


class Plan(NamedTuple):
    """How a layer runs. Token counts with equal plans launch the same kernels, and any plan can be captured."""

    kind: Kind
    bucket: int = 0  # the tokens that the tiles are chosen for
    fuses_norm: bool = False  # if not, a layer's norm is a launch before it
    dp4a: tuple[bool, ...] = ()  # for each part of a SIMT GEMM, whether it takes int8 activations


@functools.lru_cache(maxsize=1 << 14)
def select(gpu: jit.Gpu | None, layer: LinearTraits, tokens: int) -> Plan:
    """The plan for so many tokens. It compiles nothing."""
    if gpu is None:
        return Plan(Kind.REFERENCE)
    few = tokens <= MAX_IMMA_TOKENS and layer.float_rows <= MAX_FEW_ROWS
    if few and _imma_takes(gpu, layer, bucket := token_bucket(tokens)):
        return Plan(Kind.IMMA, bucket, layer.normed)
    if few and layer.normed and layer.float_rows == sum(layer.ns) and layer.k <= MAX_SMEM_FLOATS:
        return Plan(Kind.GEMV, fuses_norm=True)
    if tokens <= (1 if gpu.has_tensor_cores else MAX_SIMT_GEMV_TOKENS):
        return Plan(Kind.GEMV, fuses_norm=layer.normed and gemv_can_normalise(tokens, layer.k))
    if not gpu.has_tensor_cores:
        return Plan(Kind.SIMT_GEMM, dp4a=tuple(takes_dp4a([reader], tokens) for reader in layer.readers))
    if _skinny_is_faster(gpu, layer, tokens):
        return Plan(Kind.SKINNY_GEMM, min(max(MMA_TOKENS, token_bucket(tokens)), PASS_TOKENS))
    if layer.in_engine and cublas_is_faster(gpu, tokens):
        return Plan(Kind.CUBLAS)
    return Plan(Kind.GEMM, token_bucket(tokens))


def _skinny_is_faster(gpu: jit.Gpu, layer: LinearTraits, tokens: int) -> bool:
    """It passes over the weights once for each PASS_TOKENS, and each of its blocks reads x for a few rows only.

    The GEMM does neither, but it does not split K, and so leaves most SMs idle on a small layer.
    """
    n = sum(layer.ns)
    if tokens > PASS_TOKENS:
        return layer.in_engine and skinny_passes_pay(gpu, n, layer.k, tokens)
    tall = gpu.hopper and not layer.float_rows and n >= MIN_TALL_ROWS * gpu.num_sms
    return not tall or 2 * tokens <= PASS_TOKENS


def skinny_passes_pay(gpu: jit.Gpu, n: int, k: int, tokens: int) -> bool:
    return tokens <= MAX_SKINNY_TOKENS and n * k * token_bucket(tokens) <= MAX_SKINNY_PRODUCTS * gpu.num_sms


def _imma_takes(gpu: jit.Gpu, layer: LinearTraits, tokens: int) -> bool:
    packed = [reader for reader in layer.readers if reader.is_quantized]
    integers = bool(packed) and all(reader.integer_codes for reader in packed)
    if not integers or (tokens > MAX_PLAIN_IMMA_TOKENS and not layer.normed):
        return False
    bits = min(reader.bits for reader in packed)
    floats_fit = not layer.float_input_bytes or layer.k <= MAX_SMEM_FLOATS
    return bits <= MAX_IMMA_BITS and floats_fit and imma_takes(gpu, tokens, layer.k, layer.float_input_bytes)


def cublas_is_faster(gpu: jit.Gpu, tokens: int) -> bool:
    return gpu.has_cublas and gpu.has_tensor_cores and not gpu.hopper and tokens > MAX_TOKENS_BEFORE_CUBLAS
