"""The launches of a dense product of many tokens, on the matrix core."""

from pathlib import Path

from torch import Tensor

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.ops.epilogue import bias_argument
from warpsmith.ops.matrix import Work, choose_core, source_of, token_bucket

SOURCE = Path(__file__).with_name("core_linear.cu")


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
    (tokens, width), first_output = x.shape, 0
    aligned = all(part.shape[0] % DIMENSION_MULTIPLE == 0 for part in parts)
    for part in parts:
        height = part.shape[0]
        case = f"{formats.describe(part)[0].name} {width}"
        core = choose_core(gpu, SOURCE.stem, case, Work(1, token_bucket(tokens), height))
        rows, weight = source_of(gpu, x, core.rows), source_of(gpu, part, core.columns)
        sizes = {"HEIGHT": height, "WIDTH": width, "ALIGNED": aligned}
        kernel = core.kernel(
            gpu, SOURCE, x.dtype, X_SOURCE=rows.name, WEIGHT_SOURCE=weight.name, OUTPUT=y.dtype, **sizes
        )
        epilogue = first_output, y.shape[1], bias_argument(bias), (y, residual), scale
        core.launch(gpu, kernel, core.tiles(Work(1, tokens, height)), rows.argument, weight.argument, tokens, *epilogue)
        first_output += height
