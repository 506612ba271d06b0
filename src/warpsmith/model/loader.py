"""Gives a weight its place, once and for good, and has the checkpoint fill it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

from torch import Tensor

from warpsmith import formats
from warpsmith.checkpoint import WeightName, Weights, pieces, put
from warpsmith.formats import Weight
from warpsmith.model.arena import Arena
from warpsmith.model.memory import resident_dtype
from warpsmith.model.offload import Offload
from warpsmith.model.packing import Packing
from warpsmith.offload import ExpertTable
from warpsmith.ops.linear import Stack
from warpsmith.ops.norm import Norm


@dataclass(frozen=True)
class Loader:
    """Loads the weights of the model itself, or of one of its layers or mixtures."""

    weights: Weights
    shapes: dict[WeightName, tuple[int, ...]]
    packing: Packing
    arena: Arena
    advance: Callable[[float], None]
    offload: Offload | None = None
    layer: int | None = None
    mixture: int | None = None

    def vector(self, *roles: str) -> Tensor:
        """Weights that are never packed, such as gains or biases, end to end."""
        return cast("Tensor", self._joined(roles)[0])

    def norm(self, role: str, epsilon: float) -> Norm:
        return Norm(self.vector(role), epsilon)

    def number(self, role: str) -> float:
        """One that kernels take as an argument."""
        return self.vector(role).item()

    def weight(self, role: str) -> Weight:
        return self._joined([role])[0]

    def stack(self, *roles: str) -> Stack:
        """The rows of each of `roles` in turn: one weight, or as few as their formats allow."""
        parts = tuple(self._joined(run)[0] for run in self._runs(roles))
        return parts if len(parts) > 1 else parts[0]

    def side_by_side(self, *roles: str) -> list[Weight]:
        """A weight for each of `roles`. Those of one format are neighbours in memory, expert by expert."""
        return [view for run in self._runs(roles) for view in self._joined(run)[1]]

    def experts(self) -> tuple[Weight, Weight, Weight, ExpertTable | None]:
        """A mixture's gate, up and down, and its table if it is offloaded."""
        offload = self.offload if self.offload and (self.layer, self.mixture) in self.offload.mixtures else None
        own = replace(self, arena=offload.staging()) if offload else self
        (gate, up), down = own.side_by_side("gate", "up"), own.weight("down")
        return gate, up, down, offload.take((gate, up, down)) if offload else None

    def _name(self, role: str) -> WeightName:
        return WeightName(role, self.layer, self.mixture)

    def _format(self, role: str) -> str | None:
        return self.packing.resident.get(self._name(role))

    def _runs(self, roles: Sequence[str]) -> list[list[str]]:
        return [list(run) for _, run in itertools.groupby(roles, self._format)]

    def _joined(self, roles: Sequence[str]) -> tuple[Weight, list[Weight]]:
        """One weight with the rows of all `roles`, which have one format, and the view of each."""
        names, format = [self._name(role) for role in roles], self._format(roles[0])
        axis = int(
            self.mixture is not None and names[0].role_and_kind[0] in ("gate", "up", "down")
        )  # after the experts
        edges = [0, *itertools.accumulate(self.shapes[name][axis] for name in names)]
        shape = list(self.shapes[names[0]])
        shape[axis] = edges[-1]
        dtype = resident_dtype(names[0], self.packing.dtype)
        whole = self.arena.packed(shape, format) if format else self.arena.plain(shape, dtype)
        views = [whole[(*[slice(None)] * axis, slice(*rows))] for rows in itertools.pairwise(edges)]
        for name, view in zip(names, views, strict=True):
            self._fill(name, view)
            self.advance(view.nbytes)
        return whole, views

    def _fill(self, name: WeightName, destination: Weight) -> None:
        format = self.packing.formats.get(name)
        if not self.packing.expanded or format is None or format == self.weights.format_of(name):
            self.weights.read_into(name, destination)
            return
        rounded = formats.empty(destination.shape, format, destination.device)  # to the values that a GPU would have
        self.weights.read_into(name, rounded)
        for index in pieces(destination.shape):
            put(destination[index], rounded[index])
