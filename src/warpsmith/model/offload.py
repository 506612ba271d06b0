"""A model whose experts do not all fit on the GPU: how many stay there, and their way into the pools as it loads."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from warpsmith import formats, jit
from warpsmith.checkpoint import ModelSpec, WeightName, weight_shapes
from warpsmith.formats import Weight
from warpsmith.model.arena import Arena
from warpsmith.model.packing import Packing
from warpsmith.offload import ExpertPool, ExpertPrefetcher, ExpertTable, blob_bytes

ROLES = "gate", "up", "down"

Place = tuple[int, int]  # of a mixture: its layer, and its index there


class Routed(NamedTuple):
    experts: int
    blob_bytes: int
    weight_bytes: int  # of all its experts, as ordinary weights


@dataclass(frozen=True)
class Split:
    """Known before anything is loaded. Mixtures whose blobs have one size share a pool."""

    mixtures: dict[Place, Routed]
    share: float = 0.0  # of each pool's experts that are resident

    @staticmethod
    def of(spec: ModelSpec, packing: Packing) -> "Split":
        """With the fewest resident experts. Those that every token takes are not its concern."""
        shapes, meta = weight_shapes(spec), torch.device("meta")

        def routed(place: Place) -> Routed:
            weights = [
                formats.empty(shapes[name], packing.resident[name], meta)
                if name in packing.resident
                else torch.empty(shapes[name], dtype=packing.dtype, device=meta)
                for name in (WeightName(role, *place) for role in ROLES)
            ]
            return Routed(weights[0].shape[0], blob_bytes(weights), sum(weight.nbytes for weight in weights))

        each = (((i, j), own) for i, layer in enumerate(spec.layers) for j, own in enumerate(layer.mixtures))
        return Split({place: routed(place) for place, own in each if own.top_k < own.experts})

    def filling(self, room: int) -> "Split":
        """With as many as keep `device_bytes` within `room`, or else the fewest."""
        blobs = sum(own.experts * own.blob_bytes for own in self.mixtures.values())
        return replace(self, share=min(1.0, max(0.0, room - replace(self, share=0.0).device_bytes) / blobs))

    @property
    def experts(self) -> Counter[int]:
        """By the size of their blobs, as is `resident`."""
        counts: Counter[int] = Counter()
        for own in self.mixtures.values():
            counts[own.blob_bytes] += own.experts
        return counts

    @property
    def resident(self) -> Counter[int]:
        return Counter({size: min(count, 1 + int(self.share * count)) for size, count in self.experts.items()})

    @property
    def layer_bytes(self) -> int:
        return max((own.experts * own.blob_bytes for own in self.mixtures.values()), default=0)

    @property
    def device_bytes(self) -> int:
        """The resident blobs, and for prefill one layer's ordinary weights and the next one's blobs."""
        return _bytes(self.resident) + 2 * self.layer_bytes

    @property
    def host_bytes(self) -> int:
        return _bytes(self.experts - self.resident)

    @property
    def replaced_bytes(self) -> int:
        """The part of the model's `weight_bytes` that those two stand for."""
        return sum(own.weight_bytes for own in self.mixtures.values())


class Offload:
    """Each mixture is loaded as usual, into the memory that prefill will use, and its experts then move to a pool."""

    def __init__(self, split: Split, device: torch.device) -> None:
        gpu, resident = jit.gpu_for(device), split.resident
        assert gpu is not None
        self.mixtures = split.mixtures
        self._pools = {
            size: ExpertPool(gpu, device, count, count - resident[size], size) for size, count in split.experts.items()
        }
        self._taken: Counter[int] = Counter()
        self._staging = Arena(split.layer_bytes, len(ROLES), device)
        self._prefetcher = ExpertPrefetcher(split.layer_bytes, device)

    def staging(self) -> Arena:
        """The same memory each time."""
        return copy.copy(self._staging)

    def take(self, weights: Sequence[Weight]) -> ExpertTable:
        size = blob_bytes(weights)
        table = ExpertTable(weights, self._pools[size], self._taken[size], self._prefetcher)
        self._taken[size] += weights[0].shape[0]
        return table


def _bytes(blobs: Counter[int]) -> int:
    return sum(size * count for size, count in blobs.items())
