"""Token ids to the FP32 residual stream."""

import functools
from pathlib import Path

import torch

from warpsmith import formats, jit
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops.checks import kernels_for
from warpsmith.ops.cpu import cpu_for

THREADS = 128


def embed(table: formats.Weight, tokens: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    """scale * table[tokens] in float32, for int32 `tokens` that the caller has checked. A padding row's may be -1."""
    if cpu := cpu_for(tokens.device, torch.float32 if isinstance(table, formats.Quantized) else table.dtype):
        return cpu.embed(table, tokens, scale)
    gpu = jit.gpu_for(tokens.device) if isinstance(table, formats.Quantized) else kernels_for(tokens, table.dtype)
    if gpu is not None and not gpu.verified:
        gpu = _checked(gpu, table)
    if gpu is None:
        return formats.rows_of(table, tokens.clamp(min=0)).float() * scale
    height, width = table.shape
    reader, matrix = formats.describe(table)
    y = tokens.new_empty((len(tokens), width), dtype=torch.float32)
    if len(tokens):
        grid = len(tokens), ceil_div(width // reader.vec, THREADS)
        _kernel(gpu, reader, height, width).launch(grid, THREADS, matrix, tokens.contiguous(), float(scale), y)
    return y


@functools.cache
def _kernel(gpu: jit.Gpu, reader: formats.Reader, height: int, width: int) -> jit.Kernel:
    source = Path(__file__).with_name("embed.cu")
    return gpu.kernel(source, READER=reader.name, HEIGHT=height, WIDTH=width, THREADS=THREADS)


def _checked(gpu: jit.Gpu, table: formats.Weight) -> jit.Gpu:
    """The self-check, on some rows of the real table."""

    def trial(gpu: jit.Gpu, inputs: selfcheck.Inputs) -> list[selfcheck.Comparison]:
        tokens = inputs.integers(selfcheck.some_rows(table.shape[0]))
        expected = formats.rows_of(table, tokens).double() * 0.75
        selfcheck.require_signal(expected, torch.float32)
        return [selfcheck.Comparison(embed(table, tokens, 0.75), expected, selfcheck.ROUNDING[torch.float32])]

    key = "embed", formats.describe(table)[0], tuple(table.shape)
    return selfcheck.passing("embed", gpu, table.device, lambda _: key, trial)
