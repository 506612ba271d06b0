"""The timer that every benchmark and the judge use.

A candidate is a list of calls that do the same work on different inputs, so that none finds its data in the cache.
Every round runs each candidate once, and the order reverses from round to round: a GPU's clock drifts with its
temperature, and a kernel can measure 10% slower merely for running second.
"""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from warpsmith.measure.cache import TURNOVERS, cache_bytes

Calls = Sequence[Callable[[], object]]
Name = TypeVar("Name", bound=Hashable)

ROUNDS = 12

_now = time.perf_counter


@dataclass(frozen=True)
class Timing:
    """The seconds per call in each round."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def quickest(self) -> float:
        """The fastest round. Other programs and power limits only ever slow a round down."""
        return min(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range as a fraction of the median. A smaller difference is noise."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / self.median

    def __sub__(self, other: "Timing") -> "Timing":
        """The difference round by round, in which a drift that both share cancels."""
        return Timing(tuple(a - b for a, b in zip(self.samples, other.samples, strict=True)))


def compare(
    candidates: Mapping[Name, Calls], device: torch.device, *, rounds: int = ROUNDS, capture: bool = True
) -> dict[Name, Timing]:
    """Time every candidate, after one untimed run of each.

    On a GPU each is captured as a CUDA graph and its replays are timed by events, which leaves the host out. On the
    CPU, or without `capture`, the wall clock times it.
    """
    names = list(candidates)
    turns = [name for order in alternating(names, rounds) for name in order]
    clock = _graph_seconds if capture and device.type == "cuda" else _wall_seconds
    samples: dict[Name, list[float]] = {name: [] for name in names}
    for name, seconds in zip(turns, clock(candidates, turns, device), strict=True):
        samples[name].append(seconds / len(candidates[name]))
    return {name: Timing(tuple(samples[name])) for name in names}


def alternating(names: Sequence[Name], rounds: int) -> list[Sequence[Name]]:
    """The order of the candidates in each round."""
    return [names[::-1] if index % 2 else names for index in range(rounds)]


def stopwatch(
    call: Callable[[], object], device: torch.device, *, before: Callable[[], object], then: Callable[[], object]
) -> Callable[[], float]:
    """Capture one call on a GPU, and return a function that replays and times it. `before` and `then` are untimed."""
    # The events are nodes of the graph, so that the graph's launch is not timed.
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))  # type: ignore[no-untyped-call]
    graph = _capture([before, start.record, call, end.record, then])

    def replay() -> float:
        graph.replay()
        _finish(device)
        return float(start.elapsed_time(end)) / 1000

    replay()  # the first also uploads the graph
    return replay


def host_cost(call: Callable[[], object], device: torch.device) -> Timing:
    """How long `call` keeps the host, without waiting for the GPU to do what it was asked."""
    rounds, calls = 16, 64  # few enough calls that the driver's launch queue never fills and makes the host wait
    samples = []
    for _ in range(rounds):
        _finish(device)
        start = _now()
        for _ in range(calls):
            call()
        samples.append((_now() - start) / calls)
    _finish(device)
    return Timing(tuple(samples))


def _wall_seconds(candidates: Mapping[Name, Calls], turns: Sequence[Name], device: torch.device) -> list[float]:
    for calls in candidates.values():
        _run(calls)
    return [_wall_time(candidates[name], device) for name in turns]


def _wall_time(calls: Calls, device: torch.device) -> float:
    _finish(device)
    start = _now()
    _run(calls)
    _finish(device)
    return _now() - start


def _graph_seconds(candidates: Mapping[Name, Calls], turns: Sequence[Name], device: torch.device) -> list[float]:
    def mark() -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record()
        return event

    with torch.cuda.device(device):
        graphs = {name: _capture(calls) for name, calls in candidates.items()}
        # Reading this flushes the last candidate's data from L2, and leaves no dirty lines to write back.
        flush_buffer = torch.rand(TURNOVERS * cache_bytes(device) // 4, device=device)
        for graph in graphs.values():
            graph.replay()  # the first replay also uploads the graph
        events = []  # read only at the end: while the host runs ahead, no launch delay is in a time
        for name in turns:
            flush_buffer.sum()
            start = mark()
            graphs[name].replay()
            events.append((start, mark()))
        _finish(device)
    return [start.elapsed_time(end) / 1000 for start, end in events]


def _capture(calls: Calls) -> torch.cuda.CUDAGraph:
    _run(calls)  # compiling and loading cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        _run(calls)
    return graph


def _run(calls: Calls) -> None:
    for call in calls:
        call()


def _finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
