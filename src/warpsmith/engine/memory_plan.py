"""Shares a device's memory among the weights, the cache and any offloaded experts, before anything is loaded."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import NamedTuple

import psutil
import torch

from warpsmith import jit
from warpsmith.checkpoint import LoadPlan, ModelSpec
from warpsmith.engine.cache import max_window_pages
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.speculate.costs import layers_launched
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.engine.speculate.options import OFF, Speculation
from warpsmith.engine.speculate.policy import round_shapes
from warpsmith.errors import ArgumentError, CapacityError, shown
from warpsmith.model import CacheKind, CacheSize, CacheSpec, OffloadPlan, cache_specs, folded_bytes
from warpsmith.model.memory import fits_on_host, rope_bytes
from warpsmith.ops.batch import PAGE_TOKENS, pages_for

# Set aside for a prefill step's activations, and on a GPU for the graphs' scratch and the libraries' workspaces.
WORKING_BYTES = {"cuda": 1_250_000_000, "cpu": 300_000_000}

# For each layer in each graph of a round of speculation. The driver keeps about 10 KB for each of some ten kernels, by
# the estimate in NVIDIA's CCCL. The rest is for the hidden states that a graph returns.
GRAPH_LAYER_BYTES = {"cuda": 120_000, "cpu": 0}

# What a process holds before its first tensor, which a cap includes: the driver's context and the libraries' code.
DRIVER_BYTES = {"cuda": 700_000_000, "cpu": 0}

_CACHE_SHARE = 0.9  # of the memory that is left, for a cache of no stated size
_WINDOW_SHARE = 0.5  # of what such a cache has beyond one whole context, for more sequences' windows
_STATE_SHARE = 0.25  # of the memory beyond a cache of the stated size, for recurrent states
MIN_SLOTS = 4  # an answer, and the snapshots that the next turn of its chat may start from
_MAX_SNAPSHOTS = 32  # slots beyond those of a full batch

# A coding agent's first prompt alone is 12,000 tokens. Where the cache keeps experts off the GPU, one of no stated size
# has at most these tokens, and this share of the room. Experts leave the GPU for it only if that doubles the context.
AGENT_TOKENS = 65536
_OFFLOADED_SHARE = 0.25
_WORTH_OFFLOADING = 2

# Where the GPU has the host's memory, a cache takes this share of what the weights leave, unless a context needs more.
_UNIFIED_SHARE = 0.25

_MIN_GPU_MEMORY = 1_000_000  # a bare number below it was surely meant in another unit

_log = logging.getLogger(__name__)


class MemoryPlan(NamedTuple):
    context: int
    cache: CacheSize
    offload: OffloadPlan | None = None  # if some experts are on the host


@dataclass(frozen=True)
class CacheCosts:
    """The bytes of a page or slot of each kind, over all layers, and what sizes a cache from them."""

    page: int
    window_page: int = 0
    slot: int = 0
    window: int = 0  # tokens, of the layers with the longest
    config: EngineConfig = EngineConfig()  # noqa: RUF009 (it is frozen)

    @staticmethod
    def of(specs: Sequence[CacheSpec], config: EngineConfig) -> "CacheCosts":
        kinds = CacheKind.PAGED, CacheKind.WINDOWED, CacheKind.RECURRENT
        page, window_page, slot = (sum(spec.nbytes for spec in specs if spec.kind is kind) for kind in kinds)
        return CacheCosts(page, window_page, slot, max(spec.window for spec in specs), config)

    def nbytes(self, size: CacheSize) -> int:
        return size.pages * self.page + size.count(CacheKind.WINDOWED) * self.window_page + size.slots * self.slot

    def holding(self, tokens: int, context: int | None = None) -> CacheSize:
        """The pages for `tokens`, in sequences of `context`: by default just one."""
        pages, window_pages = pages_for(tokens), self._window_pages(-(-tokens // (context or tokens)))
        return CacheSize(pages, window_pages=window_pages if window_pages < pages else 0)

    def most_tokens(self, room: int, limit: int, context: int | None = None) -> int:
        """The most tokens, up to `limit`, that `room` bytes hold."""
        sizes = range(PAGE_TOKENS, limit + PAGE_TOKENS, PAGE_TOKENS)
        pages = bisect_right(sizes, room, key=lambda tokens: self.nbytes(self.holding(tokens, context)))
        return min(pages * PAGE_TOKENS, limit)

    def filling(self, room: int, context: int) -> CacheSize:
        """As many pages as `room` bytes hold and a full batch can use, and at least those of one `context`."""
        least, useful = self.holding(context), self.config.max_sequences * pages_for(context)
        shared = CacheSize(max(min(room // max(self.page + self.window_page, 1), useful), least.pages))
        if not self.window or max_window_pages(self.window) >= least.pages:
            return shared
        spare = max(room - self.nbytes(least), 0)
        more_windows = int(spare * (_WINDOW_SHARE if self.page else 1)) // self.window_page
        window_pages = min(
            least.count(CacheKind.WINDOWED) + more_windows, self._window_pages(self.config.max_sequences)
        )
        pages = (room - window_pages * self.window_page) // self.page if self.page else useful
        pages = max(min(pages, useful), least.pages)
        return CacheSize(pages, window_pages=window_pages) if window_pages < pages else shared

    def _window_pages(self, sequences: int) -> int:
        """A full window for each, and a step's chunk of prompts."""
        return self.window and sequences * max_window_pages(self.window) + pages_for(self.config.token_budget)


