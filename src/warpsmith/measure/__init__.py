"""Measurement: the timer, the device's ceilings, and the count of a function's bytes and operations."""

from warpsmith.measure.cache import cache_bytes, sets_to_stay_cold
from warpsmith.measure.ceilings import ceiling, datasheet_bandwidth, read_bandwidth
from warpsmith.measure.limit import Limit, impossible_seconds, sol_score, speed_of_light
from warpsmith.measure.timer import Calls, Timing, compare, host_cost
from warpsmith.measure.traffic import distinct_experts, expected_experts, expert_bytes, moe_bytes
from warpsmith.measure.units import Unit
from warpsmith.measure.work import Work, count_work

__all__ = [
    "Calls",
    "Limit",
    "Timing",
    "Unit",
    "Work",
    "cache_bytes",
    "ceiling",
    "compare",
    "count_work",
    "datasheet_bandwidth",
    "distinct_experts",
    "expected_experts",
    "expert_bytes",
    "host_cost",
    "impossible_seconds",
    "moe_bytes",
    "read_bandwidth",
    "sets_to_stay_cold",
    "sol_score",
    "speed_of_light",
]
