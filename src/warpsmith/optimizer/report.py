"""report.html: one page with no script and no link out. The template escapes every value."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from warpsmith.optimizer.task import Attempt, Duel, ratio

_TEMPLATE = Path(__file__).with_name("report.html")
_SOURCE_CHARACTERS = 100_000  # of one file; best/ has the rest
_MAX_TICKS = 6


@dataclass(frozen=True)
class Curve:
    """A staircase of speed-up against attempts, in a box whose sides are 100, with a logarithmic height."""

    path: str
    baseline: float  # the height of 1×
    ticks: list[tuple[float, str]]


@dataclass(frozen=True)
class Step:
    """One attempt in a winner's lineage."""

    attempt: Attempt
    duel: Duel | None
    diff: str  # from its parent


def render(
    summary: Mapping[str, Any],
    lineages: Mapping[str, Sequence[Step]],
    failures: Mapping[str, Attempt],
    cheats: Sequence[Attempt],
    events: Sequence[tuple[str, str, str]],
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"duration": duration, "ratio": ratio, "clip": lambda text: text[:_SOURCE_CHARACTERS]}
    winners = {name: steps[-1].attempt for name, steps in lineages.items()}
    speedups = [winner.outcome.speedup or 1.0 for winner in winners.values()]
    low, high = math.log(min([1.0, *speedups])), math.log(max([2.0, *speedups]))
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        summary=summary,
        problems=sorted(summary["problems"], key=lambda problem: -(problem["best"] or {"speedup": 0})["speedup"]),
        winners=winners,
        lineages=lineages,
        failures=failures,
        cheats=list(zip(summary["cheats"], cheats, strict=True)),
        events=events,
        curve=curve,
        place=lambda speedup: round(100 * (math.log(speedup) - low) / (high - low), 2),
    )


def curve(points: Sequence[Sequence[float]], attempts: int) -> Curve:
    values = [1.0, *(value for _, value in points)]
    low, high = math.log(min(values)), math.log(max(*values, 1.05))

    def height(value: float) -> float:
        return round(97 - 94 * (math.log(value) - low) / (high - low), 2)

    steps = "".join(f"H{100 * attempt / attempts:.2f}V{height(value)}" for attempt, value in points)
    marks = {f"{math.exp(low + (high - low) * step / (_MAX_TICKS - 1)):.3g}" for step in range(_MAX_TICKS)}
    ticks = [(height(float(mark)), mark) for mark in sorted(marks, key=float)]
    return Curve(f"M0 {height(1.0)}{steps}H100", height(1.0), ticks)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(seconds: float) -> str:
    units = (("days", 172_800, 86_400), ("h", 7_200, 3_600), ("min", 120, 60), ("s", 1, 1), ("ms", 1e-3, 1e-3))
    name, _, size = next((unit for unit in units if seconds >= unit[1]), ("µs", 0, 1e-6))
    return f"{seconds / size:.3g} {name}"
