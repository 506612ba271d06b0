"""Codecs: a tensor as a file encodes it, and its way, piece by piece, into a weight of any format on any device."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.errors import FileError
from warpsmith.formats import QUANT_FORMATS, Quantized, Weight
from warpsmith.formats.repack import GGUF_BLOCKS, decode_gguf

# The most that is converted at once: 64 MB in FP32, and enough to keep the link to the GPU busy.
PIECE_VALUES = 16 * 2**20
# What the CPU decodes at once, so that the temporaries stay in its cache.
CACHED_VALUES = 2**18
# A piece of a matrix is whole tiles of FP8's scales.
BAND_ROWS = QUANT_FORMATS["FP8_BLOCK"].block
# What a GGUF type with no kernel becomes. All such types have far fewer bits, so this adds little to their error.
CONVERTED_FORMAT = "Q8_0"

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

    def view(self, index: tuple[slice | None, ...]) -> Self | None:
        """Index the leading dimensions without reading anything, if the encoding allows that."""
        return replace(self, data=self.data[index])

    def read_into(self, destination: Weight, first_row: int = 0) -> None:
        """Fill `destination` from `first_row` of each matrix on."""
        if len(destination.shape) == 1:
            put(destination, self.read((), destination))
            return
        expanding = self.format is not None and _is_plain_on_host(destination)
        for *experts, rows in pieces(destination.shape, CACHED_VALUES if expanding else None):
            part = destination[(*experts, rows)]
            put(part, self.read((*experts, slice(first_row + rows.start, first_row + rows.stop)), part))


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
        return Quantized(_upload(data, destination.device), self.type)


@dataclass(frozen=True)
class ConvertedGgufBlocks(Codec):
    """A GGUF type that no kernel reads, which the `gguf` package decodes. `data` is uint8 [..., bytes a row]."""

    type: str
    width: int
    decode: Callable[[Tensor], Tensor]

    @property
    def format(self) -> str:
        return CONVERTED_FORMAT

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], self.width)

    def read(self, index: Index, destination: Weight) -> Weight:
        return self.decode(self.data[index])


@dataclass
class UnclaimedTensors:
    """The tensors of a safetensors checkpoint. A codec takes those that are its own out of `rest`."""

    folder: Path
    all: Mapping[str, Tensor]
    rest: dict[str, Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.rest = dict(self.all)

    def take_scales(self, name: str, owner: str, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in self.rest:
            raise FileError(f"{self.folder}: {owner} is {self.all[owner].dtype}, but its scales, {name}, are missing")
        scales = self.rest.pop(name)
        if scales.shape != shape or scales.dtype not in dtypes:
            raise FileError(
                f"{self.folder}: {name} is {scales.dtype} {list(scales.shape)}, "
                f"but should be {' or '.join(map(str, dtypes))} {list(shape)}"
            )
        return scales


@dataclass(frozen=True)
class Fp8Blocks(Codec):
    """E4M3 values as uint8 [..., N, K], and in NAME_scale_inv a scale for each 128 x 128 tile."""

    scales: Tensor

    @classmethod
    def find(cls, name: str, data: Tensor, tensors: UnclaimedTensors) -> tuple[str, Self] | None:
        if data.dtype != torch.float8_e4m3fn:
            return None
        if data.ndim < 2 or data.shape[-1] % formats.width_multiple("FP8_BLOCK"):
            raise FileError(f"{tensors.folder}: {name} is FP8, so should be a matrix whose width is a multiple of 16")
        tiles = (*data.shape[:-2], *(-(-size // BAND_ROWS) for size in data.shape[-2:]))
        return name, cls(data.view(torch.uint8), tensors.take_scales(f"{name}_scale_inv", name, tiles, FLOATS))

    @property
    def format(self) -> str:
        return "FP8_BLOCK"

    def view(self, index: tuple[slice | None, ...]) -> None:
        """Rows share their scales, so they cannot be picked out."""
        return

    def read(self, index: Index, destination: Weight) -> Weight:
        """The band may begin inside a tile, as the second half of a fused gate and up does."""
        *experts, rows = index
        tiles = slice(rows.start // BAND_ROWS, -(-rows.stop // BAND_ROWS))
        data = _upload(self.data[(*experts, slice(tiles.start * BAND_ROWS, rows.stop))], destination.device)
        whole = Quantized(data, self.format, scales=self.scales[(*experts, tiles)])
        return whole[(*(slice(None) for _ in experts), slice(rows.start % BAND_ROWS, None))]


@dataclass(frozen=True)
class SplitMxfp4(Codec):
    """gpt-oss's MXFP4: nibbles in NAME_blocks [..., N, K/32, 16], and exponents in NAME_scales [..., N, K/32]."""

    scales: Tensor

    @classmethod
    def find(cls, name: str, data: Tensor, tensors: UnclaimedTensors) -> tuple[str, Self] | None:
        if data.dtype != torch.uint8 or not name.endswith(("_blocks", ".blocks")):
            return None
        stem = name.removesuffix("blocks")
        if data.ndim < 3 or data.shape[-1] != QUANT_FORMATS["MXFP4"].code_bytes:
            raise FileError(f"{tensors.folder}: {name} has shape {list(data.shape)}, but should be [..., N, K/32, 16]")
        if stem[:-1] in tensors.all:
            raise FileError(f"{tensors.folder} holds both {stem[:-1]} and {name}, but should hold only one")
        scales = tensors.take_scales(f"{stem}scales", name, data.shape[:-1], (torch.uint8,))
        return stem[:-1], cls(data.flatten(-2), scales)

    @property
    def format(self) -> str:
        return "MXFP4"

    @property
    def shape(self) -> Shape:
        return (*self.data.shape[:-1], 2 * self.data.shape[-1])

    def view(self, index: tuple[slice | None, ...]) -> Self:
        return replace(self, data=self.data[index], scales=self.scales[index])

    def read(self, index: Index, destination: Weight) -> Weight:
        return Quantized(_upload(self.data[index], destination.device), self.format, scales=self.scales[index])


# The quantised encodings of safetensors. `find` is shown each tensor. If that has its codes, `find` takes the tensors
# that belong with it, and returns the name that the weight would have unquantised, and the codec.
SAFETENSORS_CODECS = Fp8Blocks, SplitMxfp4


def find_codecs(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, Codec]:
    """Join each quantised tensor of a safetensors checkpoint to its scales. Any module may have been left plain."""
    found: dict[str, Codec] = {}
    unclaimed = UnclaimedTensors(folder, tensors)
    for name, data in tensors.items():
        for codec in SAFETENSORS_CODECS:
            if name in unclaimed.rest and (match := codec.find(name, data, unclaimed)):
                found[match[0]] = match[1]
                del unclaimed.rest[name]
    for name, data in unclaimed.rest.items():
        if data.dtype not in FLOATS:
            raise FileError(f"{folder}: {name} is {data.dtype}, but should be BF16, FP16, FP32, FP8 E4M3 or MXFP4")
        found[name] = Plain(data)
    return found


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
