"""A linear layer with a matrix for each head, as MLA's absorbed projections are."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Reader
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.gemm.config import GemvConfig, gemv_heuristic, macros

MAX_TOKENS = 8  # each reads the weights again, from L2. cuBLAS reads them once, but its launch overlaps no other.


def project_heads(gpu: jit.Gpu | None, x: Tensor, weights: Tensor, y: Tensor) -> None:
    """y[token, head] = weights[head] @ x[token, head], for views of any strides and weights that no kernel writes."""
    if not (
        0 < len(x) <= MAX_TOKENS and formats.is_aligned(x) and x.stride(2) == y.stride(2) == weights.stride(2) == 1
    ):
        gpu = None
    if gpu is not None and not gpu.verified:
        gpu = _checked(gpu, weights)
    if gpu is None:
        torch.bmm(x.transpose(0, 1), weights.mT, out=y.transpose(0, 1))
        return
    (heads, n, k), (reader, matrix) = weights.shape, formats.describe(weights)
    kernel, config = _kernel(gpu, reader, x.dtype, heads, n, k)
    grid = ceil_div(n, config.block_rows), heads, len(x)
    kernel.launch(grid, config.threads, (x, *x.stride()[:2]), matrix, (y, *y.stride()[:2]))


@functools.cache
def _kernel(
    gpu: jit.Gpu, reader: Reader, dtype: torch.dtype, heads: int, n: int, k: int
) -> tuple[jit.Kernel, GemvConfig]:
    config, source = gemv_heuristic(gpu, heads * n, k, reader), Path(__file__).with_name("gemv_heads.cu")
    return gpu.kernel(source, ELEMENT=dtype, READER=reader.name, N=n, K=k, **macros(config)), config


def _checked(gpu: jit.Gpu, weights: Tensor) -> jit.Gpu:
    def run(gpu: jit.Gpu | None, inputs: selfcheck.Inputs) -> list[Tensor]:
        heads, n, k = weights.shape
        x, y = inputs.normal(2, heads, k, dtype=weights.dtype), weights.new_empty((2, heads, n))
        project_heads(gpu, x, inputs.normal(heads, n, k, dtype=weights.dtype), y)
        return [y]

    key = "gemv_heads", tuple(weights.shape), weights.dtype
    return selfcheck.passing("gemv_heads", gpu, weights.device, lambda _: key, selfcheck.against_reference(run))
