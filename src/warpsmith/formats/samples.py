"""Random weights in any format, for whatever times a kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats.encoders import quantize
from warpsmith.formats.quant_formats import FP8_BLOCK, QUANT_FORMATS
from warpsmith.formats.quantized import Quantized
from warpsmith.formats.repack import GGUF_BLOCKS, decode_gguf
from warpsmith.formats.weights import Weight

# A packed weight repeats this many distinct rows in random order: one gather, where encoding would take seconds.
_POOL_ROWS = 1024

# Where a file's block has its FP16 scales. Any bits are valid in the rest of it.
_SCALES_AT = {
    **dict.fromkeys(("IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q8_0", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("Q4_K", "Q5_K", "Q4_1", "Q5_1"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
}
_FLOATS = {"F32": torch.float32, "F16": torch.float16}


def format_named(name: str) -> str:
    full = {"FP8": "FP8_BLOCK"}.get(name.upper(), name.upper())
    if full not in QUANT_FORMATS:
        known = ", ".join(format.removesuffix("_BLOCK") for format in QUANT_FORMATS)
        raise ArgumentError(f"the format is {name!r}, and should be one of {known}")
    return full


def file_bytes(format: str) -> float:
    """The bytes that one weight takes in a file, with its share of the scales. In memory it may take a little more."""
    if format == "FP8_BLOCK":
        return 1 + torch.float32.itemsize / FP8_BLOCK**2
    return GGUF_BLOCKS[format].nbytes / QUANT_FORMATS[format].block


def random_weight(shape: Sequence[int], format: str, generator: torch.Generator) -> Weight:
    """Draw a weight on the generator's device, with rows of a length near 1. BF16 is a plain tensor."""
    return _normal(shape, torch.bfloat16, generator) if format == "BF16" else random_packed(shape, format, generator)


def random_packed(shape: Sequence[int], format: str, generator: torch.Generator) -> Quantized:
    pool_shape = (min(_POOL_ROWS, math.prod(shape[:-1])), shape[-1])
    if format in _SCALES_AT:
        pool = Quantized(random_file_rows(pool_shape, format, generator), format)
    elif format in _FLOATS:
        pool = Quantized(_normal(pool_shape, _FLOATS[format], generator).view(torch.uint8), format)
    else:
        pool = quantize(_normal(pool_shape, torch.float32, generator), format)
    rows = torch.randint(pool_shape[0], tuple(shape[:-1]), generator=generator, device=generator.device)
    return pool._map(lambda plane: plane[rows])


def random_file_rows(shape: Sequence[int], format: str, generator: torch.Generator) -> Tensor:
    """uint8 [..., bytes a row] as a GGUF file has them: random codes, and FP16 scales of either sign."""
    device = generator.device
    size = (math.prod(shape) // QUANT_FORMATS[format].block, GGUF_BLOCKS[format].nbytes)
    blocks = torch.randint(256, size, dtype=torch.uint8, generator=generator, device=device)
    scales = torch.rand(len(_SCALES_AT[format]), len(blocks), 1, generator=generator, device=device) - 0.5
    scales += 0.5 * scales.sign()

    def set_scales(factor: float) -> None:
        for at, values in zip(_SCALES_AT[format], scales, strict=True):
            blocks[:, at : at + 2] = (values * factor).half().view(torch.uint8)

    set_scales(1.0)
    sample = decode_gguf(blocks[:_POOL_ROWS], format)
    set_scales(float(sample.square().mean() * shape[-1]) ** -0.5)
    return blocks.view(*shape[:-1], -1)


def exact_values(weight: Weight) -> Tensor:
    """Decode a weight to FP32 with the format's Python decoder, which shares nothing with the kernels' readers."""
    if isinstance(weight, Tensor):
        return weight.float()
    values = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    weight._decode_rows(values)
    return values


def _normal(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    empty = torch.empty(tuple(shape), dtype=dtype, device=generator.device)
    return empty.normal_(std=shape[-1] ** -0.5, generator=generator)
