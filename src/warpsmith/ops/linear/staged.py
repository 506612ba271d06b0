"""The launches of a dense product of many tokens, on a GPU with no matrix units."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.jit.sizes import ceil_div
from warpsmith.ops import staged
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.staged import TILES, Activations, Arithmetic


def launch_staged(
    gpu: jit.Gpu,
    x: Tensor,
    parts: tuple[Weight, ...],
    bias: Tensor | None,
    y: Tensor,
    residual: Tensor | None,
    scale: float,
) -> None:
    """One launch a part, each in the arithmetic that suits its format. They share the rounded activations."""
    (tokens, width), first_column = x.shape, 0
    inputs: dict[bool, Activations] = {}
    epilogue = y.shape[1], bias_argument(bias), (y, residual), scale
    for part in parts:
        (reader, matrix), height = formats.describe(part), part.shape[0]
        arithmetic = Arithmetic.choose([reader], x.dtype, tokens > staged.DECODE_TOKENS)
        if arithmetic.rounds not in inputs:
            inputs[arithmetic.rounds] = arithmetic.activations(gpu, x)
        blocks = ceil_div(tokens, arithmetic.tile_tokens) * ceil_div(height, TILES.rows)
        kernel = _kernel(gpu, arithmetic, width, x.dtype, y.dtype, staged.BUFFERS)
        kernel.launch(blocks, TILES.threads, inputs[arithmetic.rounds], tokens, matrix, height, first_column, *epilogue)
        first_column += height


@functools.cache
def _kernel(
    gpu: jit.Gpu, arithmetic: Arithmetic, width: int, dtype: torch.dtype, out_dtype: torch.dtype, buffers: int
) -> jit.Kernel:
    return gpu.kernel(
        Path(__file__).with_name("simt_linear.cu"),
        ARITHMETIC=arithmetic.name,
        READER=arithmetic.readers[0].name,
        WIDTH=width,
        ELEMENT=dtype,
        OUTPUT=out_dtype,
        TILE_TOKENS=arithmetic.tile_tokens,
        BUFFERS=buffers,
        **TILES.constants(),
    )
