"""A tensor as a file holds it, and its way, piece by piece, into a weight of any format on any device."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.formats import QUANT_FORMATS, Quantized, Weight
from warpsmith.formats.repack import decode_gguf

# The most that is converted at once: 64 MB in FP32, and enough to keep the link to the GPU busy.
PIECE_VALUES = 16 * 2**20
# What the CPU decodes at once, so that the temporaries stay in its cache.
CACHED_VALUES = 2**18
# A piece of a matrix is whole tiles of FP8's scales.
BAND_ROWS = QUANT_FORMATS["FP8_BLOCK"].block

Index = tuple[slice, ...]  # of every dimension but the last


@dataclass(frozen=True)
class Stored:
    """A view of a file, so nothing is read until it is used. The first three are as `Quantized` takes them."""

    data: Tensor
    format: str | None = None  # None for plain floats
    scales: Tensor | None = None
    width: int = 0  # weights a row, where `data` does not show it
    decode: Callable[[Tensor], Tensor] | None = None  # for a format that no kernel reads

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], self.width) if self.width else tuple(self.data.shape)

    def with_rank(self, rank: int) -> "Stored":
        """With leading dimensions of 1 put back, which GGUF writers may drop."""
        added = (None,) * (rank - self.data.ndim)
        return replace(self, data=self.data[added]) if added and self.scales is None else self

    def fill_from_runs(self, destination: Weight, first_row: int, run: int, period: int) -> None:
        """Fill `destination` with `run` rows of every `period`, from `first_row` of each matrix on."""
        *leading, height, _ = destination.shape
        every = (slice(None),) * len(leading)
        if run == 1 and self.format != "FP8_BLOCK":  # a view will do, where no two rows share a scale
            rows = (*every, slice(first_row, None, period))
            replace(self, data=self.data[rows], scales=None if self.scales is None else self.scales[rows]).fill(
                destination
            )
            return
        for repeat in range(height // run):
            self.fill(destination[(*every, slice(repeat * run, (repeat + 1) * run))], first_row + repeat * period)

    def fill(self, destination: Weight, first_row: int = 0) -> None:
        """Fill `destination` from `first_row` of each matrix on."""
        if len(destination.shape) == 1:
            put(destination, self._read((), destination))
            return
        expanding = self.format is not None and isinstance(destination, Tensor) and destination.is_cpu
        for *experts, rows in pieces(destination.shape, CACHED_VALUES if expanding else None):
            part = destination[(*experts, rows)]
            put(part, self._read((*experts, slice(first_row + rows.start, first_row + rows.stop)), part))

    def _read(self, index: Index, destination: Weight) -> Weight:
        """A piece, in the form from which `destination` is most cheaply made."""
        data, device = self.data[index], destination.device
        if self.format is None:
            return data
        if self.decode is not None:
            return self.decode(data)
        if self.format == "FP8_BLOCK" and self.scales is not None:
            return self._read_tiles(index, self.scales, device)
        if self.scales is not None:
            return Quantized(_upload(data, device), self.format, scales=self.scales[index])
        if data.ndim == 1 or (isinstance(destination, Tensor) and destination.is_cpu):
            return decode_gguf(data, self.format).view(destination.shape)  # packing it first would only be undone
        return Quantized(_upload(data, device), self.format)

    def _read_tiles(self, index: Index, scales: Tensor, device: torch.device) -> Quantized:
        """The second half of a fused gate and up may begin inside a tile."""
        *experts, rows = index
        tiles = slice(rows.start // BAND_ROWS, -(-rows.stop // BAND_ROWS))
        data = _upload(self.data[(*experts, slice(tiles.start * BAND_ROWS, rows.stop))], device)
        whole = Quantized(data, "FP8_BLOCK", scales=scales[(*experts, tiles)])
        return whole[(*(slice(None) for _ in experts), slice(rows.start % BAND_ROWS, None))]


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
        values = _upload(formats.plain(piece, torch.float32), destination.device)
        formats.copy(destination, formats.quantize(values, destination.format))


def _upload(data: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory: every core then reads the file, while the GPU works on the previous piece."""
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
