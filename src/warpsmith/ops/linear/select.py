"""Which kernel computes a linear layer. `select` is the only place that decides."""

import functools
from enum import StrEnum
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.ops.gemm.config import MMA_TOKENS, PASS_TOKENS, gemv_can_normalise
from warpsmith.ops.gemm.gemm import token_bucket
from warpsmith.ops.gemm.simt_gemm import takes_dp4a

MAX_TOKENS_BEFORE_CUBLAS = 64  # more are bound by compute, where cuBLAS beats the sm80 mainloop
MAX_SIMT_GEMV_TOKENS = 8  # without tensor cores; each of them reads the weights, and those reads meet in the cache


class LinearTraits(NamedTuple):
    """What the choice of a kernel and its compilation depend on. The weight is a stack of parts that share their K."""

    readers: tuple[Reader, ...]
    ns: tuple[int, ...]  # the rows of each part
    k: int
    dtype: torch.dtype  # the model's
    out_dtype: torch.dtype
    normed: bool = False  # whether an RMS norm comes first
    in_engine: bool = False  # if so, no kernel writes the weights, and cuBLAS may stand in
    router_experts: int = 0  # of a folded router, which only the GEMV computes


class Kind(StrEnum):
    REFERENCE = "reference"
    CUBLAS = "cublas"
    GEMV = "gemv"
    SKINNY_GEMM = "skinny_gemm"
    GEMM = "gemm"
    SIMT_GEMM = "simt_gemm"


class Plan(NamedTuple):
    """How a layer runs. Token counts with equal plans launch the same kernels, and any plan can be captured."""

    kind: Kind
    bucket: int = 0  # the tokens that the tiles of a skinny GEMM or a GEMM are chosen for
    fuses_norm: bool = False  # if not, a layer's norm is a launch before it
    dp4a: tuple[bool, ...] = ()  # for each part of a SIMT GEMM, whether it takes int8 activations


@functools.lru_cache(maxsize=1 << 14)
def select(gpu: jit.Gpu | None, layer: LinearTraits, tokens: int) -> Plan:
    """The plan for so many tokens. It compiles nothing."""
    if gpu is None:
        return Plan(Kind.REFERENCE)
    if tokens <= (1 if gpu.has_tensor_cores else MAX_SIMT_GEMV_TOKENS):
        return Plan(Kind.GEMV, fuses_norm=layer.normed and gemv_can_normalise(tokens, layer.k))
    if not gpu.has_tensor_cores:
        return Plan(Kind.SIMT_GEMM, dp4a=tuple(takes_dp4a([reader], tokens) for reader in layer.readers))
    if tokens <= PASS_TOKENS:  # more would take the skinny GEMM a second pass over the weights
        return Plan(Kind.SKINNY_GEMM, max(MMA_TOKENS, token_bucket(tokens)))
    if layer.in_engine and cublas_is_faster(gpu, tokens):
        return Plan(Kind.CUBLAS)
    return Plan(Kind.GEMM, token_bucket(tokens))


def cublas_is_faster(gpu: jit.Gpu, tokens: int) -> bool:
    return gpu.has_cublas and gpu.has_tensor_cores and not gpu.hopper and tokens > MAX_TOKENS_BEFORE_CUBLAS
