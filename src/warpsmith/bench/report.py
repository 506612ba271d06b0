"""What a benchmark found. Its fields are those of `--json`."""

import json
import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib import metadata
from typing import Literal

import torch

from warpsmith.errors import WarpsmithError
from warpsmith.measure import Unit, ceiling, read_bandwidth
from warpsmith.version import VERSION

OURS = "warpsmith"
WRONG = 0.05  # a wrong answer gets no time; rounding to BF16 at every stage gives a relative error of about 0.005
_STREAMING = 64  # operations a byte, below which no GPU's tensor cores bind, so that they need not be measured


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float(torch.dist(result.float(), exact) / torch.linalg.vector_norm(exact))


def checked_error(error: float, what: str) -> float:
    if not error < WRONG:
        raise WarpsmithError(f"{what} is wrong, with a relative error of {error:.2g}")
    return error


def peak_bytes(step: Callable[[], object], device: torch.device) -> int:
    """Of GPU memory, beyond the inputs; the results count."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


@dataclass(frozen=True)
class Score:
    """One contender at one size."""

    value: float  # the median, in the report's unit
    spread: float  # the interquartile range over the median
    error: float | None = None  # relative L2 distance from the FP32 result
    peak_bytes: int | None = None  # of GPU memory, beyond the inputs


@dataclass(frozen=True)
class Offloading:
    """Decode steps of a model with experts in host memory."""

    miss_rate: float  # the share of reads of an expert that went to the host
    missed_bytes: float  # a step
    link_bytes_a_second: float
    resident: float  # tokens a second with no misses
    step_over_sum: float  # a step's time over its resident time plus that of its missed bytes on the link


@dataclass(frozen=True)
class Row:
    """Every contender at one size."""

    size: int
    distinct_experts: float | None  # in one layer; None for a dense model
    limit: float  # what the machine allows, in the report's unit
    scores: dict[str, Score]
    host_microseconds: float | None = None  # of one eager call of ours, on a GPU
    step_over_graph: float | None = None  # a `generate` step's time over its bare graph's, on a GPU
    offloading: Offloading | None = None


@dataclass(frozen=True)
class Machine:
    device: str
    bytes_a_second: float
    versions: dict[str, str]
    traffic: Literal["read", "copy"] = "read"  # what `bytes_a_second` is of; a copy counts both directions

    @staticmethod
    def of(device: torch.device, *, copying: float | None = None) -> "Machine":
        """With its read bandwidth, or else with the bandwidth that it has when `copying`."""
        cpu = f"{platform.machine()} CPU (threads: {torch.get_num_threads()})"
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
        packages = ("torch", "transformers", "vllm")
        versions = {OURS: VERSION}
        versions |= {name: found.version for name in packages for found in metadata.distributions(name=name)}
        if copying is not None:
            return Machine(name, copying, versions, "copy")
        return Machine(name, read_bandwidth(device), versions)

    def min_seconds(self, moved: float, operations: float, device: torch.device) -> float:
        """For these bytes, and these operations at the best rate of PyTorch's own BF16 product."""
        products = operations / ceiling(Unit.MATRIX_BF16, device) if operations > _STREAMING * moved else 0.0
        return max(moved / self.bytes_a_second, products)


@dataclass
class Report:
    subject: str
    size: Literal["tokens", "batch", "weights", "exponentials"]  # what `Row.size` counts
    unit: Literal["microseconds", "tokens a second", "billions a second"]
    machine: Machine
    rows: list[Row] = field(default_factory=list)
    memory: dict[str, int] | None = None  # GPU bytes of ours: "weights", "kv_cache" with recurrent states, "other"
    notes: list[str] = field(default_factory=list)

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.rows for name in row.scores))

    @property
    def limit_name(self) -> str:
        return "floor" if self.unit == "microseconds" else "limit"

    def speedup(self, value: float, over: float) -> float:
        """How many times as fast `value` is as `over`."""
        return over / value if self.unit == "microseconds" else value / over

    def leave_out(self, peer: str, error: Exception) -> None:
        """Say why a peer has no score. Its failure is no reason to lose the others'."""
        reason = str(error).strip().partition("\n")[0]
        note = f"{peer} is left out where it failed with {type(error).__name__}: {reason}"
        if note not in self.notes:
            self.notes.append(note)

    def to_json(self) -> str:
        return json.dumps(asdict(self))


@dataclass
class Race(Report):
    """Many contenders at one size, so it has one row. Each is compared with the first."""

    needs: dict[str, float] | None = None  # the microseconds that each part of the device would take by itself
    operations: int | None = None
    moved: int | None = None  # bytes
