"""The weights of a safetensors checkpoint: all matched against the spec first, then streamed in pieces."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from warpsmith.checkpoint.names import EMBEDDING, HEAD, Storage, storages
from warpsmith.checkpoint.shards import map_tensors
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.weights import Shape, WeightName, weight_shapes
from warpsmith.errors import FileError

# The most that is converted on the host at once: 64 MB in FP32, and enough to keep the link to the GPU busy.
PIECE_VALUES = 16 * 2**20

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_DERIVED = ".rotary_emb.inv_freq"  # older checkpoints store this buffer, which follows from the config


class StoredWeights:
    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._folder = folder
        self._tensors = {name: t for name, t in map_tensors(folder).items() if not name.endswith(_DERIVED)}
        if spec.tied and EMBEDDING in self._tensors and HEAD in self._tensors:
            spec = replace(spec, tied=torch.equal(self._tensors[EMBEDDING], self._tensors[HEAD]))
            if spec.tied:
                del self._tensors[HEAD]

        shapes = weight_shapes(spec)
        self._storages = {name: self._choose(storages(name, spec), shape) for name, shape in shapes.items()}
        expected = {
            tensor: _stored_shape(self._storages[name], shape)
            for name, shape in shapes.items()
            for tensor in self._storages[name].tensors(shape[0])
        }
        self._check_names(expected.keys())
        for tensor, shape in expected.items():
            self._check_tensor(tensor, shape)

        # The files have the last word on the type, and on whether the head is the embedding.
        self.spec = replace(spec, dtype=self._tensors[self._storages[WeightName("query", 0)].pattern].dtype)

    def read_into(self, name: WeightName, destination: torch.Tensor) -> None:
        storage = self._storages[name]
        sources = [self._tensors[tensor] for tensor in storage.tensors(len(destination))]
        if storage.part == "expert":
            for expert, source in zip(destination, sources, strict=True):
                _copy(expert, source)
        elif storage.part == "whole":
            _copy(destination, sources[0])
        else:
            first, second = sources[0].chunk(2, dim=1)
            _copy(destination, first if storage.part == "first half" else second)

    def _choose(self, options: list[Storage], shape: Shape) -> Storage:
        """The way that this checkpoint uses; or else the commonest, to report the weight as missing."""
        used = (option for option in options if any(t in self._tensors for t in option.tensors(shape[0])))
        return next(used, options[0])

    def _check_names(self, expected: Iterable[str]) -> None:
        wanted = dict.fromkeys(expected)
        faults = []
        if missing := [name for name in wanted if name not in self._tensors]:
            faults.append(f"lacks {_some(missing)}, which config.json calls for")
        if unused := [name for name in self._tensors if name not in wanted]:
            faults.append(f"holds {_some(unused)}, for which config.json has no use")
        if faults:
            raise FileError(f"{self._folder} {', and '.join(faults)}")

    def _check_tensor(self, name: str, shape: Shape) -> None:
        tensor = self._tensors[name]
        if tensor.dtype not in _DTYPES:
            raise FileError(f"{self._folder}: {name} is {tensor.dtype}, but should be BF16, FP16 or FP32")
        if tensor.shape != shape:
            found, wanted = list(tensor.shape), list(shape)
            raise FileError(f"{self._folder}: {name} has shape {found}, but config.json calls for {wanted}")


def _stored_shape(storage: Storage, shape: Shape) -> Shape:
    if storage.part == "whole":
        return shape
    return shape[1:] if storage.part == "expert" else (shape[0], 2 * shape[1], shape[2])


def _copy(destination: torch.Tensor, source: torch.Tensor) -> None:
    """Copy in contiguous pieces of the final type: for any other, PyTorch makes a temporary on the GPU."""
    if not (destination.is_contiguous() and source.is_contiguous()):
        for to, part in zip(destination, source, strict=True):
            _copy(to, part)
        return
    for start in range(0, source.numel(), PIECE_VALUES):
        to, piece = (tensor.view(-1)[start : start + PIECE_VALUES] for tensor in (destination, source))
        to.copy_(piece if to.is_cpu else piece.to(to.dtype))


def _some(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
