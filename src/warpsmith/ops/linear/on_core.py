"""The launches of a dense product of many tokens, on the matrix core."""

import itertools
from pathlib import Path

from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.matrix import Work, choose_core, source_of, token_bucket

SOURCE = Path(__file__).with_name("gemm_linear.cu")


def launch_on_core(
    gpu: jit.Gpu,
    x: Tensor,
    parts: tuple[Weight, ...],
    bias: Tensor | None,
    y: Tensor,
    residual: Tensor | None,
    scale: float,
) -> None:
    """One launch a part."""
    (tokens, width), heights = x.shape, [part.shape[0] for part in parts]
    aligned = all(height % DIMENSION_MULTIPLE == 0 for height in heights)
    for part, height, end in zip(parts, heights, itertools.accumulate(heights), strict=True):
        case = f"{formats.describe(part)[0].title} {width}"
        core = choose_core(gpu, SOURCE.stem, case, Work(1, token_bucket(tokens), height))
        rows, weight = source_of(gpu, x, core.block_m), source_of(gpu, part, core.block_n)
        kernel = core.kernel(
            gpu,
            SOURCE,
            x.dtype,
            X_SOURCE=rows.name,
            WEIGHT_SOURCE=weight.name,
            OUTPUT=y.dtype,
            HEIGHT=height,
            WIDTH=width,
            ALIGNED=aligned,
            BIASED=bias is not None,
            RESIDUAL=residual is not None,
        )
        first = end - height
        own_bias, *output = (
            whole if whole is None or not first else whole[..., first:] for whole in (bias, y, residual)
        )
        arguments = rows.argument, weight.argument, tokens, y.shape[1], bias_argument(own_bias), tuple(output), scale
        core.launch(gpu, kernel, core.tiles(Work(1, tokens, height)), *arguments)
