"""The arguments of `Quantized`, checked, as rows of whole blocks in the layout that the format parses."""

from collections.abc import Callable

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats.bits import gather, spread, write
from warpsmith.formats.layouts import FP8_BLOCK, Layout

# A slice of the rows, counted over all leading dimensions -> uint8 [those rows, blocks * file bytes]
RowReader = Callable[[slice], Tensor]


def open_rows(data: Tensor, layout: Layout, scales: Tensor | None) -> tuple[torch.Size, RowReader]:
    """The shape of the weights, and how to read their rows."""
    is_fp8 = layout.name == "FP8_BLOCK"
    _check_tensor("data", data, (torch.uint8, torch.float8_e4m3fn) if is_fp8 else (torch.uint8,))
    if is_fp8 or (layout.name == "MXFP4" and scales is not None):
        wanted = (torch.float32, torch.bfloat16, torch.float16) if is_fp8 else (torch.uint8,)
        scales = _check_tensor("scales", scales, wanted).to(data.device)
        return _fp8(data.view(torch.uint8), scales) if is_fp8 else _split_mxfp4(data, scales)
    if scales is not None:
        raise ArgumentError(f"scales is given, but should be None: {layout.name} keeps its scales in data")
    whole = layout.file_bytes * max(1, layout.run // layout.block)
    if data.shape[-1] % whole:
        raise ArgumentError(f"data has {data.shape[-1]} bytes a row; {layout.name} needs a multiple of {whole}")
    rows = data.reshape(-1, data.shape[-1])
    return torch.Size((*data.shape[:-1], data.shape[-1] // layout.file_bytes * layout.block)), rows.__getitem__


def _fp8(data: Tensor, scales: Tensor) -> tuple[torch.Size, RowReader]:
    if data.ndim < 2 or data.shape[-1] % 16:
        raise ArgumentError(f"data has shape {list(data.shape)}; it should be [..., N, K], with K a multiple of 16")
    *leading, height, width = data.shape
    down, across = -(-height // FP8_BLOCK), -(-width // FP8_BLOCK)
    _check_shape("scales", scales, (*leading, down, across))
    rows, scales = data.reshape(-1, width), scales.reshape(-1, across)

    def read(part: slice) -> Tensor:
        index = torch.arange(*part.indices(len(rows)), device=data.device)
        own_scales = scales[index // height * down + index % height // FP8_BLOCK]
        codes = torch.nn.functional.pad(rows[part], (0, -width % FP8_BLOCK)).view(-1, FP8_BLOCK)
        return torch.cat([codes, write(own_scales.view(-1, 1), torch.float32)], 1)

    return data.shape, read


def _split_mxfp4(data: Tensor, scales: Tensor) -> tuple[torch.Size, RowReader]:
    """gpt-oss keeps the scales apart, and a block's nibbles in order."""
    *leading, blocks = scales.shape
    if data.shape != (*leading, 16 * blocks):
        _check_shape("data", data, (*leading, blocks, 16))
    rows, scales = data.reshape(-1, 16 * blocks), scales.reshape(-1, blocks)

    def read(part: slice) -> Tensor:
        return torch.cat([scales[part].reshape(-1, 1), gather(spread(rows[part].reshape(-1, 16), 4, 1), 4, 16)], 1)

    return torch.Size((*leading, 32 * blocks)), read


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
