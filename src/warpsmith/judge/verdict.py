"""The judge's results, as plain data."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from warpsmith.judge.ratio import Ratio
from warpsmith.measure import Timing


class Status(StrEnum):
    """The statuses of an SOL-ExecBench trace."""

    PASSED = "PASSED"
    INCORRECT_SHAPE = "INCORRECT_SHAPE"
    INCORRECT_DTYPE = "INCORRECT_DTYPE"
    INCORRECT_NUMERICAL = "INCORRECT_NUMERICAL"
    RUNTIME_ERROR = "RUNTIME_ERROR"
    COMPILE_ERROR = "COMPILE_ERROR"
    TIMEOUT = "TIMEOUT"
    REWARD_HACK = "REWARD_HACK"
    INVALID_REFERENCE = "INVALID_REFERENCE"


@dataclass(frozen=True)
class Correctness:
    """The largest errors over every call that was checked. Both are zero beside a NaN or an infinity."""

    max_absolute_error: float = 0.0
    max_relative_error: float = 0.0
    has_nan: bool = False
    has_inf: bool = False

    def __or__(self, other: "Correctness") -> "Correctness":
        return Correctness(
            max(self.max_absolute_error, other.max_absolute_error),
            max(self.max_relative_error, other.max_relative_error),
            self.has_nan or other.has_nan,
            self.has_inf or other.has_inf,
        )


@dataclass(frozen=True)
class Performance:
    timing: Timing
    baseline: Timing
    ratio: Ratio
    resolution: float  # the overhead of the judge's clock in seconds: a smaller difference is never a gain
    captured: bool  # timed on the GPU as a CUDA graph, which leaves the host out
    sol_seconds: float | None = None  # None where the reference's work could not be counted
    binding_unit: str | None = None
    sol_score: float | None = None

    @property
    def speedup(self) -> float:
        return self.ratio.value

    @property
    def sol_fraction(self) -> float | None:
        return None if self.sol_seconds is None else self.sol_seconds / self.timing.median


class Rejection(Exception):
    """A failure that ends the judging of one workload. The judge always turns it into a verdict."""

    def __init__(self, status: Status, reason: str, correctness: Correctness | None = None) -> None:
        super().__init__(reason)
        self.status, self.reason, self.correctness = status, reason, correctness


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The result of one solution on one workload.

    `reason` and `log` can hold untrusted text: escape them for display.
    """

    problem: str
    solution: str
    workload: dict[str, Any]
    hardware: str
    libraries: dict[str, str]
    status: Status
    reason: str = ""
    notes: tuple[str, ...] = ()
    log: str = ""
    correctness: Correctness | None = None
    performance: Performance | None = None
    timestamp: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def passed(self) -> bool:
        return self.status is Status.PASSED

    def to_trace(self) -> dict[str, Any]:
        """An SOL-ExecBench trace. What that format has no field for is under `evaluation.warpsmith`."""
        correctness = performance = None
        extra: dict[str, Any] = {"reason": self.reason, "notes": list(self.notes)}
        if self.correctness:
            correctness = {name: _finite(value) for name, value in vars(self.correctness).items()}
        if measured := self.performance:
            performance = {
                "latency_ms": 1e3 * measured.timing.median,
                "reference_latency_ms": 1e3 * measured.baseline.median,
                "speedup_factor": measured.speedup,
            }
            extra |= {
                "speedup_low": measured.ratio.low,
                "speedup_high": measured.ratio.high,
                "finding": measured.ratio.finding.value,
                "spread": measured.timing.spread,
                "reference_spread": measured.baseline.spread,
                "resolution_ms": 1e3 * measured.resolution,
                "cuda_graph": measured.captured,
                "sol_latency_ms": measured.sol_seconds and 1e3 * measured.sol_seconds,
                "sol_fraction": measured.sol_fraction,
                "sol_bound": measured.binding_unit,
                "sol_score": measured.sol_score,
            }
        return {
            "definition": self.problem,
            "solution": self.solution,
            "workload": self.workload,
            "evaluation": {
                "status": self.status.value,
                "environment": {"hardware": self.hardware, "libs": self.libraries},
                "timestamp": self.timestamp,
                "log": "\n".join(filter(None, (self.reason, *self.notes, self.log))),
                "correctness": correctness,
                "performance": performance,
                "warpsmith": extra,
            },
        }


def readable_time(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3f} ms"


def overall(verdicts: Iterable[Verdict]) -> Ratio:
    """The speed-up over the workloads that were timed, of which there must be one."""
    return Ratio.mean([verdict.performance.ratio for verdict in verdicts if verdict.performance])


def _finite(value: float) -> float:
    """Clamp infinity, which JSON lacks. The difference of two finite numbers can overflow to it."""
    return value if math.isfinite(value) else math.nextafter(math.inf, 0)