@dataclass(frozen=True)
class Needs:
    """The caller's two sizes and the model's own context are in tokens. The next three are bytes."""

    context: int | None
    cache_tokens: int | None
    longest: int
    weights: int
    working: int
    free: int
    costs: CacheCosts
    min_slots: int = MIN_SLOTS

    @property
    def spare(self) -> int:
        """What is left beside the smallest cache that would do."""
        cache = self._stated._replace(slots=self.min_slots)
        return self.free - self.weights - self.working - self.costs.nbytes(cache)

    def fit(self) -> MemoryPlan:
        """Fills in what the caller left out."""
        context, cache_tokens, costs, slots = self.context, self.cache_tokens, self.costs, self._slots()
        working = self.working + slots * costs.slot
        room, size = self.free - self.weights - working, self._stated
        if room < costs.nbytes(costs.holding(1)):
            raise CapacityError(
                f"the model needs {gigabytes(self.weights)} for its weights and {gigabytes(working)} to work "
                f"in, and {gigabytes(self.free)} is free"
            )
        if room < costs.nbytes(size):
            name, tokens = ("cache_tokens", cache_tokens) if cache_tokens else ("context", context or 1)
            raise CapacityError(
                f"{name} is {tokens}, which takes {gigabytes(costs.nbytes(size))}; beside the weights there is "
                f"{gigabytes(room)}, so it should be at most {costs.most_tokens(room, tokens, self._sequence_tokens)}"
            )
        if cache_tokens:
            return MemoryPlan(context or min(self.longest, cache_tokens), size._replace(slots=slots))
        room = int(room * _CACHE_SHARE)
        context = context or costs.most_tokens(room, self.longest) or min(PAGE_TOKENS, self.longest)
        return MemoryPlan(context, costs.filling(room, context)._replace(slots=slots))

    def sparing_the_host(self) -> "Needs":
        """The same, with most of the memory left to the rest of the system."""
        fixed = self.weights + self.working
        wanted = replace(self, context=self.context or min(self.longest, self.cache_tokens or AGENT_TOKENS))
        cache = (self.free - fixed - wanted.spare) / _CACHE_SHARE / (1 - _STATE_SHARE)
        return replace(self, free=min(self.free, fixed + int(max(cache, _UNIFIED_SHARE * (self.free - fixed)))))

    @property
    def _sequence_tokens(self) -> int:
        return self.context or self.longest

    @property
    def _stated(self) -> CacheSize:
        return self.costs.holding(self.cache_tokens or self.context or 1, self._sequence_tokens)

    def _slots(self) -> int:
        if not self.costs.slot:
            return 0
        spare = self.free - self.weights - self.working - self.costs.nbytes(self._stated)
        running = self.costs.config.max_sequences
        running = min(running, pages_for(self.cache_tokens)) if self.cache_tokens else running
        return max(self.min_slots, min(int(spare * _STATE_SHARE) // self.costs.slot, running + _MAX_SNAPSHOTS))


def plan_memory(
    load: LoadPlan,
    device: torch.device,
    config: EngineConfig,
    *,
    context: int | None,
    cache_tokens: int | None,
    cache_dtype: torch.dtype,
    cap: int | None,
    speculation: Speculation = OFF,
    drafter: Drafter | None = None,
    only_if_roomy: bool = False,
) -> MemoryPlan:
    """Experts leave the GPU if the model and any cache that was asked for would not fit, or for a default context.

    With `only_if_roomy`, it is a CapacityError if they would have to, or if memory would limit the context.
    """
    spec = load.spec
    if context is not None and context > spec.context:
        raise ArgumentError(f"context is {shown(context)}; it should be at most the model's own, {spec.context}")
    if context is not None and cache_tokens is not None and cache_tokens < context:
        raise ArgumentError(f"cache_tokens is {shown(cache_tokens)}; it should be at least the context, {context}")
    has_kernels, free, conditions = jit.gpu_for(device) is not None, free_bytes(device), []
    costs = CacheCosts.of(cache_specs(spec, load.dtype, cache_dtype) + (drafter.cache_specs if drafter else ()), config)
    exact_costs = replace(costs, page=costs.page + rope_bytes(spec, PAGE_TOKENS))  # where no memory is left over
    if cap is not None and not has_kernels:
        _log.warning("gpu_memory has no effect, since the model runs on the CPU.")
    elif cap is not None:
        costs, driver = exact_costs, DRIVER_BYTES[device.type]
        if cap - driver < free:
            free = max(0, cap - driver)
            conditions.append(f"with a gpu_memory of {gigabytes(cap)}, of which the driver takes {gigabytes(driver)}, ")
    weights = load.nbytes + (folded_bytes(load) if has_kernels else 0) + (drafter.nbytes if drafter else 0)
    graphs = int(GRAPH_LAYER_BYTES[device.type] * _layers_in_rounds(spec, config, speculation, drafter))
    needs = Needs(context, cache_tokens, spec.context, weights, WORKING_BYTES[device.type] + graphs, free, costs)
    if _shares_host_memory(device):
        needs = needs.sparing_the_host()
    if only_if_roomy and needs.fit().context < (context or min(spec.context, cache_tokens or spec.context)):
        raise CapacityError("it would shorten the context")

    offload = OffloadPlan.of(load) if has_kernels and not _shares_host_memory(device) else OffloadPlan({})
    can_offload = offload.device_bytes < offload.replaced_bytes
    exact_needs, resident = replace(needs, costs=exact_costs), not can_offload or needs.spare >= 0
    if not resident:
        conditions.append("even with its experts in host memory, ")
    try:
        plan = needs.fit() if resident else _offloaded(exact_needs, offload)
    except CapacityError as error:
        raise CapacityError(f"{'and '.join(conditions)}{error}") from None
    if plan.offload:
        _check_host(plan.offload, device)
    elif can_offload and not (context or cache_tokens):
        plan = _for_an_agent(plan, exact_needs, offload, device)
    if plan.offload:
        _log.warning("%s", _describe(plan, plan.offload, weights))
    return plan


def hold_gpu_memory(device: torch.device, cap: int) -> None:
    """Let PyTorch take no more than `cap` beyond what it has. That limits the whole process, so only commands do it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved(device) + max(0, cap - DRIVER_BYTES["cuda"])
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info(device)[1]), device)


def check_gpu_memory(value: object) -> int | None:
    """Bytes, from a number of them or from text such as "16GB" or "14.5 GiB"."""
    if value is None:
        return None
    from pydantic import ByteSize, TypeAdapter

    size = 0
    with suppress(ValueError, OverflowError):
        size = TypeAdapter(ByteSize).validate_python(int(value) if isinstance(value, Integral) else value)
    if size < _MIN_GPU_MEMORY:
        raise ArgumentError(
            f"gpu_memory is {shown(value)}; it should be a size of at least 1 MB, "
            "such as '16GB' or '14.5GiB', or in bytes"
        )
    return int(size)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        if not _shares_host_memory(device):  # there, CUDA's figure leaves out the files that the system has cached
            return torch.cuda.mem_get_info(device)[0]
    return int(psutil.virtual_memory().available)


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB"


def _layers_in_rounds(spec: ModelSpec, config: EngineConfig, options: Speculation, drafter: Drafter | None) -> float:
    """Over all graphs of rounds. Each is captured twice: whole, and in parts for sampling that needs the host."""
    model, draft = layers_launched(spec) + 1, drafter.costs.layers + 1 if drafter else 0  # a head and sampler are one
    return 2 * sum(
        model + (shape.model_steps + 1) * draft
        for rows in config.decode_buckets
        for shape in round_shapes(options, config, drafter is not None, rows)
    )


def _offloaded(needs: Needs, offload: OffloadPlan) -> MemoryPlan:
    """The cache gets what was asked for, or a modest default, and experts get all the rest."""
    rest, costs = replace(needs, weights=needs.weights - offload.replaced_bytes), needs.costs
    modest = costs.most_tokens(int(_OFFLOADED_SHARE * (rest.spare - offload.device_bytes)), AGENT_TOKENS)
    tokens = needs.cache_tokens or needs.context or min(needs.longest, max(modest, PAGE_TOKENS))
    sequences = min(costs.config.max_sequences, max(1, tokens // (needs.context or tokens)))
    wanted = replace(rest, cache_tokens=tokens, min_slots=needs.min_slots + sequences - 1)
    if wanted.spare >= offload.device_bytes:
        rest, offload = wanted, offload.filling(wanted.spare)
    return replace(rest, weights=rest.weights + offload.device_bytes).fit()._replace(offload=offload)


def _for_an_agent(resident: MemoryPlan, needs: Needs, offload: OffloadPlan, device: torch.device) -> MemoryPlan:
    """The model fits. If its context is too short for an agent, experts make room, where that gains enough."""
    short = resident.context
    if _WORTH_OFFLOADING * short > min(needs.longest, AGENT_TOKENS):
        return resident
    with suppress(CapacityError):
        plan = _offloaded(needs, offload)
        if plan.offload and plan.context >= _WORTH_OFFLOADING * short:
            _check_host(plan.offload, device)
            _log.warning("Experts make room for a long context. With a context of %d, all would be on the GPU.", short)
            return plan
    _log.warning("Only %d tokens fit beside the weights. Ask for a longer context, and experts will make room.", short)
    return resident


def _shares_host_memory(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def _check_host(offload: OffloadPlan, device: torch.device) -> None:
    if device.type == "cuda":
        torch._C._host_emptyCache()  # PyTorch keeps what an earlier model pinned
    if not fits_on_host(offload.host_bytes):
        raise CapacityError(
            f"the model needs {gigabytes(offload.host_bytes)} of host memory for the experts that do not fit on the "
            f"GPU, and {gigabytes(free_bytes(torch.device('cpu')))} is free, of which a quarter is left to the rest"
        )
    if device.type == "cuda":
        offload.check_pinning(device)


def _describe(plan: MemoryPlan, offload: OffloadPlan, weights: int) -> str:
    experts, resident, buffers = offload.experts.total(), offload.resident.total(), 2 * offload.layer_bytes
    return (
        f"The model and its cache do not fit on the GPU, so {experts - resident:,} of its {experts:,} experts "
        f"({gigabytes(offload.host_bytes)}) are in host memory, and the most used ones will be moved in. The GPU holds "
        f"{resident:,} experts ({gigabytes(offload.device_bytes - buffers)}), all other weights "
        f"({gigabytes(weights - offload.replaced_bytes)}), buffers for prefill ({gigabytes(buffers)}) "
        f"and a cache of {plan.cache.pages * PAGE_TOKENS:,} tokens."
    )
