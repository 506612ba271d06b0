"""Codecs for INT4 in groups, where a weight is scale * (code - zero). Three tools pack it, eight codes to an int32."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.checkpoint.codecs import Codec, Index, Shape, upload
from warpsmith.errors import ArgumentError
from warpsmith.formats import QUANT_FORMATS, Quantized, Weight
from warpsmith.formats.bits import gather, spread, write
from warpsmith.formats.encoders import HALF_LARGEST
from warpsmith.formats.quant_formats import INT4_GROUPS

WORD_CODES = 8

Band = tuple[Tensor, Tensor, Tensor | None]  # nibbles in order [..., K/2], and scales and zero points [..., groups]


@dataclass(frozen=True)
class Int4(Codec):
    """A group that is longer than any format's is held as several, each with a copy of its scale."""

    scales: Tensor
    zeros: Tensor | None  # packed along the rows; None if all are 8
    size: Shape  # of one matrix
    group: int

    @property
    def format(self) -> str:
        if self.zeros is None and self.group == QUANT_FORMATS["Q4_0"].block and self.scales.itemsize == 2:
            return "Q4_0"  # which has the file's size, where INT4_G32 has a ninth more
        return next(name for name, group in reversed(INT4_GROUPS.items()) if self.group % group == 0)

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-2], *self.size)

    def view(self, index: object) -> None:
        """Rows share words, so they cannot be picked out."""
        return

    def read(self, index: Index, destination: Weight) -> Weight:
        *experts, rows = index
        codes, scales, zeros = self._band(experts, rows, destination.device)
        if self.format == "Q4_0":
            return _as_q4_0(codes, scales)
        copies = self.group // INT4_GROUPS[self.format]
        zeros = None if zeros is None else zeros.repeat_interleave(copies, -1)
        return Quantized(codes, self.format, scales=scales.repeat_interleave(copies, -1), zeros=zeros)

    @abstractmethod
    def _band(self, experts: list[slice], rows: slice, device: torch.device) -> Band: ...


@dataclass(frozen=True)
class CompressedInt4(Int4):
    """compressed-tensors: data [N, K/8], scales [N, groups] and zeros [N/8, groups]."""

    def _band(self, experts: list[slice], rows: slice, device: torch.device) -> Band:
        words, scales = (upload(part[(*experts, rows)], device) for part in (self.data, self.scales))
        if self.zeros is None:
            return words.view(torch.uint8), scales, None
        zeros = upload(self.zeros[(*experts, _words(rows))], device)
        return words.view(torch.uint8), scales, _unpack_rows(zeros.mT, rows)


@dataclass(frozen=True)
class GptqInt4(Int4):
    """GPTQ: data [K/8, N], scales [groups, N] and zeros [groups, N/8]."""

    zeros: Tensor
    groups: Tensor | None  # g_idx: the group of each column
    zero_offset: int  # the first version of the format stores each zero point less one, modulo 16

    def _band(self, experts: list[slice], rows: slice, device: torch.device) -> Band:
        if self.groups is not None and (self.groups != _in_order(self.groups) // self.group).any():
            raise ArgumentError("its g_idx reorders the columns (act-order), but should count the groups in order")
        words, scales = (_columns(part, experts, rows, device).mT for part in (self.data, self.scales))
        zeros = _unpack_rows(_columns(self.zeros, experts, _words(rows), device), rows)
        return write(words, torch.int32), scales, zeros + self.zero_offset & 15


@dataclass(frozen=True)
class AwqInt4(Int4):
    """AWQ's GEMM layout: data [K, N/8], scales [groups, N] and zeros [groups, N/8]."""

    zeros: Tensor

    def _band(self, experts: list[slice], rows: slice, device: torch.device) -> Band:
        codes, zeros = (
            _unpack_rows(_columns(words, experts, _words(rows), device), rows, interleaved=True)
            for words in (self.data, self.zeros)
        )
        return codes[..., ::2] | codes[..., 1::2] << 4, _columns(self.scales, experts, rows, device).mT, zeros


def _columns(stored: Tensor, experts: list[slice], columns: slice, device: torch.device) -> Tensor:
    """A band of a tensor that has a weight's rows as its columns. It is quicker to transpose on the device."""
    return upload(stored[(*experts, slice(None), columns)], device)


def _words(rows: slice) -> slice:
    return slice(rows.start // WORD_CODES, -(-rows.stop // WORD_CODES))


def _unpack_rows(words: Tensor, rows: slice, interleaved: bool = False) -> Tensor:
    """int32 [..., columns, `_words(rows)`] as uint8 [..., rows, columns]. Interleaved words have even rows first."""
    nibbles = spread(write(words.reshape(-1, 1), torch.int32), 4, 1)
    if interleaved:
        nibbles = nibbles.view(-1, 2, WORD_CODES // 2).mT
    first = rows.start % WORD_CODES
    return nibbles.reshape(*words.shape[:-1], -1)[..., first : first + rows.stop - rows.start].mT.contiguous()


def _in_order(like: Tensor) -> Tensor:
    return torch.arange(like.shape[-1], dtype=like.dtype, device=like.device)


def _as_q4_0(codes: Tensor, scales: Tensor) -> Quantized:
    """FP16 holds a BF16 scale exactly from 2^-17 up. A smaller one moves by at most 2^-25."""
    if scales.dtype != torch.float16 and scales.abs().max() > HALF_LARGEST:
        raise ArgumentError(f"it has a scale over {HALF_LARGEST:,.0f}, the largest in FP16")
    nibbles = gather(spread(codes.reshape(-1, 16), 4, 1), 4, 16)
    blocks = torch.cat([write(scales.reshape(-1, 1), torch.float16), nibbles], 1)
    return Quantized(blocks.view(*codes.shape[:-1], -1), "Q4_0")
