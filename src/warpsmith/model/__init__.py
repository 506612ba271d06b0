"""One decoder for every family, assembled from a ModelSpec. Start reading at `decoder.py`."""

from warpsmith.model.cache import Cache, CacheKind, CacheSize, CacheSpec
from warpsmith.model.decoder import Decoder, cache_specs, weight_defs
from warpsmith.model.fusion import folded_bytes
from warpsmith.model.load import load_decoder, plan_load
from warpsmith.model.offload import OffloadPlan
from warpsmith.model.quant_plan import choose_dtype

__all__ = [
    "Cache",
    "CacheKind",
    "CacheSize",
    "CacheSpec",
    "Decoder",
    "OffloadPlan",
    "cache_specs",
    "choose_dtype",
    "folded_bytes",
    "load_decoder",
    "plan_load",
    "weight_defs",
]
