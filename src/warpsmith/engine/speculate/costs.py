"""What a forward pass costs, from a model's sizes and a table of devices. No clock is read, so choices repeat.

The unit is the time in which the device reads one byte of its own memory.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.checkpoint import LoadPlan, ModelSpec, MoeSpec, SparseAttentionSpec, WeightName
from warpsmith.model import CacheKind, CacheSpec, OffloadPlan
from warpsmith.model.offload import ROLES
from warpsmith.ops.batch import PAGE_TOKENS

# Neighbouring tokens share experts: in Granite, a draft adds those of 0.6 independent tokens.
_DRAFT_NOVELTY = 0.7
_HYPER_LAUNCHES = 1.3  # of a layer with hyper-connections, against one with norms
_MISS_SHARE = 0.55  # of what uniform routing would miss, since the most used experts are the resident ones


class DeviceCosts(NamedTuple):
    layer: float  # the launches of a layer and the waits between them, for one row
    wide_layer: float  # the same for more rows, whose kernels fuse less
    multiply: float  # of one weight with one more row
    reread: float  # a byte of the KV cache, for each draft
    link: float = 0.0  # a byte of an offloaded expert


_HOPPER = DeviceCosts(layer=30e6, wide_layer=40e6, multiply=0.06, reread=0.6, link=60)
_OTHER_TENSOR_CORES = DeviceCosts(layer=18e6, wide_layer=28e6, multiply=0.02, reread=0.4, link=40)
_NO_TENSOR_CORES = DeviceCosts(layer=25e6, wide_layer=35e6, multiply=0.25, reread=0.6, link=30)
_CPU = DeviceCosts(layer=3e6, wide_layer=5e6, multiply=0.2, reread=0.3)


def device_costs(device: torch.device) -> DeviceCosts:
    if (gpu := jit.gpu_for(device)) is None:
        return _CPU
    return _HOPPER if gpu.hopper else _OTHER_TENSOR_CORES if gpu.has_tensor_cores else _NO_TENSOR_CORES


def layers_launched(spec: ModelSpec) -> float:
    """The launches of a pass, in those of an ordinary layer."""
    return len(spec.layers) * (_HYPER_LAUNCHES if spec.layers[0].hyper else 1)


@dataclass(frozen=True)
class PassCosts:
    device: DeviceCosts
    layers: float
    dense: float  # reading the weights that every row takes
    multiplies: float  # for each row
    experts: float  # reading all routed experts
    unrouted: float  # the chance that a row leaves out a given expert
    state: float  # reading and writing one sequence's recurrent state
    key: float  # reading one token's keys and values
    chosen_key: float = 0.0  # the same in layers of sparse attention, whose indexer's keys count as `key`
    most_chosen: int = 0

    @staticmethod
    def of(
        plan: LoadPlan,
        specs: tuple[CacheSpec, ...],
        device: torch.device,
        offload: OffloadPlan | None = None,
        head: LoadPlan | None = None,
    ) -> "PassCosts":
        """`head` is the plan that has the output head, if that is another."""
        costs, layers = device_costs(device), plan.spec.layers
        moes = {index: layer.ffn for index, layer in enumerate(layers) if isinstance(layer.ffn, MoeSpec)}
        routed = [(plan, WeightName(role, index)) for index in moes for role in ROLES]
        dense = [
            (plan, name)
            for name, each in plan.definitions.items()
            if name.layer is not None and name.role not in ROLES and not each.on_host
        ]
        head = head or plan
        dense.append((head, WeightName("head" if WeightName("head") in head.definitions else "embedding")))

        def size(weights: list[tuple[LoadPlan, WeightName]]) -> tuple[int, int]:
            nbytes = sum(owner.definitions[name].nbytes(owner.dtype, owner.format_of(name)) for owner, name in weights)
            return nbytes, sum(math.prod(owner.definitions[name].shape) for owner, name in weights)

        (dense_bytes, dense_values), (routed_bytes, routed_values) = size(dense), size(routed)
        share = max((moe.top_k / moe.experts for moe in moes.values()), default=0.0)
        misses = _MISS_SHARE * (1 - offload.share) if offload else 0.0
        state, page = (
            sum(s.nbytes for s in specs if s.kind is kind) for kind in (CacheKind.RECURRENT, CacheKind.PAGED)
        )
        sparse = [
            (layer.mixer, spec)
            for layer, spec in zip(layers, specs, strict=False)
            if isinstance(layer.mixer, SparseAttentionSpec)
        ]
        chosen_page, unread = (
            sum(spec.part(tensors).nbytes for _, spec in sparse) for tensors in (slice(2), slice(2, 3))
        )
        return PassCosts(
            costs,
            layers_launched(plan.spec),
            dense_bytes,
            costs.multiply * (dense_values + share * routed_values),
            routed_bytes * (1 + misses * costs.link),
            1 - share,
            2 * state,
            (page - chosen_page - unread) / PAGE_TOKENS,
            chosen_page / PAGE_TOKENS,
            max((mixer.top_groups * mixer.group_size for mixer, _ in sparse), default=0),
        )

    def __call__(self, sequences: int, keys: int, width: int = 1, drafts: float = 0.0) -> float:
        """A pass of `width` rows a sequence, with `keys` and `drafts` in all. Other rows are padding."""
        rows, device = sequences * width, self.device
        routed = sequences + _DRAFT_NOVELTY * drafts + min(rows - sequences - drafts, 1)  # padding rows route alike
        return float(
            self.layers * (device.layer if rows == 1 else device.wide_layer)
            + self.dense
            + (rows - 1) * self.multiplies
            + self.experts * (1 - self.unrouted**routed)
            + sequences * self.state
            + (keys * self.key + min(keys, sequences * self.most_chosen) * self.chosen_key)
            * (1 + device.reread * drafts / sequences)
        )
