"""Repacking: from the encodings that files use to the planes of a `QuantFormat`, a slice of rows at a time.

There are three encodings: GGUF's blocks, FP8 with a scale for each 128 x 128 tile, and gpt-oss's MXFP4.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import low_bit
from warpsmith.formats.bits import spread, write
from warpsmith.formats.quant_formats import FP8_BLOCK, QUANT_FORMATS, Fields, Planes, QuantFormat

# Takes a slice of a weight's rows, counted over all leading dimensions, to the planes of their blocks.
RowReader = Callable[[slice], Planes]


def open_rows(data: Tensor, format: QuantFormat, scales: Tensor | None) -> tuple[torch.Size, RowReader]:
    """Check the arguments of `Quantized`, and return the shape of the weight and the reader of its rows."""
    if format.name == "FP8_BLOCK":
        _check_tensor("data", data, (torch.uint8, torch.float8_e4m3fn))
        scales = _check_tensor("scales", scales, (torch.float32, torch.bfloat16, torch.float16))
        return _fp8_rows(data.view(torch.uint8), scales.to(data.device))
    _check_tensor("data", data, (torch.uint8,))
    if scales is None:
        return _gguf_rows(data, format)
    if format.name == "MXFP4":
        return _mxfp4_rows(data, _check_tensor("scales", scales, (torch.uint8,)).to(data.device))
    raise ArgumentError(f"scales is given, but should be None: {format.name} keeps its scales in data")


def decode_gguf(data: Tensor, format: str) -> Tensor:
    """GGUF blocks as float32 [blocks, weights a block], without packing them first."""
    block = GGUF_BLOCKS[format]
    return QUANT_FORMATS[format].decode(*block.parse(data.reshape(-1, block.nbytes)))


def _gguf_rows(data: Tensor, format: QuantFormat) -> tuple[torch.Size, RowReader]:
    block = GGUF_BLOCKS[format.name]
    whole = block.nbytes * max(1, format.run // format.block)
    if data.shape[-1] % whole:
        raise ArgumentError(f"data has {data.shape[-1]} bytes a row; {format.name} needs a multiple of {whole}")
    rows = data.reshape(-1, data.shape[-1])

    def read(part: slice) -> Planes:
        return format.pack(*block.parse(rows[part].reshape(-1, block.nbytes)))

    return torch.Size((*data.shape[:-1], data.shape[-1] // block.nbytes * format.block)), read


def _fp8_rows(data: Tensor, scales: Tensor) -> tuple[torch.Size, RowReader]:
    """Each row gets a copy of its tiles' scales, and is padded to whole tiles."""
    if data.ndim < 2 or data.shape[-1] % 16:
        raise ArgumentError(f"data has shape {list(data.shape)}; it should be [..., N, K], with K a multiple of 16")
    *leading, height, width = data.shape
    down, across = -(-height // FP8_BLOCK), -(-width // FP8_BLOCK)
    _check_shape("scales", scales, (*leading, down, across))
    rows, scales = data.reshape(-1, width), scales.reshape(-1, across)

    def read(part: slice) -> Planes:
        index = torch.arange(*part.indices(len(rows)), device=data.device)
        row_scales = scales[index // height * down + index % height // FP8_BLOCK]
        codes = torch.nn.functional.pad(rows[part], (0, -width % FP8_BLOCK))
        return codes.reshape(-1, FP8_BLOCK), write(row_scales.view(-1, 1), torch.float32)

    return data.shape, read


def _mxfp4_rows(data: Tensor, scales: Tensor) -> tuple[torch.Size, RowReader]:
    """gpt-oss keeps the scales apart and a block's nibbles in order, so its two tensors are the planes already."""
    *leading, blocks = scales.shape
    if data.shape != (*leading, 16 * blocks):
        _check_shape("data", data, (*leading, blocks, 16))
    rows, scales = data.reshape(-1, 16 * blocks), scales.reshape(-1, blocks)
    return torch.Size((*leading, 32 * blocks)), lambda part: (rows[part].reshape(-1, 16), scales[part].reshape(-1, 1))


def _check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ArgumentError(f"{name} is {found}; it should be a tensor of {' or '.join(map(str, dtypes))}")
    if value.ndim == 0 or value.numel() == 0:
        raise ArgumentError(f"{name} has shape {list(value.shape)}; it should hold at least one row")
    return value


def _check_shape(name: str, value: Tensor, shape: tuple[int, ...]) -> None:
    if value.shape != shape:
        raise ArgumentError(f"{name} has shape {list(value.shape)}; it should be {list(shape)}")


# ---- GGUF's blocks


class GgufBlock(NamedTuple):
    """A block of a GGUF type, which has the weights of one block of the `QuantFormat` with its name."""

    type: int  # ggml's number for it
    nbytes: int
    parse: Callable[[Tensor], Fields]  # from uint8 [n, nbytes]


def _parse_nibbles(blocks: Tensor) -> Fields:
    return spread(blocks[:, -16:], 4, 16), blocks[:, :-16]


def _parse_five_bits(blocks: Tensor) -> Fields:
    return spread(blocks[:, -16:], 4, 16) | spread(blocks[:, -20:-16], 1, 1) << 4, blocks[:, :-20]


def _parse_q8_0(blocks: Tensor) -> Fields:
    return blocks[:, 2:] ^ 128, blocks[:, :2]


def _parse_iq4_xs(blocks: Tensor) -> Fields:
    factors = (spread(blocks[:, 4:8], 4, 1) | spread(blocks[:, 2:4], 2, 1) << 4) - 32  # wraps into int8
    return spread(blocks[:, 8:], 4, 16), torch.cat([blocks[:, :2], factors], 1)


def _parse_k(blocks: Tensor, five_bits: bool) -> Fields:
    scales, minima, shared = blocks[:, 4:16].chunk(3, 1)  # twelve bytes hold eight pairs of six bits
    scales = torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], 1)
    minima = torch.cat([minima & 63, shared >> 4 | minima >> 6 << 4], 1)
    codes = spread(blocks[:, -128:], 4, 32)
    if five_bits:
        codes |= spread(blocks[:, 16:48], 1, 32) << 4
    return codes, torch.cat([blocks[:, :4], torch.stack([scales, minima], 2).flatten(1)], 1)


