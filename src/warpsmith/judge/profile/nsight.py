"""Nsight Compute's command line, and its CSV."""

import csv
from collections import defaultdict
from contextlib import suppress

from warpsmith.judge.profile.launches import Counters

_PEAK = "avg.pct_of_peak_sustained_elapsed"
_THROUGHPUTS = {
    "DRAM": f"dram__throughput.{_PEAK}",
    "L2": f"lts__throughput.{_PEAK}",
    "L1": f"l1tex__throughput.{_PEAK}",
    "SM": f"sm__throughput.{_PEAK}",
    "tensor cores": f"sm__pipe_tensor_cycles_active.{_PEAK}",
}
_OCCUPANCY = "sm__warps_active.avg.pct_of_peak_sustained_active"
_CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"
_WAVEFRONTS = "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum"

# Each reason for which a warp stalls, and what it then waits for.
STALLS = {
    "long_scoreboard": "global memory, so keep more loads in flight",
    "short_scoreboard": "shared memory or special functions",
    "barrier": "each other at barriers",
    "membar": "memory fences",
    "math_pipe_throttle": "an arithmetic pipe that is full",
    "mio_throttle": "the queue of shared memory's instructions, so use fewer and wider ones",
    "lg_throttle": "the queue of global loads and stores, so use fewer and wider ones",
    "no_instruction": "instructions that are not in the cache",
    "wait": "the instruction before, so give each thread independent work",
}
_STALL = "smsp__average_warps_issue_stalled_{}_per_issue_active.ratio"

_METRICS = (*_THROUGHPUTS.values(), _OCCUPANCY, _CONFLICTS, _WAVEFRONTS, *map(_STALL.format, STALLS))
OPTIONS = (
    *("--csv", "--print-units", "base", "--profile-from-start", "off", "--clock-control", "none"),
    *("--launch-count", "32", "--metrics", ",".join(_METRICS)),
)


def counters(output: str) -> list[Counters]:
    """The counters of each kernel, in the order of their launches. The program's own output may come first."""
    start = output.find('"ID",')
    launches: dict[str, dict[str, float]] = defaultdict(dict)
    for row in csv.DictReader(output[start:].splitlines() if start >= 0 else ()):
        if text := row.get("Metric Value"):
            metrics = launches[row["ID"]]
            with suppress(ValueError):  # it is n/a
                metrics[row["Metric Name"]] = float(text.replace(",", ""))
    return [
        Counters(
            throughputs={unit: metrics[name] for unit, name in _THROUGHPUTS.items() if name in metrics},
            occupancy=metrics.get(_OCCUPANCY),
            bank_conflicts=metrics.get(_CONFLICTS, 0) / (metrics.get(_WAVEFRONTS) or 1),
            stalls={reason: metrics[name] for reason in STALLS if (name := _STALL.format(reason)) in metrics},
        )
        for metrics in launches.values()
    ]
