"""How a weight is found among the tensors of a checkpoint's files, in either container.

A family's table of `TensorNames` gives, for each role, the tensors that may hold it and the transform that takes such
a tensor to the weight.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warpsmith.checkpoint.codecs import PIECE_VALUES, Codec, GgufBlocks, Plain, Shape, SplitMxfp4, put
from warpsmith.checkpoint.load_plan import Source, WeightDefs, WeightName, WeightStore
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.errors import ArgumentError, FileError
from warpsmith.formats import Weight

# Enough to tell how experts are named though some are missing, and quick however many a config claims.
PROBED_EXPERTS = 8


# ---- Transforms. The `shape` of each is that of a tensor in the file.


class Whole(NamedTuple):
    """The tensor is the weight."""

    shape: Shape

    def read_into(self, tensors: Sequence[Codec], destination: Weight) -> None:
        tensors[0].read_into(destination)


class PerExpert(NamedTuple):
    """Each expert has a tensor, and so has a dense MLP's only one."""

    shape: Shape
    experts: int

    def read_into(self, tensors: Sequence[Codec], destination: Weight) -> None:
        """Repacking takes dozens of launches, however small the matrix, so quantised experts share them."""
        step = max(1, PIECE_VALUES // math.prod(self.shape))
        for first in range(0, len(tensors), step):
            head, *others = tensors[first : first + step]
            if others and head.format and (stack := head.stacked(others)):
                stack.read_into(destination[first : first + step])
                continue
            for expert, tensor in enumerate((head, *others), first):
                tensor.read_into(destination[expert])


class Rows(NamedTuple):
    """The tensor's rows are runs of `sizes`, over and over. The weight is the run at `place` in each repeat."""

    shape: Shape
    sizes: tuple[int, ...]
    place: int

    @staticmethod
    def of(weight: Shape, sizes: tuple[int, ...], place: int) -> "Rows":
        *leading, rows, width = weight
        return Rows((*leading, rows // sizes[place] * sum(sizes), width), sizes, place)

    def read_into(self, tensors: Sequence[Codec], destination: Weight) -> None:
        first, run, period = sum(self.sizes[: self.place]), self.sizes[self.place], sum(self.sizes)
        *leading, height, _ = destination.shape
        every = (slice(None),) * len(leading)
        if run == 1 and (strided := tensors[0].view((*every, slice(first, None, period)))):
            strided.read_into(destination)
            return
        for repeat in range(height // run):
            part = destination[(*every, slice(repeat * run, (repeat + 1) * run))]
            tensors[0].read_into(part, first + repeat * period)


class Computed(NamedTuple):
    """The weight is small, and a function of the whole tensor in FP32."""

    shape: Shape
    function: Callable[[Tensor], Tensor]

    def read_into(self, tensors: Sequence[Codec], destination: Weight) -> None:
        whole = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        tensors[0].read_into(whole)
        put(destination, self.function(whole))


Transform = Whole | PerExpert | Rows | Computed

# Makes a weight's transform from its shape and from the spec of its layer's mixer, which is None outside the layers.
TransformFor = Callable[[Shape, Any], Transform]


def whole(shape: Shape, mixer: object) -> Transform:
    return Whole(shape)


def per_expert(shape: Shape, mixer: object) -> Transform:
    return PerExpert(shape[1:], shape[0])


def half(place: int) -> TransformFor:
    """The first or the second half of each matrix's rows, as of a fused gate and up."""
    return lambda shape, mixer: Rows.of(shape, (shape[-2], shape[-2]), place)


# ---- Names


class FileTensor(NamedTuple):
    """One way in which a file may hold a weight."""

    pattern: str  # its name, after the layer's prefix. {expert} stands for an expert's number, {root} for the model's.
    transform: TransformFor = whole
    transposed: bool = False  # a plain matrix has its inputs first
    keeps_fp32: bool = False  # if it is stored in FP32, it stays so, as the format F32
    ffn: type | None = None  # if given, only layers with this kind of feed-forward network hold the weight so
    spec: str = "mixer"  # the field of its `LayerSpec` that `transform` is given
    top_level: bool = False  # its name lacks the layer's prefix


# For each role, the ways in which files hold it, the commonest first. A string is a tensor that needs no transform.
TensorNames = Mapping[str, Sequence[FileTensor | str]]


@dataclass(frozen=True)
class FileSource:
    origin: Path
    pattern: str
    tensors: Sequence[Codec]
    transform: Transform
    format: str | None
    mappings: Sequence[mmap.mmap]

    def read_into(self, destination: Weight) -> None:
        try:
            self.transform.read_into(self.tensors, destination)
        except ArgumentError as error:
            verb, name = "read" if self.format else "quantise", self.pattern.format(expert="*")
            raise FileError(f"{self.origin}: cannot {verb} {name}: {error}") from error
        for mapping in self.mappings:  # or the file would count as the process's memory, beside the weights
            mapping.madvise(mmap.MADV_DONTNEED)


class _Match(NamedTuple):
    way: FileTensor  # with its whole name
    transform: Transform

    def names(self, most: int | None = None) -> list[str]:
        count = self.transform.experts if isinstance(self.transform, PerExpert) else 1
        return [self.way.pattern.format(expert=expert) for expert in range(min(count, most or count))]


@dataclass(frozen=True)
class FileWeights:
    """The tensors of a checkpoint, and its family's names for them."""

    origin: Path
    tensors: Mapping[str, Codec]
    names: TensorNames
    layer_prefix: str  # with {layer} for its number
    authority: str  # what errors call the place that the spec came from
    root: str = ""
    mappings: Sequence[mmap.mmap] = ()  # read-only ones, of the files

    def locate(self, spec: ModelSpec, definitions: WeightDefs) -> dict[WeightName, Source]:
        matches: dict[WeightName, _Match] = {}
        expected: list[str] = []
        for name, definition in definitions.items():
            matches[name] = self._match(name, definition.shape, spec)
            expected += matches[name].names()
            if len(expected) > 2 * len(self.tensors) + len(definitions):  # a mistyped count: enough to report it
                break
        self._check_names(expected, complete=len(matches) == len(definitions))
        return {name: self._source(match, definitions[name].quantizable) for name, match in matches.items()}

    def _match(self, name: WeightName, shape: Shape, spec: ModelSpec) -> _Match:
        """Choose the way that this checkpoint uses; or else the commonest, to report the weight as missing."""
        prefix = "" if name.layer is None else self.layer_prefix.format(layer=name.layer)
        layer = None if name.layer is None else spec.layers[name.layer]
        options = []
        for option in self.names[name.role]:
            way = FileTensor(option) if isinstance(option, str) else option
            if way.ffn and layer and not isinstance(layer.ffn, way.ffn):
                continue
            way = way._replace(pattern=("" if way.top_level else prefix) + way.pattern.replace("{root}", self.root))
            options.append(_Match(way, way.transform(shape, layer and getattr(layer, way.spec))))
            if any(tensor in self.tensors for tensor in options[-1].names(PROBED_EXPERTS)):
                return options[-1]
        return options[0]

    def _check_names(self, expected: Iterable[str], complete: bool) -> None:
        wanted = dict.fromkeys(expected)
        faults = []
        if missing := [name for name in wanted if name not in self.tensors]:
            faults.append(f"lacks {_some(missing)}, which {self.authority} calls for")
        if complete and (unused := [name for name in self.tensors if name not in wanted]):
            faults.append(f"holds {_some(unused)}, for which {self.authority} has no use")
        if faults:
            raise FileError(f"{self.origin} {', and '.join(faults)}")

    def _source(self, match: _Match, quantizable: bool) -> FileSource:
        tensors = [self._fitted(name, match.way, match.transform.shape) for name in match.names()]
        found = {tensor.format for tensor in tensors}
        format = found.pop() if quantizable and len(found) == 1 else None
        return FileSource(self.origin, match.way.pattern, tensors, match.transform, format, self.mappings)

    def _fitted(self, name: str, way: FileTensor, shape: Shape) -> Codec:
        """Return the tensor as a view of this shape, or say how it differs."""
        tensor = self.tensors[name]
        if (dropped := len(shape) - len(tensor.shape)) > 0:  # GGUF writers may drop leading dimensions of 1
            tensor = tensor.view((None,) * dropped) or tensor
        transposed = way.transposed and not isinstance(tensor, SplitMxfp4)  # whose blocks always run along the inputs
        if transposed and tensor.format:
            raise FileError(f"{self.origin}: {name} is {tensor.format}, but should be MXFP4 or unquantised")
        if tensor.shape != (wanted := (*shape[:-2], shape[-1], shape[-2]) if transposed else shape):
            found = f"{name} has shape {list(tensor.shape)}"
            raise FileError(f"{self.origin}: {found}, but {self.authority} calls for {list(wanted)}")
        if way.keeps_fp32 and tensor.data.dtype == torch.float32:
            return GgufBlocks(tensor.data.view(torch.uint8), "F32")
        return Plain(tensor.data.mT) if transposed else tensor


# Finds a model's multi-token prediction (MTP) head, if it has one. Only a load that wants the head calls it.
FindHead = Callable[[], WeightStore | None]


def _some(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
