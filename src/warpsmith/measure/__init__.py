"""How long work takes, and how long it must take: the timer, the ceilings and the count of bytes."""

from warpsmith.measure.cache import cache_bytes, sets_to_stay_cold
from warpsmith.measure.ceilings import read_bandwidth
from warpsmith.measure.timer import Lap, Timing, compare, host_cost
from warpsmith.measure.traffic import distinct_experts, expected_experts, expert_bytes, moe_bytes

__all__ = [
    "Lap",
    "Timing",
    "cache_bytes",
    "compare",
    "distinct_experts",
    "expected_experts",
    "expert_bytes",
    "host_cost",
    "moe_bytes",
    "read_bandwidth",
    "sets_to_stay_cold",
]
