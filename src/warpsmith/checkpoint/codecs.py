"""Codecs: a tensor as a file encodes it, and its way, piece by piece, into a weight of any format on any device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.formats import QUANT_FORMATS, Quantized, Weight
from warpsmith.formats.repack import GGUF_BLOCKS, NVFP4_GGUF_BLOCK, TERNARY_BLOCKS, decode_gguf, ternary_as_q2_0

# The most that is converted at once: 64 MB in FP32, and enough to keep the link to the GPU busy.
PIECE_VALUES = 16 * 2**20
# What the CPU decodes at once, so that the temporaries stay in its cache.
CACHED_VALUES = 2**18
# A piece of a matrix is whole tiles of FP8's scales.
BAND_ROWS = QUANT_FORMATS["FP8_BLOCK"].block

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

Shape = tuple[int, ...]
Index = tuple[slice, ...]  # of every dimension but the last


@dataclass(frozen=True)
class Codec(ABC):
    """A tensor in one file encoding. It is a view of the file, so nothing is read until it is used."""

    data: Tensor

    @property
    @abstractmethod
    def format(self) -> str | None:
        """The `QuantFormat` in which the tensor can stay on the device, or None for plain floats."""

    @property
    def shape(self) -> Shape:
        """The shape of the values that it encodes."""
        return tuple(self.data.shape)

    @abstractmethod
    def read(self, index: Index, destination: Weight) -> Weight:
        """Return a band of rows, in the form from which `destination` is most cheaply made."""

    def view(self, index: tuple[slice | Tensor | None, ...]) -> Self | None:
        """Index the leading dimensions without reading anything, if the encoding allows that."""
        return replace(self, **{name: part[index] for name, part in self.tensors.items()})

    def stacked(self, others: Sequence["Codec"]) -> Self | None:
        """A copy of this and the others along a new first dimension, if they differ only in their values."""
        if any(other._layout != self._layout for other in others):
            return None
        parts = [self.tensors, *(other.tensors for other in others)]
        return replace(self, **{name: torch.stack([each[name] for each in parts]) for name in parts[0]})

    def read_into(self, destination: Weight, first_row: int = 0) -> None:
        """Fill `destination` from `first_row` of each matrix on."""
        if len(destination.shape) == 1:
            put(destination, self.read((), destination))
            return
        expanding = self.format is not None and _is_plain_on_host(destination)
        for *experts, rows in pieces(destination.shape, CACHED_VALUES if expanding else None):
            part = destination[(*experts, rows)]
            put(part, self.read((*experts, slice(first_row + rows.start, first_row + rows.stop)), part))

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: field for name, field in vars(self).items() if isinstance(field, Tensor)}

    @property
    def _layout(self) -> list[object]:
        fields = vars(self).values()
        return [type(self), *((each.dtype, each.shape) if isinstance(each, Tensor) else each for each in fields)]

    def _uploaded(self, index: Index, device: torch.device) -> list[Tensor]:
        """A band of each of its tensors, where all have a row for each row of the weight."""
        return [upload(part[index], device) for part in self.tensors.values()]


@dataclass(frozen=True)
class Plain(Codec):
    """A tensor of BF16, FP16 or FP32."""

    @property
    def format(self) -> None:
        return None

    def read(self, index: Index, destination: Weight) -> Weight:
        return self.data[index]


@dataclass(frozen=True)
class GgufBlocks(Codec):
    """A GGUF type that the kernels read. `data` is uint8 [..., bytes a row]."""

    type: str

    @property
    def format(self) -> str:
        return self.type

    @property
    def shape(self) -> Shape:
        *leading, row_bytes = self.data.shape
        return (*leading, row_bytes // GGUF_BLOCKS[self.type].nbytes * QUANT_FORMATS[self.type].block)

    def read(self, index: Index, destination: Weight) -> Weight:
        data = self.data[index]
        if data.ndim == 1 or _is_plain_on_host(destination):  # packing it first would only be undone
            return decode_gguf(data, self.type).view(destination.shape)
        return Quantized(upload(data, destination.device), self.type)


@dataclass(frozen=True)
class TernaryBlocks(Codec):
    """GGUF's TQ1_0 and TQ2_0, whose weights Q2_0 holds exactly. `data` is uint8 [..., bytes a row]."""

    type: str
    format = "Q2_0"

    @property
    def shape(self) -> Shape:
        block = TERNARY_BLOCKS[self.type]
        return (*self.data.shape[:-1], self.data.shape[-1] // block.nbytes * block.weights)

    def read(self, index: Index, destination: Weight) -> Weight:
        return Quantized(ternary_as_q2_0(upload(self.data[index], destination.device), self.type), self.format)


@dataclass(frozen=True)
class GgufNvfp4(Codec):
    """GGUF's NVFP4. `data` is uint8 [..., bytes a row], and `global_scale` is [..., 1]."""

    global_scale: Tensor
    format = "NVFP4"

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], self.data.shape[-1] // NVFP4_GGUF_BLOCK.nbytes * NVFP4_GGUF_BLOCK.weights)

    def read(self, index: Index, destination: Weight) -> Weight:
        data, scale = self._uploaded(index, destination.device)
        return Quantized(data, self.format, global_scale=scale)


