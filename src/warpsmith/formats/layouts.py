"""Each weight format: how a file holds a block, what the block means, and which device reader reads it.

A format's `parse` takes blocks [n, bytes] as files have them to one byte a code and the bytes of the scales; its
`decode` takes those two to float32. In memory, `Layout.pack` arranges them as `packed.cuh` reads them.
Formats of under four bits go straight to that arrangement: see `low_bit.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from warpsmith.formats import low_bit
from warpsmith.formats.bits import by_spans, gather, half, read, spread

NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FP8_BLOCK = 128

Fields = tuple[Tensor, Tensor]  # codes [n, weights], scales [n, bytes]
Parse = Callable[[Tensor], Fields]
Decode = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Layout:
    name: str
    template: str  # the reader, with {grid} for any code book
    run: int  # the reader's kRun
    block: int  # weights
    file_bytes: int  # a block
    bits: int  # a code
    scale_bytes: int  # a block
    parse: Parse
    decode: Decode
    in_order: bool = False  # nibbles that index a codebook lie in order; others four low, then four high

    @cached_property
    def reader(self) -> str:
        return self.template.format(grid=low_bit.grid_type(self.name)) if "{grid}" in self.template else self.template

    @property
    def code_bytes(self) -> int:
        return self.block * (2 if self.bits < 4 else 4 if self.bits < 8 else self.bits) // 8

    @property
    def header_bytes(self) -> int:
        return self.scale_bytes + (self.block * (self.bits - 4) // 8 if self._in_nibbles else 0)

    @property
    def _in_nibbles(self) -> bool:
        return 4 <= self.bits < 8

    def pack(self, codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """The two planes: whole bytes or low nibbles, and headers of any higher bits and then the scales."""
        if not self._in_nibbles:
            return codes, scales
        low = gather(codes, 4, 1 if self.in_order else 4)
        return low, scales if self.bits == 4 else torch.cat([gather(codes >> 4, self.bits - 4, 4), scales], 1)

    def unpack(self, codes: Tensor, headers: Tensor) -> Fields:
        if not self._in_nibbles:
            return codes, headers
        high, scales = headers[:, : -self.scale_bytes], headers[:, -self.scale_bytes :]
        codes = spread(codes, 4, 1 if self.in_order else 4)
        return codes if self.bits == 4 else codes | spread(high, self.bits - 4, 4) << 4, scales


# ---- Files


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


def _parse_fp8(blocks: Tensor) -> Fields:
    """No file has such blocks: `Quantized` makes them by appending each one's scale."""
    return blocks[:, :FP8_BLOCK], blocks[:, FP8_BLOCK:]


# ---- Meanings. Each rounds where the `gguf` package does, and nowhere else.


