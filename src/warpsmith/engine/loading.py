"""From a checkpoint to an `EngineCore`."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from warpsmith.checkpoint import Checkpoint, WeightStore
from warpsmith.engine.cache import CacheManager
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.core import EngineCore
from warpsmith.engine.memory_plan import MIN_SLOTS, CacheCosts, MemoryPlan, gigabytes, plan_memory
from warpsmith.engine.runner import Runner
from warpsmith.engine.scheduler import Scheduler
from warpsmith.engine.speculate.costs import PassCosts
from warpsmith.engine.speculate.draft_model import ModelDrafter
from warpsmith.engine.speculate.drafter import Drafter
from warpsmith.engine.speculate.mtp import MtpDrafter
from warpsmith.engine.speculate.options import OFF, Speculation
from warpsmith.engine.speculate.policy import Policy
from warpsmith.errors import ArgumentError, CapacityError, FileError
from warpsmith.formats import encodable
from warpsmith.model import CacheSize, load_decoder, plan_load

_CACHE_TYPES = {"auto": None, "fp8": torch.float8_e4m3fn}

_log = logging.getLogger(__name__)


def check_quantize(quantize: str | None) -> str | None:
    try:
        return None if quantize is None else encodable(quantize)
    except ArgumentError as error:
        raise ArgumentError(str(error).replace("format", "quantize", 1)) from None


def check_kv_cache(kv_cache: str | None) -> torch.dtype | None:
    """The cache's type, or None for the model's own."""
    if kv_cache is None:
        return None
    if not isinstance(kv_cache, str) or kv_cache.lower() not in _CACHE_TYPES:
        raise ArgumentError(f"kv_cache is {kv_cache!r}; it should be one of {', '.join(_CACHE_TYPES)}")
    return _CACHE_TYPES[kv_cache.lower()]


def assemble(
    checkpoint: Checkpoint,
    device: torch.device,
    context: int | None,
    cache_tokens: int | None,
    quantize: str | None = None,
    *,
    cache_dtype: torch.dtype | None = None,
    gpu_memory: int | None = None,
    config: EngineConfig | None = None,
    speculation: Speculation = OFF,
    draft: Checkpoint | None = None,
) -> EngineCore:
    """Loads the weights and allocates the cache. The caller has checked the arguments, and opened any draft model."""
    config = config or EngineConfig.for_device(device)
    plan = plan_load(checkpoint, device, quantize)
    cache_dtype = cache_dtype or plan.dtype
    plan_with = partial(
        plan_memory,
        plan,
        device,
        config,
        context=context,
        cache_tokens=cache_tokens,
        cache_dtype=cache_dtype,
        cap=gpu_memory,
        speculation=speculation,
    )
    drafter: Drafter | None = None
    if draft is not None:
        drafter = ModelDrafter(draft, checkpoint, device, quantize)
    elif speculation.may_use_head:
        drafter = _head(checkpoint, partial(MtpDrafter, plan, device, quantize, cache_dtype), speculation)
    if drafter is not None and draft is None and speculation.mode == "auto":
        drafter, (context, size, offload) = _if_roomy(drafter, plan_with)
    else:
        context, size, offload = plan_with(drafter=drafter)

    config = config.with_offloading() if offload else config
    decoder = load_decoder(plan, device, context=context, cache_dtype=cache_dtype, offload=offload)
    if drafter is not None:
        drafter.load(decoder, context, size)
    costs = CacheCosts.of(decoder.cache_specs + (drafter.cache_specs if drafter else ()), config)
    policy = Policy(speculation, PassCosts.of(plan, decoder.cache_specs, device, offload), drafter, config)
    scheduler = Scheduler(CacheManager(size, _max_idle(size, costs), costs.window), config, policy)
    return EngineCore(Runner(decoder, context, size, config, drafter, policy.shapes), scheduler, context)


def _head(
    checkpoint: Checkpoint, plan_head: Callable[[WeightStore], Drafter], speculation: Speculation
) -> Drafter | None:
    """The model's MTP head. Unless it was asked for, the model runs without one that is missing or damaged."""
    try:
        if (weights := checkpoint.find_head()) is not None:
            return plan_head(weights)
    except FileError as error:
        if speculation.mode == "mtp":
            raise
        _log.warning("The MTP head is left out: %s.", error)
    if speculation.mode == "mtp":
        raise ArgumentError(
            "speculate is 'mtp', but the checkpoint has no MTP head that Warpsmith reads, and no mtp-*.gguf file lies "
            "beside it; it should be auto, lookup or off"
        )
    return None


def _if_roomy(head: Drafter, plan_with: Callable[..., MemoryPlan]) -> tuple[Drafter | None, MemoryPlan]:
    """A head that nobody asked for may cost neither context nor experts on the GPU."""
    with suppress(CapacityError):
        return head, plan_with(drafter=head, only_if_roomy=True)
    if (plan := plan_with()).offload is None:
        _log.warning(
            "The MTP head is left out, since its %s would cost context. With a shorter context it may fit.",
            gigabytes(head.nbytes),
        )
    return None, plan


def _max_idle(size: CacheSize, costs: CacheCosts) -> CacheSize:
    """How much of each pool may keep prefixes that no request holds."""
    if (limit := costs.config.prefix_bytes) is None:
        return size
    page = costs.page + (0 if size.window_pages else costs.window_page)
    pages, slots, window_pages = (limit // max(cost, 1) for cost in (page, costs.slot, costs.window_page))
    return CacheSize(pages, max(slots, MIN_SLOTS), window_pages)
