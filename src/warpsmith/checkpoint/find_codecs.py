"""Which tensors of a safetensors checkpoint make up each weight, and the codec that reads them.

A config says which modules are quantised in patterns that each tool spells in its own way. The tensors' names, types
and shapes say it exactly, so they decide. The config only tells apart encodings that look alike.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from warpsmith.checkpoint.codecs import FLOATS, Codec, Fp8Rows, Fp8Tiles, Plain, Shape, SplitMxfp4, SplitNvfp4
from warpsmith.checkpoint.int4_codecs import WORD_CODES, AwqInt4, CompressedInt4, GptqInt4
from warpsmith.checkpoint.quant_config import QuantConfig
from warpsmith.errors import FileError
from warpsmith.formats import QUANT_FORMATS, width_multiple
from warpsmith.formats.quant_formats import FP8_BLOCK, INT4_GROUPS, NVFP4_SPAN

# For engines that quantise activations too. Warpsmith keeps them in 16 bits.
_ACTIVATION_SCALES = re.compile(r".*[._]((input|output)_(global_)?scale|activation_scale|(input|output)_zero_point)")

_E4M3, _UINT8, _INT32 = torch.float8_e4m3fn, torch.uint8, torch.int32


class _Tensors:
    """The tensors of a checkpoint. Each finder takes those of its weight out of `rest`."""

    def __init__(self, folder: Path, tensors: Mapping[str, Tensor], config: QuantConfig) -> None:
        self.folder, self.all, self.config = folder, tensors, config
        self.rest = {name: tensor for name, tensor in tensors.items() if not _ACTIVATION_SCALES.fullmatch(name)}

    def take(self, name: str, owner: str, dtypes: tuple[torch.dtype, ...], *shapes: Shape) -> Tensor:
        """Take a tensor that goes with `owner`. It must have one of the `shapes`, if any are given."""
        if name not in self.rest:
            raise FileError(f"{self.folder}: {owner} is {self.all[owner].dtype}, but its scales, {name}, are missing")
        tensor = self.rest.pop(name)
        if tensor.dtype not in dtypes or (shapes and tensor.shape not in shapes):
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise self.error(name, f"{' or '.join(map(str, dtypes))} {wanted}".rstrip())
        return tensor

    def error(self, name: str, expected: str) -> FileError:
        tensor = self.all[name]
        return FileError(f"{self.folder}: {name} is {tensor.dtype} {list(tensor.shape)}, but should be {expected}")


Found = tuple[str, Codec] | None  # the name that the weight would have unquantised, and its codec


def find_codecs(folder: Path, tensors: Mapping[str, Tensor], config: QuantConfig) -> dict[str, Codec]:
    """Join each quantised tensor to its scales. Any module may have been left plain."""
    found: dict[str, Codec] = {}
    unclaimed = _Tensors(folder, tensors, config)
    for name, data in tensors.items():
        for finder in _FINDERS:
            if name in unclaimed.rest and (match := finder(name, data, unclaimed)):
                if match[0] != name and (match[0] in tensors or match[0] in found):
                    raise FileError(f"{folder} holds both {match[0]} and {name}, but should hold only one")
                found[match[0]] = match[1]
                del unclaimed.rest[name]
    for name, data in unclaimed.rest.items():
        if data.dtype not in FLOATS:
            raise unclaimed.error(name, "BF16, FP16 or FP32, or part of a weight in FP8 E4M3, NVFP4, MXFP4 or INT4")
        found[name] = Plain(data)
    return found


def _fp8(name: str, data: Tensor, tensors: _Tensors) -> Found:
    """NAME, with NAME_scale_inv or NAME_scale. Despite its name, the first multiplies too."""
    if data.dtype != _E4M3 or name.endswith("_scale"):  # those are NVFP4's factors
        return None
    if data.ndim < 2 or data.shape[-1] % width_multiple("FP8_BLOCK"):
        raise FileError(f"{tensors.folder}: {name} is FP8, so should be a matrix whose width is a multiple of 16")
    *leading, height, width = data.shape
    down, across = -(-height // FP8_BLOCK), -(-width // FP8_BLOCK)
    tiles = (*leading, down, across), (*leading, down, 1, across, 1)  # the second is ModelOpt's
    rows = (*leading, height, 1), (*leading, height)
    whole = (), (1,), (*leading, 1, 1)
    scales_name = f"{name}_scale" if f"{name}_scale" in tensors.rest else f"{name}_scale_inv"
    scales, data = tensors.take(scales_name, name, FLOATS, *tiles, *rows, *whole), data.view(_UINT8)
    if scales.shape in (*rows, *whole):
        return name, Fp8Rows(data, (scales[..., None] if scales.shape == rows[1] else scales).expand(rows[0]))
    return name, Fp8Tiles(data, scales.view(tiles[0]))


def _gpt_oss_mxfp4(name: str, data: Tensor, tensors: _Tensors) -> Found:
    """Nibbles in NAME_blocks [..., N, K/32, 16], and exponents in NAME_scales [..., N, K/32]."""
    if data.dtype != _UINT8 or not name.endswith(("_blocks", ".blocks")):
        return None
    stem = name.removesuffix("blocks")
    if data.ndim < 3 or data.shape[-1] != QUANT_FORMATS["MXFP4"].code_bytes:
        raise tensors.error(name, "[..., N, K/32, 16]")
    return stem[:-1], SplitMxfp4(data.flatten(-2), tensors.take(f"{stem}scales", name, (_UINT8,), data.shape[:-1]))


def _fp4(name: str, data: Tensor, tensors: _Tensors) -> Found:
    """Nibbles [N, K/2] in ModelOpt's `weight` or compressed-tensors' `weight_packed`, with `weight_scale`."""
    if data.dtype != _UINT8 or not name.endswith((".weight", ".weight_packed")):
        return None
    weight = name.removesuffix("_packed")
    if data.ndim != 2 or 2 * data.shape[1] % width_multiple("NVFP4"):
        raise tensors.error(name, f"[N, K/2], with K a multiple of {width_multiple('NVFP4')}")
    height, width, scales = len(data), 2 * data.shape[1], f"{weight}_scale"
    if name != weight and scales in tensors.rest and tensors.rest[scales].dtype == _UINT8:
        exponents = tensors.take(scales, name, (_UINT8,), (height, width // QUANT_FORMATS["MXFP4"].block))
        return weight, SplitMxfp4(data, exponents)
    factors = tensors.take(scales, name, (_E4M3,), (height, width // NVFP4_SPAN))
    if name == weight:
        scale = tensors.take(f"{weight}_scale_2", name, FLOATS, (), (1,))
    else:
        scale = tensors.take(f"{weight}_global_scale", name, FLOATS, (), (1,)).float().reciprocal()
    return weight, SplitNvfp4(data, factors.view(_UINT8), scale.expand(height, 1))


def _compressed_int4(name: str, data: Tensor, tensors: _Tensors) -> Found:
    if data.dtype != _INT32 or not name.endswith(".weight_packed"):
        return None
    weight = name.removesuffix("_packed")
    if f"{weight}_g_idx" in tensors.rest:
        raise FileError(f"{tensors.folder}: {weight}_g_idx reorders the columns (act-order), which cannot be read")
    height, width = tensors.take(f"{weight}_shape", name, (torch.int64, _INT32), (2,)).tolist()
    if data.shape != (height, width / WORD_CODES):
        raise tensors.error(name, f"[{height}, {width / WORD_CODES:g}], which is 4 bits for each of {[height, width]}")
    scales = tensors.take(f"{weight}_scale", name, FLOATS)
    if scales.ndim != 2 or len(scales) != height:
        raise tensors.error(f"{weight}_scale", f"[{height}, groups]")
    groups, zeros = scales.shape[1], None
    if f"{weight}_zero_point" in tensors.rest or tensors.config.has_zeros:
        zeros = tensors.take(f"{weight}_zero_point", name, (_INT32,), (-(-height // WORD_CODES), groups))
    return weight, CompressedInt4(data, scales, zeros, (height, width), _group(name, width, groups, tensors))


def _gptq_or_awq(name: str, data: Tensor, tensors: _Tensors) -> Found:
    if not name.endswith(".qweight"):
        return None
    module, method = name.removesuffix("qweight"), tensors.config.method
    if method not in ("gptq", "awq"):
        raise FileError(f"{tensors.folder} holds {name}, so its quantization_config.quant_method should be gptq or awq")
    scales = tensors.take(f"{module}scales", name, FLOATS)
    if scales.ndim != 2 or scales.shape[1] % WORD_CODES:
        raise tensors.error(f"{module}scales", f"[groups, N], with N a multiple of {WORD_CODES}")
    groups, height = scales.shape
    zeros = tensors.take(f"{module}qzeros", name, (_INT32,), (groups, height // WORD_CODES))  # so codes have 4 bits
    columns = height if method == "gptq" else height // WORD_CODES
    if data.dtype != _INT32 or data.shape[1:] != (columns,):
        raise tensors.error(name, f"{_INT32} [{'K/8' if method == 'gptq' else 'K'}, {columns}]")
    width = data.numel() * WORD_CODES // height
    fields = data, scales, zeros, (height, width), _group(name, width, groups, tensors)
    if method == "awq":
        return f"{module}weight", AwqInt4(*fields)
    order = tensors.take(f"{module}g_idx", name, (_INT32,), (width,)) if f"{module}g_idx" in tensors.rest else None
    return f"{module}weight", GptqInt4(*fields, order, tensors.config.zero_offset)


def _group(name: str, width: int, groups: int, tensors: _Tensors) -> int:
    """The length of a group. Only a power of two is sure not to come from a longer one with a short last group."""
    group, least = width // max(groups, 1), min(INT4_GROUPS.values())
    if not group or group * groups != width or group % least or (groups > 1 and group.bit_count() > 1):
        raise FileError(
            f"{tensors.folder}: {name} has {groups} groups in a row of {width}, but each should be a power of two "
            f"from {least} up, or a whole row that is a multiple of {least}"
        )
    return group


# Each is shown every tensor, and answers for those that hold its codes.
_FINDERS: tuple[Callable[[str, Tensor, _Tensors], Found], ...] = (
    _fp8,
    _gpt_oss_mxfp4,
    _fp4,
    _compressed_int4,
    _gptq_or_awq,
)
