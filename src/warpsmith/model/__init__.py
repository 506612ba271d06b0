"""One decoder for every family, assembled from a ModelSpec."""

from warpsmith.model.cache import Cache, CacheKind, CacheSize, CacheSpec, cache_specs
from warpsmith.model.decoder import Decoder
from warpsmith.model.folding import folded_bytes
from warpsmith.model.loading import load_decoder
from warpsmith.model.memory import choose_dtype, weight_bytes
from warpsmith.model.offload import Split
from warpsmith.model.packing import Packing, choose_packing

__all__ = [
    "Cache",
    "CacheKind",
    "CacheSize",
    "CacheSpec",
    "Decoder",
    "Packing",
    "Split",
    "cache_specs",
    "choose_dtype",
    "choose_packing",
    "folded_bytes",
    "load_decoder",
    "weight_bytes",
]
