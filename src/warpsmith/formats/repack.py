"""Repacking: from the encodings that files use to the planes of a `QuantFormat`, a slice of rows at a time.

GGUF's blocks hold their own scales. In safetensors, FP8, MXFP4, NVFP4 and INT4 keep them in other tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from warpsmith.errors import ArgumentError
from warpsmith.formats import low_bit
from warpsmith.formats.bits import gather, spread, write
from warpsmith.formats.quant_formats import (
    FP8_BLOCK,
    INT4_GROUPS,
    NVFP4_SPAN,
    QUANT_FORMATS,
    Fields,
    Planes,
    QuantFormat,
)

# Takes a slice of a weight's rows, counted over all leading dimensions, to the planes of their blocks.
RowReader = Callable[[slice], Planes]

_FLOATS = torch.float32, torch.bfloat16, torch.float16
_E4M3 = torch.uint8, torch.float8_e4m3fn


def open_rows(
    data: Tensor, format: QuantFormat, scales: Tensor | None, zeros: Tensor | None, global_scale: Tensor | None
) -> tuple[torch.Size, RowReader]:
    """Check the arguments of `Quantized`, and return the shape of the weight and the reader of its rows."""
    name = format.name
    if zeros is not None and name not in INT4_GROUPS:
        raise ArgumentError(f"zeros is given, but should be None: {name} has no zero points")
    if global_scale is not None and name != "NVFP4":
        raise ArgumentError(f"global_scale is given, but should be None: {name} has none")
    data = _check_tensor("data", data, _E4M3 if name == "FP8_BLOCK" else (torch.uint8,)).view(torch.uint8)

    def checked(argument: str, value: Tensor | None, *dtypes: torch.dtype) -> Tensor:
        return _check_tensor(argument, value, dtypes, scalar=argument == "global_scale").to(data.device)

    if name == "FP8_BLOCK":
        return _fp8_rows(data, checked("scales", scales, *_FLOATS))
    if name == "NVFP4":
        data, factors = _split_nvfp4(data) if scales is None else (data, checked("scales", scales, *_E4M3))
        scale = data.new_ones((), dtype=torch.float32) if global_scale is None else global_scale
        return _nvfp4_rows(data, factors.view(torch.uint8), checked("global_scale", scale, *_FLOATS))
    if name in INT4_GROUPS:
        scales = checked("scales", scales, *_FLOATS)
        zeros = data.new_full(scales.shape, 8) if zeros is None else checked("zeros", zeros, torch.uint8)
        return _int4_rows(data, format, scales, zeros)
    if scales is None:
        return _gguf_rows(data, format)
    if name == "MXFP4":
        return _mxfp4_rows(data, checked("scales", scales, torch.uint8))
    raise ArgumentError(f"scales is given, but should be None: {name} keeps its scales in data")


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
    """Each row gets a copy of the scale of each tile that it crosses, and is padded to whole tiles."""
    if data.ndim < 2 or data.shape[-1] % 16:
        raise ArgumentError(f"data has shape {list(data.shape)}; it should be [..., N, K], with K a multiple of 16")
    *leading, height, width = data.shape
    down, across = -(-height // FP8_BLOCK), -(-width // FP8_BLOCK)
    tile_height = FP8_BLOCK
    if scales.shape == (*leading, height, 1):
        scales, down, tile_height = scales.expand(*leading, height, across), height, 1
    elif scales.shape != (tiles := (*leading, down, across)):
        raise ArgumentError(
            f"scales has shape {list(scales.shape)}; it should be {list(tiles)}, or {[*leading, height, 1]} for rows"
        )
    rows, scales = data.reshape(-1, width), scales.reshape(-1, across)

    def read(part: slice) -> Planes:
        index = torch.arange(*part.indices(len(rows)), device=data.device)
        row_scales = scales[index // height * down + index % height // tile_height]
        return _blocks(rows[part], FP8_BLOCK), write(row_scales.view(-1, 1), torch.float32)

    return data.shape, read


def _nvfp4_rows(data: Tensor, factors: Tensor, scale: Tensor) -> tuple[torch.Size, RowReader]:
    """Each block gets a copy of the global scale, and each row is padded to whole blocks."""
    format, (*leading, row_bytes) = QUANT_FORMATS["NVFP4"], data.shape
    width = 2 * row_bytes
    if width % format.run:
        raise ArgumentError(f"data has {row_bytes} bytes a row; NVFP4 needs a multiple of {format.run // 2}")
    _check_shape("scales", factors, (*leading, width // NVFP4_SPAN))
    if scale.numel() > 1:
        _check_shape("global_scale", scale, (*leading, 1))
    rows, factors = data.reshape(-1, row_bytes), factors.reshape(-1, width // NVFP4_SPAN)
    halved = write(scale.reshape(-1, 1).float() / 2, torch.float32).expand(len(rows), -1)

    def read(part: slice) -> Planes:
        copies = halved[part, None].expand(-1, -(-width // format.block), -1).flatten(0, 1)
        headers = torch.cat([copies, _blocks(factors[part], format.block // NVFP4_SPAN)], 1)
        return _blocks(rows[part], format.code_bytes), headers

    return torch.Size((*leading, width)), read


def _int4_rows(data: Tensor, format: QuantFormat, scales: Tensor, zeros: Tensor) -> tuple[torch.Size, RowReader]:
    """`data` is nibbles in order. A zero point takes the four lowest bits of its scale."""
    *leading, row_bytes = data.shape
    if row_bytes % format.code_bytes:
        raise ArgumentError(f"data has {row_bytes} bytes a row; {format.name} needs a multiple of {format.code_bytes}")
    groups = row_bytes // format.code_bytes
    _check_shape("scales", scales, (*leading, groups))
    _check_shape("zeros", zeros, (*leading, groups))
    rows, scales, zeros = data.reshape(-1, row_bytes), scales.reshape(-1, groups), zeros.reshape(-1, groups)

    def read(part: slice) -> Planes:
        headers = scales[part].float().view(torch.int32) & ~15 | zeros[part] & 15
        codes = spread(rows[part].reshape(-1, format.code_bytes), 4, 1)
        return format.pack(codes, write(headers.reshape(-1, 1), torch.int32))

    return torch.Size((*leading, 2 * row_bytes)), read


def _mxfp4_rows(data: Tensor, scales: Tensor) -> tuple[torch.Size, RowReader]:
    """gpt-oss keeps the scales apart and a block's nibbles in order, so its two tensors are the planes already."""
    *leading, blocks = scales.shape
    if data.shape != (*leading, 16 * blocks):
        _check_shape("data", data, (*leading, blocks, 16))
    rows, scales = data.reshape(-1, 16 * blocks), scales.reshape(-1, blocks)
    return torch.Size((*leading, 32 * blocks)), lambda part: (rows[part].reshape(-1, 16), scales[part].reshape(-1, 1))


