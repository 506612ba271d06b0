"""Plain weights to quantised ones, by rounding: no calibration data is used."""

import functools

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats.bits import write
from warpsmith.formats.quant_formats import (
    DOUBLED_E2M1,
    FP8_BLOCK,
    NON_LINEAR,
    QUANT_FORMATS,
    Fields,
    Planes,
    halved_power,
)
from warpsmith.formats.quantized import Quantized, assemble

FP8_LARGEST = 448.0
HALF_LARGEST = 65504.0
_PLAIN = torch.bfloat16, torch.float16, torch.float32, torch.float64


def quantize(weight: Tensor, format: str) -> Quantized:
    """Round `weight` [..., N, K] to "Q8_0", "IQ4_XS", "MXFP4" or "FP8_BLOCK" ("FP8" for short), on its device."""
    quant = QUANT_FORMATS[encodable(format)]
    if not isinstance(weight, Tensor) or weight.dtype not in _PLAIN:
        found = weight.dtype if isinstance(weight, Tensor) else f"a {type(weight).__name__}"
        raise ArgumentError(f"weight is {found}; it should be a floating-point tensor of 16 bits or more")
    multiple = width_multiple(quant.name)
    if weight.ndim < 2 or weight.numel() == 0 or weight.shape[-1] % multiple:
        raise ArgumentError(
            f"weight has shape {list(weight.shape)}; for {quant.name} it should be [..., N, K], "
            f"with K a multiple of {multiple}"
        )
    weight = weight.detach()
    if not torch.stack(weight.aminmax()).float().isfinite().all():
        raise ArgumentError("weight holds NaN or infinity; it should be finite in float32")
    if quant.name == "FP8_BLOCK":
        return _fp8(weight)
    rows, encode = weight.reshape(-1, weight.shape[-1]), _ENCODERS[quant.name]

    def read_rows(part: slice) -> Planes:
        return quant.pack(*encode(rows[part].float().contiguous().view(-1, quant.block)))

    return assemble(weight.shape, quant, weight.device, read_rows)


def encodable(format: str) -> str:
    """The full name of a format that `quantize` can make."""
    name = format.upper() if isinstance(format, str) else ""
    name = "FP8_BLOCK" if name == "FP8" else name
    if name not in (*_ENCODERS, "FP8_BLOCK"):
        raise ArgumentError(f"format is {format!r}; it should be one of {', '.join(_ENCODERS)}, FP8")
    return name


def width_multiple(format: str) -> int:
    """What the length of a row must be a multiple of."""
    quant = QUANT_FORMATS[format]
    return quant.run if format in ("FP8_BLOCK", "NVFP4") else max(quant.block, quant.run)  # these pad their last block


def _q8_0(blocks: Tensor) -> Fields:
    scale = blocks.abs().amax(1, keepdim=True) / 127
    codes = (blocks * _inverse(scale)).round().clamp(-127, 127)
    return (codes + 128).to(torch.uint8), _half(scale)


def _mxfp4(blocks: Tensor) -> Fields:
    """The scale is the specification's, which puts the largest value in E2M1's last binade."""
    exponents = ((blocks.abs().amax(1, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
    sizes = _nearest(DOUBLED_E2M1[:8], (blocks / halved_power(exponents)).abs())
    return (sizes + 8 * ((blocks < 0) & (sizes > 0))).to(torch.uint8), exponents.to(torch.uint8)


def _iq4_xs(blocks: Tensor) -> Fields:
    """Each span tries its largest weight near either end of the codebook, and keeps the least-squares best."""
    spans = blocks.view(-1, 32)
    peak = spans.gather(1, spans.abs().argmax(1, keepdim=True))
    unit = spans * _inverse(peak)
    codebook, _ = _table(NON_LINEAR, blocks.device)
    best_fit, best_scale = torch.zeros_like(peak), torch.zeros_like(peak)
    for reach in (-139, -133, -127, -121, -115, 107, 113, 119, 125):
        values = codebook[_nearest(NON_LINEAR, unit * reach)]
        along = (values * unit).sum(1, keepdim=True)
        scale = along / values.square().sum(1, keepdim=True)
        best_scale = torch.where(scale * along > best_fit, scale, best_scale)
        best_fit = torch.maximum(scale * along, best_fit)

    scales = (best_scale * peak).view(-1, 8)
    header = _half(scales.gather(1, scales.abs().argmax(1, keepdim=True)) / -32)
    block_scale = header.view(torch.float16).float()
    factors = (scales * _inverse(block_scale)).round().clamp(-32, 31)
    codes = _nearest(NON_LINEAR, spans * _inverse(block_scale * factors).view(-1, 1))
    return codes.to(torch.uint8).view(-1, 256), torch.cat([header, write(factors, torch.int8)], 1)


def _fp8(weight: Tensor) -> Quantized:
    *leading, height, width = weight.shape
    codes = weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn)
    scales = weight.new_empty((*leading, -(-height // FP8_BLOCK), -(-width // FP8_BLOCK)), dtype=torch.float32)
    matrices = zip(*(tensor.reshape(-1, *tensor.shape[-2:]) for tensor in (weight, codes, scales)), strict=True)
    for matrix, matrix_codes, matrix_scales in matrices:
        for start in range(0, height, 32 * FP8_BLOCK):
            band = matrix[start : start + 32 * FP8_BLOCK].float()
            padded = torch.nn.functional.pad(band, (0, -width % FP8_BLOCK, 0, -len(band) % FP8_BLOCK))
            tiles = padded.view(len(padded) // FP8_BLOCK, FP8_BLOCK, -1, FP8_BLOCK)
            scale = tiles.abs().amax((1, 3), keepdim=True) / FP8_LARGEST
            scaled = (tiles * _inverse(scale)).clamp(-FP8_LARGEST, FP8_LARGEST).view(padded.shape)
            matrix_codes[start : start + len(band)] = scaled[: len(band), :width]
            matrix_scales[start // FP8_BLOCK :][: len(scale)] = scale[:, 0, :, 0]
    return Quantized(codes, "FP8_BLOCK", scales=scales)


def _inverse(scale: Tensor) -> Tensor:
    """Return 1 / scale, or 0 where that is not finite, so that such a block becomes zeros."""
    return scale.reciprocal().nan_to_num(posinf=0, neginf=0)


def _half(scale: Tensor) -> Tensor:
    if scale.abs().max() > HALF_LARGEST:
        raise ArgumentError("weight holds values too large for a format with FP16 scales")
    return write(scale, torch.float16)


def _nearest(codebook: tuple[int, ...], values: Tensor) -> Tensor:
    return torch.bucketize(values, _table(codebook, values.device)[1], out_int32=True)


@functools.cache
def _table(codebook: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """The values, and the midpoints between them."""
    values = torch.tensor(codebook, dtype=torch.float32, device=device)
    return values, (values[1:] + values[:-1]) / 2


_ENCODERS = {"Q8_0": _q8_0, "IQ4_XS": _iq4_xs, "MXFP4": _mxfp4}
