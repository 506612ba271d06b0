"""The weights of a safetensors checkpoint, with each quantised tensor joined to its scales."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from warpsmith.checkpoint.folder import CONFIG_FILE
from warpsmith.checkpoint.names import HEAD, embedding, root_of, storages, wanted
from warpsmith.checkpoint.shards import map_tensors
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.stored import Stored
from warpsmith.checkpoint.stored_weights import StoredWeights
from warpsmith.checkpoint.weights import WeightName
from warpsmith.errors import FileError
from warpsmith.formats import QUANT_FORMATS

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8, _MXFP4 = QUANT_FORMATS["FP8_BLOCK"], QUANT_FORMATS["MXFP4"]


def open_weights(folder: Path, spec: ModelSpec) -> tuple[ModelSpec, StoredWeights]:
    """The files have the last word on the spec's type, and on whether the head is the embedding."""
    mapped = map_tensors(folder)
    tensors = {name: mapped[name] for name in wanted(mapped)}
    root = root_of(tensors)
    if spec.tied and embedding(root) in tensors and HEAD in tensors:
        table, head = tensors[embedding(root)], tensors[HEAD]
        spec = replace(spec, tied={table.dtype, head.dtype} <= {*_FLOATS} and torch.equal(table, head))
        if spec.tied:
            del tensors[HEAD]
    weights = StoredWeights(folder, _join(folder, tensors), spec, partial(storages, root), CONFIG_FILE)
    return replace(spec, dtype=weights.dtype_of(WeightName("output", 0)) or spec.dtype), weights


def _join(folder: Path, tensors: dict[str, Tensor]) -> dict[str, Stored]:
    """Each tensor says for itself what it is, so any module may have been left unconverted."""
    stored, rest = {}, dict(tensors)

    def take_scales(name: str, owner: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
        if name not in rest:
            raise FileError(f"{folder}: {owner} is {tensors[owner].dtype}, but its scales, {name}, are missing")
        scales = rest.pop(name)
        if scales.shape != shape or scales.dtype not in dtypes:
            raise FileError(
                f"{folder}: {name} is {scales.dtype} {list(scales.shape)}, "
                f"but should be {' or '.join(map(str, dtypes))} {list(shape)}"
            )
        return scales

    for name, data in tensors.items():
        if data.dtype == torch.float8_e4m3fn:
            if data.ndim < 2 or data.shape[-1] % _FP8.run:
                raise FileError(f"{folder}: {name} is FP8, so should be a matrix whose width is a multiple of 16")
            tiles = (*data.shape[:-2], *(-(-size // _FP8.block) for size in data.shape[-2:]))
            scales = take_scales(f"{name}_scale_inv", name, tiles, _FLOATS)
            stored[name] = Stored(data.view(torch.uint8), _FP8.name, scales)
        elif data.dtype == torch.uint8 and name.endswith(("_blocks", ".blocks")):
            stem = name.removesuffix("blocks")
            if data.ndim < 3 or data.shape[-1] != _MXFP4.code_bytes:
                raise FileError(f"{folder}: {name} has shape {list(data.shape)}, but should be [..., N, K/32, 16]")
            if stem[:-1] in tensors:
                raise FileError(f"{folder} holds both {stem[:-1]} and {name}, but should hold only one")
            scales = take_scales(f"{stem}scales", name, data.shape[:-1], (torch.uint8,))
            stored[stem[:-1]] = Stored(data.flatten(-2), _MXFP4.name, scales, data.shape[-2] * _MXFP4.block)
        else:
            continue
        rest.pop(name, None)

    for name, data in rest.items():
        if data.dtype not in _FLOATS:
            raise FileError(f"{folder}: {name} is {data.dtype}, but should be BF16, FP16, FP32, FP8 E4M3 or MXFP4")
        stored[name] = Stored(data)
    return stored