def _blocks(rows: Tensor, size: int) -> Tensor:
    """Cut rows into blocks of so many bytes, and pad the last of each with zeros."""
    return pad(rows, (0, -rows.shape[1] % size)).reshape(-1, size)


def _check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...], scalar: bool = False) -> Tensor:
    if not isinstance(value, Tensor) or value.dtype not in dtypes:
        found = value.dtype if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise ArgumentError(f"{name} is {found}; it should be a tensor of {' or '.join(map(str, dtypes))}")
    if (value.ndim == 0 and not scalar) or value.numel() == 0:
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
    return codes, pad(blocks[:, 192:], (0, 2))  # so that headers stay aligned to words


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
    "IQ2_XXS": GgufBlock(16, 66, low_bit.parse_iq2_xxs),
    "IQ2_XS": GgufBlock(17, 74, low_bit.parse_iq2_xs),
    "IQ3_XXS": GgufBlock(18, 98, low_bit.parse_iq3_xxs),
    "IQ1_S": GgufBlock(19, 50, low_bit.parse_iq1_s),
    "IQ4_NL": GgufBlock(20, 18, _parse_nibbles),
    "IQ3_S": GgufBlock(21, 110, low_bit.parse_iq3_s),
    "IQ2_S": GgufBlock(22, 82, low_bit.parse_iq2_s),
    "IQ4_XS": GgufBlock(23, 136, _parse_iq4_xs),
    "IQ1_M": GgufBlock(29, 56, low_bit.parse_iq1_m),
    "BF16": GgufBlock(30, 2, _parse_floats),
    "MXFP4": GgufBlock(39, 17, _parse_nibbles),
    "Q1_0": GgufBlock(41, 18, low_bit.parse_q1_0),
    "Q2_0": GgufBlock(42, 18, low_bit.parse_q2_0),
}


# ---- GGUF's other blocks, which are held in a format whose blocks differ


class OtherBlock(NamedTuple):
    type: int
    weights: int
    nbytes: int


NVFP4_GGUF_BLOCK = OtherBlock(40, 64, 36)
FP8_GGUF_BLOCK = OtherBlock(43, 1, 1)
TERNARY_BLOCKS = {"TQ1_0": OtherBlock(34, 256, 54), "TQ2_0": OtherBlock(35, 256, 66)}


def _split_nvfp4(data: Tensor) -> tuple[Tensor, Tensor]:
    """GGUF's NVFP4 as safetensors have it: nibbles in order, and E4M3 factors. GGUF ignores their signs and NaNs."""
    if data.shape[-1] % (size := NVFP4_GGUF_BLOCK.nbytes):
        raise ArgumentError(f"data has {data.shape[-1]} bytes a row; NVFP4 needs a multiple of {size}")
    blocks = data.reshape(-1, size)
    codes, factors = gather(spread(blocks[:, 4:], 4, 8), 4, 1), blocks[:, :4] & 0x7F
    return codes.view(*data.shape[:-1], -1), factors.masked_fill(factors == 0x7F, 0).view(*data.shape[:-1], -1)


def ternary_as_q2_0(data: Tensor, type: str) -> Tensor:
    """Rows of TQ1_0 or TQ2_0 as GGUF's Q2_0: each block becomes four, with copies of its scale."""
    blocks = data.reshape(-1, TERNARY_BLOCKS[type].nbytes)
    if type == "TQ2_0":
        codes = spread(blocks[:, :64], 2, 32)
    else:
        codes = torch.cat([_trits(blocks[:, :32], 5), _trits(blocks[:, 32:48], 5), _trits(blocks[:, 48:52], 4)], 1)
    quarters = gather(codes, 2, 1).view(len(blocks), 4, -1)
    return torch.cat([blocks[:, None, -2:].expand(-1, 4, -1), quarters], 2).view(*data.shape[:-1], -1)


def _trits(data: Tensor, count: int) -> Tensor:
    """A byte is a fraction of 256, whose first digits in base 3 are codes. All the first digits come first."""
    return torch.cat([(data * 3**place).short() * 3 >> 8 for place in range(count)], 1).to(torch.uint8)