def _look_up(codebook: tuple[int, ...], codes: Tensor) -> Tensor:
    table = torch.tensor(codebook, dtype=torch.float32, device=codes.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _centred(codes: Tensor, scales: Tensor, zero: int) -> Tensor:
    return half(scales) * (codes.float() - zero)


def _offset(codes: Tensor, scales: Tensor) -> Tensor:
    return half(scales) * codes + half(scales, 1)


def _iq4_nl(codes: Tensor, scales: Tensor) -> Tensor:
    return half(scales) * _look_up(NON_LINEAR, codes)


def _iq4_xs(codes: Tensor, scales: Tensor) -> Tensor:
    return by_spans(half(scales) * read(scales[:, 2:], torch.int8), _look_up(NON_LINEAR, codes))


def _k(codes: Tensor, scales: Tensor) -> Tensor:
    minima = half(scales, 1) * scales[:, 5::2]
    return by_spans(half(scales) * scales[:, 4::2], codes) - minima.repeat_interleave(32, 1)


def _q6_k(codes: Tensor, scales: Tensor) -> Tensor:
    return by_spans(half(scales, 8) * read(scales[:, :16], torch.int8), codes.float() - 32)


def halved_power(exponents: Tensor) -> Tensor:
    """2 ** (exponents - 128), whose two smallest values are subnormal."""
    exponents = exponents.int()
    return torch.where(exponents < 2, 0x200000 * (exponents + 1), exponents - 1 << 23).view(torch.float32)


def _mxfp4(codes: Tensor, scales: Tensor) -> Tensor:
    return halved_power(scales) * _look_up(DOUBLED_E2M1, codes)


def _fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return read(codes, torch.float8_e4m3fn) * read(scales, torch.float32)


def _floats(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return read(codes, dtype)


def _plain(name: str, stored: str, dtype: torch.dtype) -> Layout:
    size = dtype.itemsize
    return Layout(name, f"Dense<{stored}>", 8, 1, size, 8 * size, 0, _parse_floats, partial(_floats, dtype=dtype))


def _narrow(
    name: str, format: str, file_bytes: int, bits: int, header_bytes: int, parse: Parse, decode: Decode
) -> Layout:
    return Layout(name, f"Packed<{format}, Narrow>", 32, 256, file_bytes, bits, header_bytes, parse, decode)


LAYOUTS = {
    layout.name: layout
    for layout in (
        # name, reader, run, block, file bytes, bits, scale bytes
        Layout("IQ4_XS", "Packed<IQ4_XS>", 32, 256, 136, 4, 10, _parse_iq4_xs, _iq4_xs, in_order=True),
        Layout("IQ4_NL", "Packed<IQ4_NL>", 32, 32, 18, 4, 2, _parse_nibbles, _iq4_nl, in_order=True),
        Layout("MXFP4", "Packed<MXFP4>", 32, 32, 17, 4, 1, _parse_nibbles, _mxfp4, in_order=True),
        Layout("Q4_K", "Packed<Q4_K>", 32, 256, 144, 4, 20, partial(_parse_k, five_bits=False), _k),
        Layout("Q5_K", "Packed<Q5_K>", 32, 256, 176, 5, 20, partial(_parse_k, five_bits=True), _k),
        Layout("Q6_K", "Packed<Q6_K>", 32, 256, 210, 6, 20, _parse_q6_k, _q6_k),
        Layout("Q4_0", "Packed<Q4_0>", 32, 32, 18, 4, 2, _parse_nibbles, partial(_centred, zero=8)),
        Layout("Q4_1", "Packed<Q4_1>", 32, 32, 20, 4, 4, _parse_nibbles, _offset),
        Layout("Q5_0", "Packed<Q5_0>", 32, 32, 22, 5, 2, _parse_five_bits, partial(_centred, zero=16)),
        Layout("Q5_1", "Packed<Q5_1>", 32, 32, 24, 5, 4, _parse_five_bits, _offset),
        Layout("Q8_0", "Packed<Q8_0>", 16, 32, 34, 8, 2, _parse_q8_0, partial(_centred, zero=128)),
        Layout("FP8_BLOCK", "BlockFp8", 16, FP8_BLOCK, FP8_BLOCK + 4, 8, 4, _parse_fp8, _fp8),
        _narrow("Q2_K", "Q2_K", 84, 2, 20, low_bit.parse_q2_k, low_bit.decode_q2_k),
        _narrow("Q3_K", "Q3_K", 110, 3, 48, low_bit.parse_q3_k, low_bit.decode_q3_k),
        _narrow("IQ3_S", "IQ3_S<{grid}>", 110, 3, 48, low_bit.parse_iq3_s, low_bit.decode_iq3_s),
        _narrow("IQ3_XXS", "IQ3_XXS<{grid}>", 98, 3, 36, low_bit.parse_iq3_xxs, low_bit.decode_iq3_xxs),
        _plain("F32", "float", torch.float32),
        _plain("F16", "f16", torch.float16),
        _plain("BF16", "bf16", torch.bfloat16),
    )
}