def _parse_q6_k(blocks: Tensor) -> Fields:
    codes = spread(blocks[:, :128], 4, 64) | spread(blocks[:, 128:192], 2, 32) << 4
    return codes, torch.nn.functional.pad(blocks[:, 192:], (0, 2))  # so that headers stay aligned to words


def _parse_floats(blocks: Tensor) -> Fields:
    return blocks, blocks[:, :0]


GGUF_BLOCKS = {
    "F32": GgufBlock(0, 4, _parse_floats),
    "F16": GgufBlock(1, 2, _parse_floats),
    "Q4_0": GgufBlock(2, 18, _parse_nibbles),
    "Q4_1": GgufBlock(3, 20, _parse_nibbles),
    "Q5_0": GgufBlock(6, 22, _parse_five_bits),
    "Q5_1": GgufBlock(7, 24, _parse_five_bits),
    "Q8_0": GgufBlock(8, 34, _parse_q8_0),
    "Q2_K": GgufBlock(10, 84, low_bit.parse_q2_k),
    "Q3_K": GgufBlock(11, 110, low_bit.parse_q3_k),
    "Q4_K": GgufBlock(12, 144, partial(_parse_k, five_bits=False)),
    "Q5_K": GgufBlock(13, 176, partial(_parse_k, five_bits=True)),
    "Q6_K": GgufBlock(14, 210, _parse_q6_k),
    "IQ3_XXS": GgufBlock(18, 98, low_bit.parse_iq3_xxs),
    "IQ4_NL": GgufBlock(20, 18, _parse_nibbles),
    "IQ3_S": GgufBlock(21, 110, low_bit.parse_iq3_s),
    "IQ4_XS": GgufBlock(23, 136, _parse_iq4_xs),
    "BF16": GgufBlock(30, 2, _parse_floats),
    "MXFP4": GgufBlock(39, 17, _parse_nibbles),
}
