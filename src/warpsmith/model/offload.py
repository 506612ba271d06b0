"""A model whose experts do not all fit on the GPU: how many stay there, and their way into the pools as it loads."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from warpsmith import formats, jit
from warpsmith.checkpoint import LoadPlan, MoeSpec, WeightName
from warpsmith.formats import Weight
from warpsmith.model.arena import Arena
from warpsmith.offload import ExpertPool, ExpertPrefetcher, ExpertTable, blob_bytes, host_slabs, trial

ROLES = "moe.gate", "moe.up", "moe.down"


class RoutedExperts(NamedTuple):
    """The sizes of one layer's routed experts."""

    experts: int
    blob_bytes: int  # of one
    weight_bytes: int  # of all, as ordinary weights


@dataclass(frozen=True)
class OffloadPlan:
    """How many experts are on the GPU, and how many on the host. Layers whose blobs have one size share a pool."""

    layers: dict[int, RoutedExperts]
    share: float = 0.0  # of each pool's experts that are resident

    @staticmethod
    def of(plan: LoadPlan) -> "OffloadPlan":
        """The plan with the fewest resident experts. Experts that every token takes are never offloaded."""
        meta = torch.device("meta")

        def empty(name: WeightName) -> Weight:
            shape, format = plan.definitions[name].shape, plan.format_of(name)
            return formats.empty(shape, format, meta) if format else torch.empty(shape, dtype=plan.dtype, device=meta)

        def routed(layer: int) -> RoutedExperts:
            weights = [empty(WeightName(role, layer)) for role in ROLES]
            return RoutedExperts(weights[0].shape[0], blob_bytes(weights), sum(weight.nbytes for weight in weights))

        ffns = enumerate(layer.ffn for layer in plan.spec.layers)
        return OffloadPlan({at: routed(at) for at, ffn in ffns if isinstance(ffn, MoeSpec) and ffn.top_k < ffn.experts})

    def filling(self, room: int) -> "OffloadPlan":
        """The plan with as many resident experts as keep `device_bytes` within `room`, or else the fewest."""
        blobs = sum(layer.experts * layer.blob_bytes for layer in self.layers.values())
        return replace(self, share=min(1.0, max(0.0, room - replace(self, share=0.0).device_bytes) / blobs))

    def check_pinning(self, device: torch.device) -> None:
        """Pins what the pools will, or raises CapacityError. PyTorch keeps the memory, and hands it to them later."""
        _ = [host_slabs(count, size, device) for size, count in (self.experts - self.resident).items()]

    @property
    def experts(self) -> Counter[int]:
        """The number of experts for each size of blob."""
        counts: Counter[int] = Counter()
        for layer in self.layers.values():
            counts[layer.blob_bytes] += layer.experts
        return counts

    @property
    def resident(self) -> Counter[int]:
        return Counter({size: min(count, 1 + int(self.share * count)) for size, count in self.experts.items()})

    @property
    def layer_bytes(self) -> int:
        return max((layer.experts * layer.blob_bytes for layer in self.layers.values()), default=0)

    @property
    def device_bytes(self) -> int:
        """The resident blobs, and for prefill one layer's ordinary weights and the next one's blobs."""
        return _bytes(self.resident) + 2 * self.layer_bytes

    @property
    def host_bytes(self) -> int:
        return _bytes(self.experts - self.resident)

    @property
    def replaced_bytes(self) -> int:
        """The part of `LoadPlan.nbytes` that `device_bytes` and `host_bytes` take the place of."""
        return sum(layer.weight_bytes for layer in self.layers.values())


class Offload:
    """Each layer's experts are loaded as usual, into the memory that prefill will use, and then move to a pool."""

    def __init__(self, plan: OffloadPlan, device: torch.device) -> None:
        gpu, resident = jit.gpu_for(device), plan.resident
        assert gpu is not None
        if not gpu.verified:
            gpu = trial.checked(gpu, device)
        self.layers = plan.layers
        self._pools = {
            size: ExpertPool(gpu, device, count, count - resident[size], size) for size, count in plan.experts.items()
        }
        self._taken: Counter[int] = Counter()
        self._staging = Arena(plan.layer_bytes, len(ROLES), device)
        self._prefetcher = ExpertPrefetcher(plan.layer_bytes, device)

    def staging(self) -> Arena:
        """An arena for one layer's experts, which is the same memory each time."""
        return copy.copy(self._staging)

    def take(self, weights: Sequence[Weight]) -> ExpertTable:
        size = blob_bytes(weights)
        table = ExpertTable(weights, self._pools[size], self._taken[size], self._prefetcher)
        self._taken[size] += weights[0].shape[0]
        return table


def _bytes(blobs: Counter[int]) -> int:
    return sum(size * count for size, count in blobs.items())