@dataclass(frozen=True)
class Fp8Rows(Codec):
    """E4M3 values as uint8 [..., N, K], and `scales` [..., N, 1], which may all be views of one value."""

    scales: Tensor
    format = "FP8_BLOCK"

    def read(self, index: Index, destination: Weight) -> Weight:
        data, scales = self._uploaded(index, destination.device)
        return Quantized(data, self.format, scales=scales)


@dataclass(frozen=True)
class Fp8Tiles(Codec):
    """E4M3 values as uint8 [..., N, K], and a scale for each 128 x 128 tile."""

    scales: Tensor
    format = "FP8_BLOCK"

    def view(self, index: object) -> None:
        """Rows share their scales, so they cannot be picked out."""
        return

    def read(self, index: Index, destination: Weight) -> Weight:
        """The band may begin inside a tile, as the second half of a fused gate and up does."""
        *experts, rows = index
        tiles = slice(rows.start // BAND_ROWS, -(-rows.stop // BAND_ROWS))
        data = upload(self.data[(*experts, slice(tiles.start * BAND_ROWS, rows.stop))], destination.device)
        whole = Quantized(data, self.format, scales=self.scales[(*experts, tiles)])
        return whole[(*(slice(None) for _ in experts), slice(rows.start % BAND_ROWS, None))]


@dataclass(frozen=True)
class SplitMxfp4(Codec):
    """MXFP4 as safetensors have it: nibbles in order [..., K/2], and exponents [..., K/32]."""

    scales: Tensor
    format = "MXFP4"

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], 2 * self.data.shape[-1])

    def read(self, index: Index, destination: Weight) -> Weight:
        data, scales = self._uploaded(index, destination.device)
        return Quantized(data, self.format, scales=scales)


@dataclass(frozen=True)
class SplitNvfp4(Codec):
    """NVFP4 as safetensors have it: nibbles in order [..., K/2], E4M3 `scales` [..., K/16], `global_scale` [..., 1]."""

    scales: Tensor
    global_scale: Tensor
    format = "NVFP4"

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], 2 * self.data.shape[-1])

    def read(self, index: Index, destination: Weight) -> Weight:
        data, scales, global_scale = self._uploaded(index, destination.device)
        return Quantized(data, self.format, scales=scales, global_scale=global_scale)


def pieces(shape: Sequence[int], values: int | None = None) -> Iterator[Index]:
    """Cut [rows, width] or [experts, rows, width] into whole matrices, or bands of one, of about `values`."""
    (*leading, height, width), values = shape, values or PIECE_VALUES
    band = max(1, values // (width * BAND_ROWS)) * BAND_ROWS
    step = max(1, values // (height * width))
    for expert in range(0, math.prod(leading), step):
        for row in range(0, height, band):
            rows = slice(row, min(row + band, height))
            yield (slice(expert, expert + step), rows) if leading else (rows,)


def put(destination: Weight, piece: Weight) -> None:
    """Copy a piece, expanding or quantising it on the destination's device if their formats differ."""
    if isinstance(destination, Tensor):
        _copy(destination, formats.plain(piece, destination.dtype))
    elif isinstance(piece, Quantized) and piece.format == destination.format:
        formats.copy(destination, piece)
    else:
        values = upload(formats.plain(piece, torch.float32), destination.device)
        formats.copy(destination, formats.quantize(values, destination.format))


def upload(data: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned memory: every core then reads the file, while the GPU works on the previous piece."""
    if data.device.type == device.type:
        return data
    pinned = torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(data).to(device, non_blocking=True)


def _copy(destination: Tensor, source: Tensor) -> None:
    """Upload contiguous parts of the final type: for any other, PyTorch makes a temporary on the GPU."""
    if destination.device == source.device:
        destination.copy_(source)
    elif destination.is_contiguous():
        destination.copy_(source.to(destination.dtype).contiguous())
    else:
        for to, part in zip(destination, source, strict=True):
            _copy(to, part)


def _is_plain_on_host(weight: Weight) -> bool:
    return isinstance(weight, Tensor) and weight.is_cpu
