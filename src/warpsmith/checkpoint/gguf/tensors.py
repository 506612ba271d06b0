"""The tensors of a GGUF model, over all of its parts."""

import itertools
import math
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from warpsmith.checkpoint.codecs import Codec, Fp8Rows, GgufBlocks, GgufNvfp4, Plain, TernaryBlocks
from warpsmith.checkpoint.gguf.header import Entry, File, Header, read_file, truncated
from warpsmith.checkpoint.unfinished import refuse_zero_tail
from warpsmith.errors import FileError
from warpsmith.formats import QUANT_FORMATS, width_multiple
from warpsmith.formats.repack import FP8_GGUF_BLOCK, GGUF_BLOCKS, NVFP4_GGUF_BLOCK, TERNARY_BLOCKS

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)

MAX_WEIGHTS = 2**40  # of one tensor

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_UNUSED_SCALES = ".input_scale", ".k_scale", ".v_scale"  # for engines that quantise activations, and of an FP8 cache


class _Type(NamedTuple):
    name: str
    block: int  # weights
    size: int  # bytes a block


_OTHER_BLOCKS = {"NVFP4": NVFP4_GGUF_BLOCK, "F8_E4M3": FP8_GGUF_BLOCK, **TERNARY_BLOCKS}
_TYPES = {
    **{block.type: _Type(name, QUANT_FORMATS[name].block, block.nbytes) for name, block in GGUF_BLOCKS.items()},
    **{block.type: _Type(name, block.weights, block.nbytes) for name, block in _OTHER_BLOCKS.items()},
}


def map_tensors(*parts: File) -> dict[str, Codec]:
    tensors: dict[str, Codec] = {}
    for file in parts:
        path, extents = file.metadata.path, []
        for entry in file.entries:
            if entry.name in tensors:
                raise FileError(f"{path} holds {entry.name}, but the model has a tensor of that name already")
            tensors[entry.name] = tensor = _map_tensor(file, entry)
            extents.append((entry.offset, entry.offset + tensor.data.nbytes, entry.name))
        for (_, end, name), (start, _, following) in itertools.pairwise(sorted(extents)):
            if start < end:
                raise FileError(f"{path} has a damaged header: {name} and {following} overlap")
        refuse_zero_tail(path, {name: tensors[name].data for *_, name in sorted(extents)})
    return tensors


def with_scales(path: Path, tensors: Mapping[str, Codec], weights: Collection[str]) -> dict[str, Codec]:
    """Join each NVFP4 or FP8 NAME.weight to its NAME.scale, which has a value for each expert, or only one.

    Where that is also one of the family's `weights`, as Gemma 4's scales of its experts are, ones take its place.
    """
    joined = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_SCALES)}
    for name, tensor in tensors.items():
        scale_name = f"{name.removesuffix('.weight')}.scale"
        if not isinstance(tensor, GgufNvfp4 | Fp8Rows) or scale_name not in joined:
            continue
        scale, experts = joined.pop(scale_name), tensor.shape[:-2]
        if not isinstance(scale, Plain) or scale.shape != (wanted := experts or (1,)):
            raise FileError(f"{path}: {scale_name} should be F32 with one value for each matrix of {name}")
        by_row = scale.data.view(*experts, 1, 1).expand(*tensor.shape[:-1], 1)
        joined[name] = replace(tensor, scales=by_row) if isinstance(tensor, Fp8Rows) else GgufNvfp4(tensor.data, by_row)
        if scale_name.endswith(tuple(weights)):
            joined[scale_name] = Plain(scale.data.new_ones(wanted))
    return joined


def check_types(header: Header) -> None:
    for entry in header.entries:
        _type(header.metadata.path, entry)


def read_parts(first: File) -> list[File]:
    path, count = first.metadata.path, first.metadata.integer("split.count", 1, least=0, most=99999)
    if count <= 1:
        return [first]
    if not (match := PART.search(path.name)):
        raise FileError(f"{path} is one of {count} parts, so its name should end in -00001-of-{count:05}.gguf")
    names = [f"{path.name[: match.start()]}-{part:05}-of-{count:05}{path.suffix}" for part in range(1, count + 1)]
    if first.metadata.integer("split.no", least=0):
        raise FileError(f"{path} is a later part of a split model; name its first part, {names[0]}")
    parts = [first]
    for number, name in enumerate(names[1:], 1):
        if not path.with_name(name).exists():
            raise FileError(f"{path.parent} lacks {name}, part {number + 1} of {count} of the model")
        parts.append(read_file(path.with_name(name)))
        if parts[-1].metadata.get("split.no") != number:
            raise parts[-1].metadata.error("split.no", f"{number}, as the file's name says")
    return parts


def _map_tensor(file: File, entry: Entry) -> Codec:
    path, kind = file.metadata.path, _type(file.metadata.path, entry)
    *leading, width = entry.shape or (1,)
    if not 0 < math.prod(entry.shape) <= MAX_WEIGHTS or width % kind.block:
        raise FileError(f"{path} has a damaged header: no {kind.name} tensor has {entry.name}'s shape, {entry.shape}")
    size = math.prod(entry.shape) // kind.block * kind.size
    if entry.offset + size > len(file.contents):
        raise truncated(path, len(file.contents), entry.offset + size)
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        data = torch.frombuffer(file.contents, dtype=torch.uint8, count=size, offset=entry.offset).view(*leading, -1)
    if kind.name in _PLAIN:
        return Plain(data.view(_PLAIN[kind.name]))
    if kind.name in GGUF_BLOCKS:
        return GgufBlocks(data, kind.name)
    if kind.name in TERNARY_BLOCKS:
        return TernaryBlocks(data, kind.name)
    unscaled = data.new_ones((), dtype=torch.float32).expand(*leading, 1)
    if kind.name == "NVFP4":
        return GgufNvfp4(data, unscaled)
    if not leading or width % width_multiple("FP8_BLOCK"):
        raise FileError(f"{path}: {entry.name} is FP8, so should be a matrix whose width is a multiple of 16")
    return Fp8Rows(data, unscaled)


def _type(path: Path, entry: Entry) -> _Type:
    if entry.type in _TYPES:
        return _TYPES[entry.type]

    import gguf  # slow to import, and the usual types need none of it

    name = next((kind.name for kind in gguf.GGMLQuantizationType if kind == entry.type), f"type {entry.type}")
    raise FileError(f"{path}: {entry.name} is {name}, which Warpsmith cannot read; take a file of another type")
