"""Which kernels compute a hyper-connection. `select` is the only place that decides."""

import functools
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.formats import Reader
from warpsmith.jit.sizes import ceil_div

# These mirror hyper.cuh and weight_tile.cuh.
THREADS = 256
TILE_ROWS = 16

MAX_FUSED_TOKENS = 128  # with fewer, a GEMM has too few tiles for so narrow a product
MAX_SIMT_FUSED_TOKENS = 8  # without tensor cores
MAX_BLOCK_VALUES = 20480  # of a block's tokens: 40 KB of shared memory, and 80 registers of each thread


class HyperTraits(NamedTuple):
    """What the choice of kernels and their compilation depend on."""

    streams: int
    hidden: int
    rank: int
    down: Reader
    up: Reader
    injects: bool
    dtype: torch.dtype
    epsilon: float

    @property
    def down_tiles(self) -> int:
        """The last is for `inject`."""
        return ceil_div(self.rank, TILE_ROWS) + self.injects


class Plan(NamedTuple):
    """Either `hyper_down` and `hyper_up`, or else two linear layers between `hyper_norm` and `hyper_mix`."""

    block_tokens: int  # of the first two, or 0 for the others


@functools.lru_cache(maxsize=1 << 12)
def select(gpu: jit.Gpu, layer: HyperTraits, tokens: int) -> Plan:
    few = tokens <= (MAX_FUSED_TOKENS if gpu.has_tensor_cores else MAX_SIMT_FUSED_TOKENS)
    if not few or layer.hidden % layer.down.vec or layer.rank % layer.up.vec:
        return Plan(0)
    fitting = [count for count in (1, 4, 8) if count * max(layer.hidden, layer.rank) <= MAX_BLOCK_VALUES]
    return Plan(next((count for count in fitting if count >= tokens), max(fitting, default=0)))
