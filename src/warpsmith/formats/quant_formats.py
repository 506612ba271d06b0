"""The quantised formats: how each lies in device memory, what its bits mean, and which device reader reads it.

A weight is two planes, as `packed.cuh` reads them: the codes of each block, and its header. `QuantFormat.pack` makes
the planes from a block's fields, which are one byte a code and the bytes of the scales. `decode` takes the fields to
float32. For the formats of under four bits, the fields are the planes themselves: see `low_bit.py`.
How files encode these formats is the concern of `repack.py`.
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
NVFP4_SPAN = 16  # the weights that share an E4M3 factor
INT4_GROUPS = {"INT4_G32": 32, "INT4_G64": 64, "INT4_G128": 128}

Fields = tuple[Tensor, Tensor]  # codes [n, weights], scales [n, bytes]
Planes = tuple[Tensor, Tensor]  # codes [n, bytes], headers [n, bytes]
Decode = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class QuantFormat:
    name: str
    template: str  # the reader's C++ type, with {grid} for any code book
    run: int  # the weights that the reader loads at once
    block: int  # the weights that share a header
    bits: int  # of a code
    scale_bytes: int  # of a block
    decode: Decode
    in_order: bool = False  # nibbles that index a codebook lie in order; others four low, then four high
    integer_codes: bool = True  # whether a weight is an affine function of a small integer, which DP4A can multiply
    narrow_bytes: int = 0  # of a run's codes, in a format of under four bits

    @cached_property
    def reader(self) -> str:
        return self.template.format(grid=low_bit.grid_type(self.name)) if "{grid}" in self.template else self.template

    @property
    def code_bytes(self) -> int:
        if self.narrow_bytes:
            return self.block // self.run * self.narrow_bytes
        return self.block * (4 if self._in_nibbles else self.bits) // 8

    @property
    def header_bytes(self) -> int:
        return self.scale_bytes + (self.block * (self.bits - 4) // 8 if self._in_nibbles else 0)

    @property
    def _in_nibbles(self) -> bool:
        return 4 <= self.bits < 8

    def pack(self, codes: Tensor, scales: Tensor) -> Planes:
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


# ---- Decoders. Each rounds where the `gguf` package does, and nowhere else.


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


def _nvfp4(codes: Tensor, scales: Tensor) -> Tensor:
    factors = read(scales[:, 4:], torch.float8_e4m3fn)
    return by_spans(read(scales[:, :4], torch.float32) * factors, _look_up(DOUBLED_E2M1, codes))


def _int4(codes: Tensor, scales: Tensor) -> Tensor:
    zeros = scales[:, :1] & 15
    scale = read(torch.cat([scales[:, :1] ^ zeros, scales[:, 1:]], 1), torch.float32)
    return scale * codes - scale * zeros


def _fp8(codes: Tensor, scales: Tensor) -> Tensor:
    return read(codes, torch.float8_e4m3fn) * read(scales, torch.float32)


def _floats(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return read(codes, dtype)


def _plain(name: str, stored: str, dtype: torch.dtype) -> QuantFormat:
    return QuantFormat(
        name, f"Dense<{stored}>", 8, 1, 8 * dtype.itemsize, 0, partial(_floats, dtype=dtype), integer_codes=False
    )


def _narrow(name: str, reader: str, bits: int, header_bytes: int, decode: Decode, block: int = 256) -> QuantFormat:
    return QuantFormat(name, f"Packed<{reader}, Narrow>", 32, block, bits, header_bytes, decode, narrow_bytes=8)


def _narrowest(name: str, reader: str, bits: int, header_bytes: int, decode: Decode, block: int = 256) -> QuantFormat:
    return QuantFormat(name, f"Packed<{reader}, Narrowest>", 32, block, bits, header_bytes, decode, narrow_bytes=4)


QUANT_FORMATS = {
    format.name: format
    for format in (
        # name, reader, run, block, bits, scale bytes, decoder
        QuantFormat("IQ4_XS", "Packed<IQ4_XS>", 32, 256, 4, 10, _iq4_xs, in_order=True),
        QuantFormat("IQ4_NL", "Packed<IQ4_NL>", 32, 32, 4, 2, _iq4_nl, in_order=True),
        QuantFormat("MXFP4", "Packed<MXFP4>", 32, 32, 4, 1, _mxfp4, in_order=True),
        QuantFormat("NVFP4", "Packed<NVFP4>", 32, 256, 4, 20, _nvfp4, in_order=True),
        *(QuantFormat(name, f"Packed<INT4<{group}>>", 32, group, 4, 4, _int4) for name, group in INT4_GROUPS.items()),
        QuantFormat("Q4_K", "Packed<Q4_K>", 32, 256, 4, 20, _k),
        QuantFormat("Q5_K", "Packed<Q5_K>", 32, 256, 5, 20, _k),
        QuantFormat("Q6_K", "Packed<Q6_K>", 32, 256, 6, 20, _q6_k),
        QuantFormat("Q4_0", "Packed<Q4_0>", 32, 32, 4, 2, partial(_centred, zero=8)),
        QuantFormat("Q4_1", "Packed<Q4_1>", 32, 32, 4, 4, _offset),
        QuantFormat("Q5_0", "Packed<Q5_0>", 32, 32, 5, 2, partial(_centred, zero=16)),
        QuantFormat("Q5_1", "Packed<Q5_1>", 32, 32, 5, 4, _offset),
        QuantFormat("Q8_0", "Packed<Q8_0>", 16, 32, 8, 2, partial(_centred, zero=128)),
        QuantFormat("FP8_BLOCK", "BlockFp8", 16, FP8_BLOCK, 8, 4, _fp8, integer_codes=False),
        _narrow("Q2_K", "Q2_K", 2, 20, low_bit.decode_q2_k),
        _narrow("Q3_K", "Q3_K", 3, 48, low_bit.decode_q3_k),
        _narrow("IQ3_S", "IQ3_S<{grid}>", 3, 48, low_bit.decode_iq3_s),
        _narrow("IQ3_XXS", "IQ3_XXS<{grid}>", 3, 36, low_bit.decode_iq3_xxs),
        _narrow("Q2_0", "Q2_0", 2, 2, low_bit.decode_q2_0, block=64),
        _narrowest("IQ2_S", "IQ2_S<{grid}>", 2, 52, low_bit.decode_iq2_s),
        _narrowest("IQ2_XS", "IQ2_XS<{grid}>", 2, 44, low_bit.decode_iq2_xs),
        _narrowest("IQ2_XXS", "IQ2_XXS<{grid}>", 2, 36, low_bit.decode_iq2_xxs),
        _narrowest("IQ1_M", "IQ1_M<{grid}>", 2, 26, low_bit.decode_iq1_m),
        _narrowest("IQ1_S", "IQ1_S<{grid}>", 2, 18, low_bit.decode_iq1_s),
        _narrowest("Q1_0", "Q1_0", 1, 2, low_bit.decode_q1_0, block=128),
        _plain("F32", "float", torch.float32),
        _plain("F16", "f16", torch.float16),
        _plain("BF16", "bf16", torch.bfloat16),
    )
}
