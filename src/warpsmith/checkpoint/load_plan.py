"""The load plan: for each weight of a model, its source, its format and its destination on the device.

The plan is made once, before anything is read. The memory plan adds up its sizes, and the loader carries it out.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch

from warpsmith import formats
from warpsmith.checkpoint.codecs import Shape, pieces, put
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.formats import Weight


class WeightName(NamedTuple):
    """A weight's place in the model, whatever a file calls it. A role reads like "attention.query" or "head"."""

    role: str
    layer: int | None = None


class Normal(NamedTuple):
    deviation: float


class Uniform(NamedTuple):
    low: float
    high: float


USUAL = Normal(0.02)


class WeightDef(NamedTuple):
    """What a block declares about one of its weights."""

    shape: Shape
    dtype: torch.dtype | None = None  # in which it is held if it is plain; None is the model's type
    quantizable: bool = False  # its kernels read every `QuantFormat`
    sensitive: bool = False  # `quantize=` leaves it as it is stored
    group: str | None = None  # neighbours of one group and one format are joined along their rows, as Q, K and V are
    random: Normal | Uniform | float = USUAL  # its values with `random_weights`
    on_host: bool = False  # a table that has no destination: its block reads rows from the source

    def nbytes(self, dtype: torch.dtype, format: str | None = None) -> int:
        """Its size in a format, or else plain in a model of that type."""
        if self.on_host:
            return 0
        if format:
            return formats.packed_bytes(self.shape, format)
        return math.prod(self.shape) * (self.dtype or dtype).itemsize


WeightDefs = Mapping[WeightName, WeightDef]


class Source(Protocol):
    """Where one weight's values come from, with any transform that they need on the way."""

    @property
    def format(self) -> str | None:
        """The format in which the weight can stay as it is stored, or None if it is to be plain."""

    def read_into(self, destination: Weight) -> None:
        """Fill a view of the weight's shape, in any format, with no temporary of that size on any device."""


class WeightStore(Protocol):
    """A checkpoint's weights: the tensors of its files, or random ones."""

    def locate(self, spec: ModelSpec, definitions: WeightDefs) -> dict[WeightName, Source]:
        """Find the source of every weight. A tensor that is missing, misshapen or left over is a FileError."""


@dataclass(frozen=True)
class QuantPlan:
    """The model's type, and the format of every weight that is not plain."""

    dtype: torch.dtype
    formats: Mapping[WeightName, str] = field(default_factory=dict)
    expanded: bool = False  # the weights have the values of those formats, but are held plain


class PlannedWeight(NamedTuple):
    name: WeightName
    source: Source
    rounding: str | None  # a format to round the values to, where the destination is plain
    rows: tuple[slice, ...]  # its part of the destination

    def read_into(self, destination: Weight) -> None:
        if self.rounding is None:
            self.source.read_into(destination)
            return
        rounded = formats.empty(destination.shape, self.rounding, destination.device)
        self.source.read_into(rounded)
        for index in pieces(destination.shape):
            put(destination[index], rounded[index])


class Destination(NamedTuple):
    """One tensor on the device, plain or quantised, and the weights that fill its rows."""

    shape: Shape
    dtype: torch.dtype  # if it has no format
    format: str | None
    weights: tuple[PlannedWeight, ...]

    @property
    def nbytes(self) -> int:
        return WeightDef(self.shape).nbytes(self.dtype, self.format)


@dataclass(frozen=True)
class LoadPlan:
    spec: ModelSpec
    definitions: WeightDefs
    sources: Mapping[WeightName, Source]
    quant: QuantPlan

    @property
    def dtype(self) -> torch.dtype:
        """The type of the plain weights, and of the activations between ops."""
        return self.quant.dtype

    @property
    def nbytes(self) -> int:
        return sum(destination.nbytes for group in self.destinations.values() for destination in group)

    def format_of(self, name: WeightName) -> str | None:
        """The format that a weight has on the device, or None if it is plain there."""
        return None if self.quant.expanded else self.quant.formats.get(name)

    @cached_property
    def destinations(self) -> dict[WeightName, tuple[Destination, ...]]:
        """The tensors of each group, which are as few as its formats allow. A lone weight is a group of its name."""
        groups: dict[WeightName, list[WeightName]] = {}
        for name, definition in self.definitions.items():
            if not definition.on_host:
                groups.setdefault(WeightName(definition.group or name.role, name.layer), []).append(name)
        return {
            group: tuple(self._join(list(run), format) for format, run in itertools.groupby(names, self.format_of))
            for group, names in groups.items()
        }

    def _join(self, names: list[WeightName], format: str | None) -> Destination:
        first = self.definitions[names[0]]
        axis = max(len(first.shape) - 2, 0)  # the rows of a matrix, or of each expert's
        edges = [0, *itertools.accumulate(self.definitions[name].shape[axis] for name in names)]
        weights = tuple(
            PlannedWeight(name, self.sources[name], self._rounding(name), (*[slice(None)] * axis, slice(*rows)))
            for name, rows in zip(names, itertools.pairwise(edges), strict=True)
        )
        shape = (*first.shape[:axis], edges[-1], *first.shape[axis + 1 :])
        return Destination(shape, first.dtype or self.dtype, format, weights)

    def _rounding(self, name: WeightName) -> str | None:
        """An expanded weight gets the values that a GPU would have."""
        format = self.quant.formats.get(name)
        return format if self.quant.expanded and format != self.sources[name].format else None


def stored_formats(sources: Mapping[WeightName, Source]) -> dict[WeightName, str]:
    """The formats of the weights that can stay quantised as their files have them."""
    return {name: source.format for name, source in sources.items() if source.format}
