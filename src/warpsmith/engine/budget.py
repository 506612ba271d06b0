"""Shares a device's memory out among the weights, the cache and, if they do not all fit, the experts."""

import logging
import math
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Integral
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.checkpoint import ModelSpec
from warpsmith.engine import capacity
from warpsmith.engine.capacity import gigabytes
from warpsmith.engine.pages import pages_for
from warpsmith.engine.runner import BUCKETS
from warpsmith.errors import ArgumentError, CapacityError, shown
from warpsmith.model import Packing, Split, folded_bytes, page_bytes, state_bytes, weight_bytes
from warpsmith.model.memory import fits_on_host, rope_bytes
from warpsmith.ops.attention import PAGE_TOKENS

# Set aside for a prefill step's activations, and on a GPU for the graphs' scratch and the libraries' workspaces.
WORKING_BYTES = {"cuda": 1_250_000_000, "cpu": 300_000_000}

# What a process holds before its first tensor, which a cap includes: the driver's context and the libraries' code.
DRIVER_BYTES = {"cuda": 700_000_000, "cpu": 0}

# Where the cache keeps experts off the GPU, one of no stated size has at most these tokens, and this share of the room.
OFFLOADED_TOKENS = 16384
_OFFLOADED_SHARE = 0.25

_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
_MIN_SIZE = 1_000_000  # a bare number below it was surely meant in another unit

_log = logging.getLogger(__name__)


class Budget(NamedTuple):
    context: int
    pages: int
    slots: int  # of recurrent states
    split: Split | None = None  # if some experts are on the host


def check_gpu_memory(value: object) -> int | None:
    """Bytes, from a number of them or from text such as "16GB" or "14.5 GiB"."""
    if value is None:
        return None
    size = 0
    if isinstance(value, str):
        parts = re.fullmatch(r"([0-9]{1,20}\.?[0-9]{0,20}|\.[0-9]{1,20}) ?([a-z]*)", value.strip().lower())
        size = int(Decimal(parts[1]) * _UNITS.get(parts[2], 0)) if parts else 0
    elif isinstance(value, Integral) or (isinstance(value, float) and math.isfinite(value)):
        size = int(value)
    if size < _MIN_SIZE:
        raise ArgumentError(
            f"gpu_memory is {shown(value)}; it should be a size of at least 1 MB, "
            "such as '16GB' or '14.5GiB', or in bytes"
        )
    return size


def plan(
    spec: ModelSpec,
    packing: Packing,
    device: torch.device,
    context: int | None,
    cache_tokens: int | None,
    cache_dtype: torch.dtype,
    cap: int | None,
) -> Budget:
    """Experts leave the GPU only if the model, with any cache that was asked for, would not fit otherwise."""
    has_kernels, free, conditions = jit.gpu_for(device) is not None, capacity.free_bytes(device), []
    page, rope = page_bytes(spec, cache_dtype), rope_bytes(spec, PAGE_TOKENS)
    if cap is not None and not has_kernels:
        _log.warning("gpu_memory has no effect, since the model runs on the CPU.")
    elif cap is not None:
        page, rope, driver = page + rope, 0, DRIVER_BYTES[device.type]
        if cap - driver < free:
            free = max(0, cap - driver)
            conditions.append(f"with a gpu_memory of {gigabytes(cap)}, of which the driver takes {gigabytes(driver)}, ")
    weights, state = weight_bytes(spec, packing.dtype, packing.resident), state_bytes(spec, packing.dtype)
    weights += folded_bytes(spec, packing.dtype) if has_kernels else 0
    needs = _Needs(context, cache_tokens, spec.context, weights, WORKING_BYTES[device.type], page, state, free)

    split = Split.of(spec, packing) if has_kernels and not _shares_host_memory(device) else Split({})
    can_offload = split.device_bytes < split.replaced_bytes
    try:
        if not can_offload or needs.spare >= 0:
            budget = needs.fit()
            if can_offload and not (context or cache_tokens) and budget.context < min(spec.context, OFFLOADED_TOKENS):
                _log.warning(
                    "Only %d tokens fit beside the weights. Ask for a longer context, and experts will make room.",
                    budget.context,
                )
            return budget
        conditions.append("even with its experts in host memory, ")
        budget = _offloaded(replace(needs, page=page + rope), split)
    except CapacityError as error:
        raise CapacityError(f"{'and '.join(conditions)}{error}") from None
    assert budget.split is not None
    _check_host(budget.split, device)
    _log.warning("%s", _describe(budget, budget.split, weights))
    return budget


@dataclass(frozen=True)
class _Needs:
    """The caller's two sizes and the model's own context, in tokens; the rest are bytes."""

    context: int | None
    cache_tokens: int | None
    longest: int
    weights: int
    working: int
    page: int
    state: int
    free: int
    slots: int = capacity.MIN_SLOTS

    @property
    def spare(self) -> int:
        cache = pages_for(self.cache_tokens or self.context or 1) * self.page + self.slots * self.state
        return self.free - self.weights - self.working - cache

    def fit(self) -> Budget:
        sizes, room = (self.context, self.cache_tokens), self.free - self.weights - self.working
        slots = capacity.state_slots(*sizes, state=self.state, page=self.page, room=room)
        slots = slots and max(slots, self.slots)
        working = self.working + slots * self.state
        context, pages = capacity.plan(
            *sizes, longest=self.longest, weights=self.weights, working=working, page=self.page, free=self.free
        )
        return Budget(context, pages, slots)


def _offloaded(needs: _Needs, split: Split) -> Budget:
    """The cache and the states get what was asked for, or a modest default, and experts all the rest."""
    rest = replace(needs, weights=needs.weights - split.replaced_bytes)
    modest = PAGE_TOKENS * max(1, int(_OFFLOADED_SHARE * (rest.spare - split.device_bytes)) // needs.page)
    tokens = needs.cache_tokens or needs.context or min(needs.longest, OFFLOADED_TOKENS, modest)
    sequences = min(BUCKETS[-1], max(1, tokens // (needs.context or tokens)))
    wanted = replace(rest, cache_tokens=tokens, slots=needs.slots + sequences - 1)
    if wanted.spare >= split.device_bytes:
        rest, split = wanted, split.filling(wanted.spare)
    return replace(rest, weights=rest.weights + split.device_bytes).fit()._replace(split=split)


def _shares_host_memory(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def _check_host(split: Split, device: torch.device) -> None:
    if device.type == "cuda":
        torch._C._host_emptyCache()  # PyTorch keeps what an earlier model pinned
    if not fits_on_host(split.host_bytes):
        raise CapacityError(
            f"the model needs {gigabytes(split.host_bytes)} of host memory for the experts that do not fit on the GPU, "
            f"and {gigabytes(capacity.free_bytes(torch.device('cpu')))} is free, of which a quarter is left to the rest"
        )


def _describe(budget: Budget, split: Split, weights: int) -> str:
    experts, resident, buffers = split.experts.total(), split.resident.total(), 2 * split.layer_bytes
    return (
        f"The model does not fit on the GPU, so {experts - resident:,} of its {experts:,} experts "
        f"({gigabytes(split.host_bytes)}) are in host memory, and the most used ones will be moved in. The GPU holds "
        f"{resident:,} experts ({gigabytes(split.device_bytes - buffers)}), all other weights "
        f"({gigabytes(weights - split.replaced_bytes)}), buffers for prefill ({gigabytes(buffers)}) "
        f"and a cache of {budget.pages * PAGE_TOKENS:,} tokens."
    )
