"""Random weights in any format, for whatever times a kernel."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats.bits import spread
from warpsmith.formats.encoders import quantize
from warpsmith.formats.quant_formats import FP8_BLOCK, INT4_GROUPS, NVFP4_SPAN, QUANT_FORMATS
from warpsmith.formats.quantized import Quantized
from warpsmith.formats.repack import GGUF_BLOCKS, decode_gguf
from warpsmith.formats.weights import Weight

# A packed weight draws each block from one of this many rows: one gather, where encoding would take seconds.
_POOL_ROWS = 1024

# Where a file's block has its FP16 scales. Any bits are valid in the rest of it.
_SCALES_AT = {
    **dict.fromkeys(("IQ4_XS", "IQ4_NL", "Q4_0", "Q5_0", "Q8_0", "IQ3_S", "IQ3_XXS"), (0,)),
    **dict.fromkeys(("IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "Q2_0", "Q1_0"), (0,)),
    **dict.fromkeys(("Q4_K", "Q5_K", "Q4_1", "Q5_1"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "IQ1_M": (49,),  # a nibble of it atop every other byte from there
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
    if format == "NVFP4":
        return 1 / 2 + 1 / NVFP4_SPAN
    if format in INT4_GROUPS:
        return 1 / 2 + (torch.float16.itemsize + 1 / 2) / INT4_GROUPS[format]
    return GGUF_BLOCKS[format].nbytes / QUANT_FORMATS[format].block


def random_weight(shape: Sequence[int], format: str, generator: torch.Generator) -> Weight:
    """Draw a weight on the generator's device, with rows of a length near 1. BF16 is a plain tensor."""
    if format == "BF16":
        return _normal(shape, torch.bfloat16, generator, shape[-1] ** -0.5)
    return random_packed(shape, format, generator)


def random_packed(shape: Sequence[int], format: str, generator: torch.Generator) -> Quantized:
    return drawn_from(random_pool(shape, format, generator, shape[-1] ** -0.5), shape, generator)


def random_pool(shape: Sequence[int], format: str, generator: torch.Generator, deviation: float) -> Quantized:
    """The rows from which a weight of this shape is drawn."""
    shape = min(_POOL_ROWS, math.prod(shape[:-1])), shape[-1]
    if format in _SCALES_AT:
        return Quantized(random_file_rows(shape, format, generator, deviation), format)
    if format in _FLOATS:
        return Quantized(_normal(shape, _FLOATS[format], generator, deviation).view(torch.uint8), format)
    if format == "NVFP4" or format in INT4_GROUPS:
        return _random_nibbles(shape, format, generator, deviation)
    return quantize(_normal(shape, torch.float32, generator, deviation), format)


def drawn_from(pool: Quantized, shape: Sequence[int], generator: torch.Generator) -> Quantized:
    """Each block comes from its own column of a random row of the pool, so that no two rows are alike."""
    rows, columns, _ = pool._codes.shape
    picks = torch.randint(rows, (*shape[:-1], columns), generator=generator, device=generator.device)
    blocks = picks * columns + torch.arange(columns, device=generator.device)
    return pool._map(lambda plane: plane.flatten(0, 1)[blocks])


def random_file_rows(
    shape: Sequence[int], format: str, generator: torch.Generator, deviation: float | None = None
) -> Tensor:
    """uint8 [..., bytes a row] as a GGUF file has them: random codes, and FP16 scales of either sign."""
    blocks = _bytes((math.prod(shape) // QUANT_FORMATS[format].block, GGUF_BLOCKS[format].nbytes), generator)
    scales = torch.rand(len(_SCALES_AT[format]), len(blocks), 1, generator=generator, device=generator.device) - 0.5
    scales += 0.5 * scales.sign()

    def set_scales(factor: float) -> None:
        for at, values in zip(_SCALES_AT[format], scales, strict=True):
            halves = (values * factor).half().view(torch.uint8)
            if format == "IQ1_M":
                blocks[:, at::2] = blocks[:, at::2] & 15 | spread(halves, 4, 1) << 4
            else:
                blocks[:, at : at + 2] = halves

    set_scales(1.0)
    set_scales((deviation or shape[-1] ** -0.5) / float(_rms(decode_gguf(blocks[:_POOL_ROWS], format))))
    return blocks.view(*shape[:-1], -1)


def _random_nibbles(shape: tuple[int, int], format: str, generator: torch.Generator, deviation: float) -> Quantized:
    """NVFP4 or INT4, with scales that vary as a trained weight's do."""
    rows, width = shape
    codes = _bytes((rows, width // 2), generator)
    groups = rows, width // INT4_GROUPS.get(format, NVFP4_SPAN)
    scales, zeros = (
        1 + torch.rand(groups, generator=generator, device=generator.device),
        7 + _bytes(groups, generator) % 2,
    )

    def scaled(factor: Tensor) -> Quantized:
        if format == "NVFP4":
            return Quantized(codes, format, scales=scales.to(torch.float8_e4m3fn), global_scale=factor)
        return Quantized(codes, format, scales=scales * factor, zeros=zeros)

    return scaled(deviation / _rms(exact_values(scaled(scales.new_ones(())))))


def exact_values(weight: Weight) -> Tensor:
    """Decode a weight to FP32 with the format's Python decoder, which shares nothing with the kernels' readers."""
    if isinstance(weight, Tensor):
        return weight.float()
    values = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
    weight._decode_rows(values)
    return values


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()


def _bytes(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return torch.randint(256, tuple(shape), dtype=torch.uint8, generator=generator, device=generator.device)


def _normal(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator, deviation: float) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device=generator.device).normal_(std=deviation, generator=generator)
