"""The tensors of a GGUF model, over all of its parts."""

import itertools
import math
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.checkpoint.codecs import Codec, ConvertedGgufBlocks, GgufBlocks, Plain
from warpsmith.checkpoint.gguf.header import Entry, File, Header, read_file, truncated
from warpsmith.checkpoint.unfinished import refuse_zero_tail
from warpsmith.errors import FileError
from warpsmith.formats import QUANT_FORMATS
from warpsmith.formats.repack import GGUF_BLOCKS

PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$", re.IGNORECASE)

MAX_WEIGHTS = 2**40  # of one tensor

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NAMES = {block.type: name for name, block in GGUF_BLOCKS.items()}


class _Type(NamedTuple):
    name: str
    block: int  # weights
    size: int  # bytes a block
    decode: Callable[[Tensor], Tensor] | None = None


def map_tensors(first: File) -> dict[str, Codec]:
    tensors: dict[str, Codec] = {}
    for file in _parts(first):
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


def check_types(header: Header) -> None:
    for entry in header.entries:
        _type(header.metadata.path, entry)


def _parts(first: File) -> list[File]:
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
    return ConvertedGgufBlocks(data, kind.name, width, kind.decode) if kind.decode else GgufBlocks(data, kind.name)


def _type(path: Path, entry: Entry) -> _Type:
    if name := _NAMES.get(entry.type):
        return _Type(name, QUANT_FORMATS[name].block, GGUF_BLOCKS[name].nbytes)

    import gguf  # slow to import, and the usual types need none of it

    try:
        kind = gguf.GGMLQuantizationType(entry.type)
    except ValueError as error:
        raise FileError(f"{path}: {entry.name} has type {entry.type}, which the gguf package does not know") from error

    def decode(data: Tensor) -> Tensor:
        return torch.from_numpy(gguf.dequantize(data.contiguous().numpy(), kind))

    block, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        decode(torch.zeros(1, size, dtype=torch.uint8, device="cpu"))
    except NotImplementedError as error:
        raise FileError(f"{path}: {entry.name} is {kind.name}, which the gguf package cannot decode") from error
    return _Type(kind.name, block, size, decode)
