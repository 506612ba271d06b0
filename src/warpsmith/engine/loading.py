"""From a checkpoint to an `EngineCore`."""

import torch

from warpsmith.checkpoint import Checkpoint
from warpsmith.engine.cache import CacheManager
from warpsmith.engine.config import EngineConfig
from warpsmith.engine.core import EngineCore
from warpsmith.engine.memory_plan import MIN_SLOTS, CacheCosts, plan_memory
from warpsmith.engine.runner import Runner
from warpsmith.engine.scheduler import Scheduler
from warpsmith.errors import ArgumentError
from warpsmith.formats import encodable
from warpsmith.model import CacheSize, load_decoder, plan_load

_CACHE_TYPES = {"auto": None, "fp8": torch.float8_e4m3fn}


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
) -> EngineCore:
    """Loads the weights and allocates the cache. The caller has checked the arguments."""
    config = config or EngineConfig.for_device(device)
    plan = plan_load(checkpoint, device, quantize)
    cache_dtype = cache_dtype or plan.dtype
    context, size, offload = plan_memory(
        plan,
        device,
        config,
        context=context,
        cache_tokens=cache_tokens,
        cache_dtype=cache_dtype,
        cap=gpu_memory,
    )
    config = config.with_offloading() if offload else config
    decoder = load_decoder(plan, device, context=context, cache_dtype=cache_dtype, offload=offload)
    costs = CacheCosts.of(decoder.cache_specs, config)
    scheduler = Scheduler(CacheManager(size, _max_idle(size, costs), costs.window), config)
    return EngineCore(Runner(decoder, context, size, config), scheduler, context)


def _max_idle(size: CacheSize, costs: CacheCosts) -> CacheSize:
    """How much of each pool may keep prefixes that no request holds."""
    if (limit := costs.config.prefix_bytes) is None:
        return size
    page = costs.page + (0 if size.window_pages else costs.window_page)
    pages, slots, window_pages = (limit // max(cost, 1) for cost in (page, costs.slot, costs.window_page))
    return CacheSize(pages, max(slots, MIN_SLOTS), window_pages)
