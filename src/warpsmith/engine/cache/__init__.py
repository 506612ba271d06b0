"""The host's record of the cache: which pages and state slots each sequence holds, and which prefixes the rest keep."""

from warpsmith.engine.cache.manager import CacheManager, Copy
from warpsmith.engine.cache.windows import max_window_pages

__all__ = ["CacheManager", "Copy", "max_window_pages"]
