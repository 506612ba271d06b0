"""The size of the last-level cache, and how to keep a measurement's data out of it."""

import math
from pathlib import Path

import torch

# Replacement is not strictly by age, so reading one cache's worth would leave old lines behind.
TURNOVERS = 3

_USUAL_CPU_CACHE = 32 << 20  # where the system does not say


def cache_bytes(device: torch.device) -> int:
    """The size of a GPU's L2, or of the CPU's largest cache."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).L2_cache_size)
    levels = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(level.read_text().strip("K\n")) << 10 for level in levels), default=_USUAL_CPU_CACHE)


def sets_to_stay_cold(bytes_per_call: int, device: torch.device) -> int:
    """How many sets of inputs to rotate over, for each to have left the cache before its next turn."""
    return 1 + math.ceil(TURNOVERS * cache_bytes(device) / bytes_per_call)
