"""The weights in a checkpoint's files: all matched against the spec first, then streamed in pieces."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.storage import Storage
from warpsmith.checkpoint.stored import Stored, put
from warpsmith.checkpoint.weights import Shape, WeightName, weight_shapes
from warpsmith.errors import ArgumentError, FileError
from warpsmith.formats import Weight

# What a format with no kernel becomes. All such formats have far fewer bits, so this adds little to their error.
CONVERTED_FORMAT = "Q8_0"
# Enough to tell how experts are named though some are missing, and quick however many a config claims.
PROBED_EXPERTS = 8


class StoredWeights:
    """`storages` gives the ways in which the files may name a weight; `authority` is where the spec came from."""

    def __init__(
        self,
        origin: Path,
        tensors: Mapping[str, Stored],
        spec: ModelSpec,
        storages: Callable[[WeightName, Shape, ModelSpec], list[Storage]],
        authority: str,
    ) -> None:
        self._origin, self._tensors, self._authority = origin, dict(tensors), authority
        self._shapes = weight_shapes(spec)
        self._storages: dict[WeightName, Storage] = {}
        expected: dict[str, Shape] = {}
        for name, shape in self._shapes.items():
            storage = self._storages[name] = self._choose(storages(name, shape, spec), shape)
            expected |= dict.fromkeys(storage.tensors(shape[0]), storage.shape(shape))
            if len(expected) > 2 * len(tensors) + len(self._shapes):  # a mistyped count: enough to report it
                break
        self._check_names(expected)
        transposed = {storage.pattern for storage in self._storages.values() if storage.transposed}
        for tensor, shape in expected.items():
            self._fit(tensor, shape, tensor in transposed and self._tensors[tensor].format != "MXFP4")

    def format_of(self, name: WeightName) -> str | None:
        found = {CONVERTED_FORMAT if source.decode else source.format for source in self._sources(name)}
        return found.pop() if len(found) == 1 and name.can_pack else None

    def dtype_of(self, name: WeightName) -> torch.dtype | None:
        """The type of a weight that is stored plain."""
        source = self._sources(name)[0]
        return None if source.format else source.data.dtype

    def read_into(self, name: WeightName, destination: Weight) -> None:
        storage, sources = self._storages[name], self._sources(name)
        try:
            if storage.per_expert:
                for expert, source in enumerate(sources):
                    source.fill(destination[expert])
            elif storage.share:
                sizes, place = storage.share
                sources[0].fill_from_runs(destination, sum(sizes[:place]), sizes[place], sum(sizes))
            elif storage.derived:
                whole = torch.empty(storage.derived.shape, dtype=torch.float32, device="cpu")
                sources[0].fill(whole)
                put(destination, storage.derived.function(whole))
            else:
                sources[0].fill(destination)
        except ArgumentError as error:
            raise FileError(f"{self._origin}: cannot quantise {storage.pattern.format('*')}: {error}") from error

    def _fit(self, tensor: str, shape: Shape, transposed: bool) -> None:
        stored = self._tensors[tensor].with_rank(len(shape))
        if transposed and stored.format:
            raise FileError(f"{self._origin}: {tensor} is {stored.format}, but should be MXFP4 or unquantised")
        if stored.shape != (wanted := (*shape[:-2], shape[-1], shape[-2]) if transposed else shape):
            found = f"{tensor} has shape {list(stored.shape)}"
            raise FileError(f"{self._origin}: {found}, but {self._authority} calls for {list(wanted)}")
        self._tensors[tensor] = replace(stored, data=stored.data.mT) if transposed else stored

    def _sources(self, name: WeightName) -> list[Stored]:
        return [self._tensors[tensor] for tensor in self._storages[name].tensors(self._shapes[name][0])]

    def _choose(self, options: list[Storage], shape: Shape) -> Storage:
        """The way that this checkpoint uses; or else the commonest, to report the weight as missing."""
        probed = min(shape[0], PROBED_EXPERTS)
        used = (option for option in options if any(t in self._tensors for t in option.tensors(probed)))
        return next(used, options[0])

    def _check_names(self, expected: Iterable[str]) -> None:
        wanted = dict.fromkeys(expected)
        faults = []
        if missing := [name for name in wanted if name not in self._tensors]:
            faults.append(f"lacks {_some(missing)}, which {self._authority} calls for")
        unused = [name for name in self._tensors if name not in wanted]
        if unused and len(self._storages) == len(self._shapes):
            faults.append(f"holds {_some(unused)}, for which {self._authority} has no use")
        if faults:
            raise FileError(f"{self._origin} {', and '.join(faults)}")


def _some(names: list[str], shown: int = 3) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
