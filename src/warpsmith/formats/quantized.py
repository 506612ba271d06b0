"""Weights that stay packed."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats.quant_formats import QUANT_FORMATS, QuantFormat
from warpsmith.formats.repack import RowReader, open_rows
from warpsmith.jit import selfcheck

# Weights converted at once, which bounds the temporaries. On the CPU they then stay in its cache.
CHUNK_WEIGHTS = {"cpu": 1 << 19, "cuda": 1 << 24}
MAX_RUNS = 2**32 - 1  # kernels count them in 32 bits
KERNEL_OUTPUTS = torch.bfloat16, torch.float16, torch.float32
WARPS, LOADS_IN_FLIGHT = 4, 2  # of dequantize.cu
MAX_MATRICES = 2**16 - 1  # in one launch: the second dimension of a grid


class Quantized:
    """A weight in a quantised format, accepted wherever a weight is.

    For a GGUF type, `data` is uint8 [..., bytes a row], as the file has it. With `scales`, it has only the codes:

        format       data                     scales
        FP8_BLOCK    E4M3 [..., N, K]         [..., N/128, K/128], rounded up, or [..., N, 1]
        MXFP4        uint8 [..., K/32, 16]    uint8 [..., K/32]
        NVFP4        uint8 [..., K/2]         E4M3 [..., K/16]
        INT4_G128    uint8 [..., K/2]         [..., K/128]; and likewise for INT4_G64 and INT4_G32

    NVFP4 is multiplied by `global_scale`, which is one value or [..., N, 1]. INT4's `zeros` are uint8 in the shape of
    its scales, and 8 by default. The data is copied into a private layout. Indexing the leading dimensions gives a
    view, as in `weight[:, ::2]`.
    """

    def __init__(
        self,
        data: Tensor,
        format: str,
        *,
        scales: Tensor | None = None,
        zeros: Tensor | None = None,
        global_scale: Tensor | None = None,
    ) -> None:
        quant = quant_format(format)
        shape, read_rows = open_rows(data, quant, scales, zeros, global_scale)
        made = assemble(shape, quant, data.device, read_rows)
        self._adopt(made._codes, made._headers, quant, shape[-1])

    def _adopt(self, codes: Tensor, headers: Tensor, quant: QuantFormat, width: int) -> None:
        self._codes, self._headers = codes, headers  # [..., blocks a row, bytes a block]
        self._format, self._width = quant, width

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._codes.shape[:-2], self._width))

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def device(self) -> torch.device:
        return self._codes.device

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._headers.nbytes

    def to(self, device: str | torch.device) -> "Quantized":
        device = jit.resolve_device(device)
        return self if device == self.device else self._map(lambda plane: plane.to(device).contiguous())

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights as a plain tensor: exact in float32, and rounded once in any narrower type."""
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise ArgumentError(f"dtype is {dtype}; it should be a floating-point type")
        gpu = jit.gpu_for(self.device)
        if gpu is not None and dtype not in KERNEL_OUTPUTS:
            return self.dequantize().to(dtype)
        if gpu is not None and not gpu.verified:
            gpu = self._checked(gpu, dtype)
        result = torch.empty(self.shape, dtype=dtype, device=self.device)
        if result.numel():
            self._decode_rows(result) if gpu is None else self._launch(gpu, result)
        return result

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Quantized":
        parts = index if isinstance(index, tuple) else (index,)
        if len(parts) >= len(self.shape) or not all(isinstance(part, int | slice) for part in parts):
            raise ArgumentError(f"the index is {index!r}; it should be ints and slices of {list(self.shape[:-1])}")
        return self._map(lambda plane: plane[index])

    def __reduce__(self) -> tuple[Callable[..., "Quantized"], tuple[Tensor, Tensor, str, int]]:
        """A pickle names the format, rather than holding its decoder."""
        return from_planes, (self._codes, self._headers, self.format, self._width)

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={list(self.shape)}, device={str(self.device)!r})"

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        return from_planes(change(self._codes), change(self._headers), self.format, self._width)

    def _matrix(self) -> tuple[Tensor, Tensor | None, int, int]:
        """The `Matrix` of `reader.cuh`."""
        strides, size = self._codes.stride(), self._codes.shape[-1]
        return (
            self._codes,
            self._headers if self._format.header_bytes else None,
            strides[0] // size,
            strides[-3] // size,
        )

    def _decode_rows(self, result: Tensor) -> None:
        quant, rows = self._format, result.view(-1, self._width)
        codes, headers = (plane.reshape(len(rows), *plane.shape[-2:]) for plane in (self._codes, self._headers))
        for part in _chunks(len(rows), self._width, self.device):
            fields = quant.unpack(codes[part].flatten(0, 1), headers[part].flatten(0, 1))
            rows[part] = quant.decode(*fields).view(len(rows[part]), -1)[:, : self._width]

    def _checked(self, gpu: jit.Gpu, dtype: torch.dtype) -> jit.Gpu:
        """The self-check of `dequantize`: the first rows, against the Python decoder."""

        def trial(gpu: jit.Gpu, inputs: selfcheck.Inputs) -> list[selfcheck.Comparison]:
            leading = len(self.shape) - 1
            rows = self[(*[slice(2)] * (leading - 1), slice(33))] if leading else self
            expected = torch.empty(rows.shape, dtype=torch.float32)
            rows.to("cpu")._decode_rows(expected)
            selfcheck.require_signal(expected, dtype)
            return [selfcheck.Comparison(rows.dequantize(dtype), expected, selfcheck.ROUNDING[dtype])]

        key = None if 0 in self.shape else ("dequantize", self.format, self._width, dtype)
        return selfcheck.passing("dequantize", gpu, self.device, lambda _: key, trial)

    def _launch(self, gpu: jit.Gpu, result: Tensor) -> None:
        height = self.shape[-2] if len(self.shape) > 1 else 1
        experts = result.numel() // (height * self._width)
        stack = self._map(lambda plane: plane.reshape(experts, height, *plane.shape[-2:]))
        runs = height * self._width // self._format.run
        kernel = _kernel(gpu, self._format.reader, self._width, result.dtype)
        for first in range(0, experts, MAX_MATRICES):
            grid = -(-runs // (32 * WARPS * LOADS_IN_FLIGHT)), min(experts - first, MAX_MATRICES)
            kernel.launch(grid, 32 * WARPS, stack[first:]._matrix(), runs, result.view(experts, -1)[first:])


def quant_format(format: str) -> QuantFormat:
    if not isinstance(format, str) or format.upper() not in QUANT_FORMATS:
        raise ArgumentError(f"format is {format!r}; it should be one of {', '.join(QUANT_FORMATS)}")
    return QUANT_FORMATS[format.upper()]


def from_planes(codes: Tensor, headers: Tensor, format: str, width: int) -> Quantized:
    weight = object.__new__(Quantized)
    weight._adopt(codes, headers, QUANT_FORMATS[format], width)
    return weight


def packed_bytes(shape: Sequence[int], format: str) -> int:
    quant = quant_format(format)
    return math.prod(shape[:-1]) * -(-shape[-1] // quant.block) * (quant.code_bytes + quant.header_bytes)


def empty(shape: Sequence[int], format: str, device: torch.device) -> Quantized:
    """Allocate a weight, which `copy` fills part by part."""
    quant = quant_format(format)
    blocks = (*shape[:-1], -(-shape[-1] // quant.block))
    if quant.header_bytes and math.prod(blocks) * quant.block > MAX_RUNS * quant.run:
        raise ArgumentError(
            f"a weight of shape {list(shape)} has over the {MAX_RUNS * quant.run} values of {quant.name}"
        )
    codes, headers = (
        torch.empty((*blocks, size), dtype=torch.uint8, device=device)
        for size in (quant.code_bytes, quant.header_bytes)
    )
    return from_planes(codes, headers, quant.name, shape[-1])


def copy(destination: Quantized, source: Quantized) -> None:
    if (destination.format, destination.shape) != (source.format, source.shape):
        raise ArgumentError(f"cannot copy {source} into {destination}")
    destination._codes.copy_(source._codes)
    destination._headers.copy_(source._headers)


def assemble(shape: Sequence[int], quant: QuantFormat, device: torch.device, read_rows: RowReader) -> Quantized:
    """Make a weight from the planes of its rows, which are asked for a slice at a time."""
    weight, count = empty(shape, quant.name, device), math.prod(shape[:-1])
    for part in _chunks(count, shape[-1], device):
        for plane, values in zip((weight._codes, weight._headers), read_rows(part), strict=True):
            plane.view(count, *plane.shape[-2:])[part].flatten(0, 1).copy_(values)
    return weight


def _chunks(rows: int, width: int, device: torch.device) -> Iterator[slice]:
    step = max(1, CHUNK_WEIGHTS.get(device.type, CHUNK_WEIGHTS["cpu"]) // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


@functools.cache
def _kernel(gpu: jit.Gpu, reader: str, width: int, dtype: torch.dtype) -> jit.Kernel:
    source = Path(__file__).with_name("dequantize.cu")
    return gpu.kernel(source, READER=reader, OUTPUT=dtype, WIDTH=width, WARPS=WARPS, LOADS_IN_FLIGHT=LOADS_IN_FLIGHT)
