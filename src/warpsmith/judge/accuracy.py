"""The comparison of one output with the values that it should have."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch

from warpsmith.judge.problem import Tolerance
from warpsmith.judge.problem.randomness import ORDINARY_FLOATS
from warpsmith.judge.verdict import Correctness

# "sol-execbench" is the tolerance and nothing else, as NVIDIA's harness applies it.
Rules = Literal["warpsmith", "sol-execbench"]

# The RMS rule allows this fraction of the expected values' standard deviation, plus rounding. Rounding is relative to
# the values' size: two units in the last place (ULPs), or the error of a long FP32 sum.
RELATIVE_ERROR = 0.05
_ULPS, _ACCUMULATION_ERROR = 2, 1e-5

# A value that may miss the tolerance may miss it by this factor, plus this fraction of the expected values' RMS.
_CAP_FACTOR, _CAP_OF_RMS = 10, 0.1

# On a stress draw, an honest order of summation can miss a tight tolerance. There, only errors beyond these fractions
# of the expected values' standard deviation and of their largest magnitude fail.
_GROSS_RMS, _GROSS_MAX = 0.02, 0.25

_DRIFT_FACTOR = 4  # how much further than a perturbed run of the reference a solution may be

# The elements compared at once. That bounds the temporaries, and on the CPU keeps them in the cache.
_CHUNK = {"cpu": 1 << 17, "cuda": 1 << 24}
_SAMPLE = 1 << 20  # the elements from which a constant is fitted


@dataclass(frozen=True)
class Distance:
    """How far one tensor is from another."""

    rms: float = 0.0
    largest: float = 0.0

    def __or__(self, other: "Distance") -> "Distance":
        return Distance(max(self.rms, other.rms), max(self.largest, other.largest))


@dataclass(frozen=True)
class Errors:
    """The comparison of a tensor with the expected one."""

    not_finite: int
    misses: int  # the values outside the tolerance
    distance: Distance
    relative: float
    excess: float  # the most by which an error exceeds `_CAP_FACTOR` times its bound
    size: Distance  # of the expected values from zero
    deviation: float  # their standard deviation


@dataclass(frozen=True)
class AccuracyCheck:
    """The accuracy that one output must reach."""

    tolerance: Tolerance
    deviation: float | None = None  # the standard deviation for the RMS rule; None if the rule does not apply
    any_values: bool = False  # whether NaN and infinity match themselves, as in a cache that was never initialised
    rules: Rules = "warpsmith"
    stressed: bool = False
    usual_rms: float = 0.0  # of the expected values in an ordinary draw

    @classmethod
    def fitted(cls, draws: Sequence[torch.Tensor], tolerance: Tolerance) -> "AccuracyCheck":
        """The check for an output, given the reference's values from several draws."""
        step = 1 + draws[0].numel() // _SAMPLE | 1  # odd, so as to visit every column
        samples = [_numbers(expected.flatten()[::step]).real for expected in draws]
        values = torch.cat(samples).double()
        values = values[values.isfinite()]
        plain = cls(tolerance, usual_rms=float(values.square().mean().sqrt()) if len(values) else 0.0)
        if len(values) < 2 or values.min() == values.max():
            return plain
        middle = (values.min() + values.max()) / 2
        for constant in (0.0, float(values.median()), float(values.mean()), float(middle)):
            misses = (plain.errors(torch.full_like(sample, constant), sample).misses for sample in samples)
            # The constant must pass most draws, since the median of three scalars always equals one of them.
            if 2 * sum(count <= plain._allowed_misses(len(samples[0])) for count in misses) > len(draws):
                return replace(plain, deviation=float(values.std()))
        return plain

    @classmethod
    def of_update(cls, before: torch.Tensor, after: torch.Tensor, tolerance: Tolerance) -> "AccuracyCheck":
        """The check for an input that is written in place. The tolerance is widened to one ULP of the input's type."""
        plain = cls(tolerance, any_values=True)
        if not after.numel():
            return plain
        changed, squares = 0, 0.0
        for old, new in plain._chunks(before, after):
            changed += int((old != new).sum())
            squares += float(torch.linalg.vector_norm((new - old).abs().nan_to_num(0, 0), dtype=torch.float64)) ** 2
        # The ratio applies to the changed values only. Otherwise a whole new row of a cache could be wrong.
        fields = {"required_matched_ratio": 1 - (1 - tolerance.required_matched_ratio) * changed / after.numel()}
        if after.dtype in (torch.int8, torch.uint8):
            fields["max_atol"] = max(tolerance.max_atol, 1.0)
        fields["max_rtol"] = max(tolerance.max_rtol, _ulp(after.dtype))
        plain = replace(plain, tolerance=tolerance.model_copy(update=fields))
        if squares and not plain.check(before, after)[1]:
            return replace(plain, deviation=math.sqrt(squares / after.numel()))
        return plain

    def for_stress(self, expected: torch.Tensor) -> "AccuracyCheck":
        """The check for a stress draw, whose absolute bounds grow as the expected values have."""
        values = self.errors(expected, expected)
        growth = max(1.0, values.size.rms / self.usual_rms) if self.usual_rms else 1.0
        tolerance = self.tolerance.model_copy(update={"max_atol": self.tolerance.max_atol * growth})
        if tolerance.max_error_cap is not None:
            tolerance = tolerance.model_copy(update={"max_error_cap": tolerance.max_error_cap * growth})
        return replace(self, tolerance=tolerance, deviation=self.deviation and values.deviation, stressed=True)

    def check(
        self, got: torch.Tensor, expected: torch.Tensor, drift: Distance | None = None
    ) -> tuple[Correctness, str | None]:
        """Returns the largest errors, and a description of the failure or None.

        `drift` is how far rounding errors move the reference. It widens the cap, and the bounds of a stress draw.
        """
        if not expected.numel():
            return Correctness(), None
        errors = self.errors(got, expected)
        if errors.not_finite:
            nan = any(bool(actual.isnan().any()) for actual, _ in self._chunks(got, expected))
            what = f"{errors.not_finite} of {expected.numel()} values are NaN or infinite, or were never written"
            return Correctness(has_nan=nan, has_inf=not nan), self._locate(what, got, expected)
        largest = Correctness(errors.distance.largest, errors.relative)
        complaint = self._complaint(errors, got, drift or Distance())
        if not complaint or (self.stressed and not _is_gross(errors, got.dtype, drift or Distance())):
            return largest, None
        return largest, self._locate(complaint, got, expected)

    def is_as_accurate(self, got: torch.Tensor, expected: torch.Tensor, exact: torch.Tensor) -> bool:
        """Whether `got` is within tolerance of the FP64 result, or at most twice as far from it as `expected` is."""
        if not self.check(got, exact.to(expected.dtype))[1]:
            return True
        if not expected.dtype.is_floating_point:
            return False  # the distance between two indices means nothing
        ours, theirs = self.errors(got, exact), self.errors(expected, exact)
        # Where the reference is itself far off, twice its error would let zeros pass.
        if ours.not_finite or theirs.not_finite or 4 * theirs.distance.rms > theirs.size.rms:
            return False
        return ours.distance.rms <= 2 * theirs.distance.rms and ours.distance.largest <= 2 * theirs.distance.largest

    def admits(self, expected: torch.Tensor, limit: float = math.inf) -> bool:
        """Whether `expected` is finite and under `limit`. SOL-ExecBench accepts no NaN, even from the reference."""
        if (
            expected.dtype in ORDINARY_FLOATS
            and expected.numel()
            and all(abs(float(x)) < limit for x in expected.aminmax())
        ):
            return True  # in one pass, as is usual
        return all(bool(true.abs().amax() < limit) for _, true in self._chunks(expected, expected) if len(true))

    def errors(self, got: torch.Tensor, expected: torch.Tensor) -> Errors:
        atol, rtol, count = self.tolerance.max_atol, self.tolerance.max_rtol, expected.numel()
        rtol_of_cap = _CAP_FACTOR * rtol + _ulp(expected.dtype)
        sums, maxima = [], []
        for actual, true in self._chunks(got, expected):
            error, size = (actual - true).abs(), true.abs()
            largest = error.amax()
            relative = (error / size.clamp(min=atol)).nan_to_num_(nan=0.0)
            maxima.append(
                torch.stack([largest, size.amax(), relative.amax(), error.sub(size, alpha=rtol_of_cap).amax()])
            )
            counts = [torch.count_nonzero(error < math.inf), torch.count_nonzero(error <= size.mul(rtol).add_(atol))]
            error, size = error.double(), size.double()
            moments = [error.dot(error), size.dot(size), true.real.sum(dtype=torch.float64)]
            sums.append(torch.stack([*torch.stack(counts).double(), *moments]))
        finite, matches, error_squares, true_squares, total = torch.stack(sums).sum(0).tolist()
        absolute, magnitude, worst_relative, excess = torch.stack(maxima).amax(0).tolist()
        return Errors(
            not_finite=count - int(finite),
            misses=count - int(matches),
            distance=Distance(math.sqrt(error_squares / count), absolute),
            relative=worst_relative,
            excess=excess - _CAP_FACTOR * atol,
            size=Distance(math.sqrt(true_squares / count), magnitude),
            deviation=math.sqrt(max(0.0, true_squares / count - (total / count) * (total / count))),
        )

    def _complaint(self, errors: Errors, got: torch.Tensor, drift: Distance) -> str | None:
        tolerance, count = self.tolerance, got.numel()
        missed = f"{errors.misses} of {count} values are off by more than "
        missed += f"{tolerance.max_atol:g} + {tolerance.max_rtol:g} × |expected|"
        if errors.misses > self._allowed_misses(count):
            return missed
        if tolerance.max_error_cap is not None and errors.distance.largest > tolerance.max_error_cap:
            return f"an error is above the cap of {tolerance.max_error_cap:g}"
        if self.rules == "sol-execbench":
            return "every value is zero" if errors.size.largest and not _numbers(got).any() else None
        cap = _CAP_OF_RMS * errors.size.rms + _DRIFT_FACTOR * drift.largest
        if tolerance.max_error_cap is None and _ulp(got.dtype) and errors.excess > cap:  # a wrong index has no size
            return f"{missed}. So few may miss, but not by over {_CAP_FACTOR} times as much"
        if self.deviation is not None:
            allowed = RELATIVE_ERROR * self.deviation + _rounding(got.dtype) * errors.size.rms
            if errors.distance.rms > allowed:
                return (
                    f"the root mean square error is {errors.distance.rms:.3g}, where the true values vary by "
                    f"{self.deviation:.3g} and {allowed:.3g} is allowed"
                )
        return None

    def _allowed_misses(self, count: int) -> int:
        return count - math.ceil(round(self.tolerance.required_matched_ratio * count, 6))

    def _chunks(self, got: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        pieces = (torch.split(tensor.reshape(-1), _CHUNK[expected.device.type]) for tensor in (got, expected))
        for actual, true in zip(*pieces, strict=True):
            actual, true = _numbers(actual), _numbers(true)
            if self.any_values:
                both = (actual.isnan() & true.isnan()) | (true.isinf() & (actual == true))
                actual, true = actual.masked_fill(both, 0), true.masked_fill(both, 0)
            elif self.tolerance.allow_negative_inf:
                both = (actual == -math.inf) & (true == -math.inf)
                actual, true = actual.masked_fill(both, 0), true.masked_fill(both, 0)
            yield actual, true

    def _locate(self, what: str, got: torch.Tensor, expected: torch.Tensor) -> str:
        worst, start = (-math.inf, 0, 0.0, 0.0), 0
        for actual, true in self._chunks(got, expected):
            excess = ((actual - true).abs() - self.tolerance.max_rtol * true.abs()).nan_to_num(nan=math.inf)
            at = int(excess.argmax())
            if excess[at] > worst[0]:
                worst = (float(excess[at]), start + at, actual[at].item(), true[at].item())
            start += len(true)
        index = [int(axis) for axis in torch.unravel_index(torch.tensor(worst[1]), expected.shape or (1,))]
        digits = 17 if f"{worst[2]:.7g}" == f"{worst[3]:.7g}" else 7
        return f"{what}; the worst is at {index}: {worst[2]:.{digits}g}, expected {worst[3]:.{digits}g}"


def _is_gross(errors: Errors, dtype: torch.dtype, drift: Distance) -> bool:
    spread = errors.deviation or errors.size.rms  # one value has no deviation
    rms = _GROSS_RMS * spread + _rounding(dtype) * errors.size.rms + _DRIFT_FACTOR * drift.rms
    largest = _GROSS_MAX * errors.size.largest + _DRIFT_FACTOR * drift.largest
    return errors.distance.rms > rms or errors.distance.largest > largest


def _rounding(dtype: torch.dtype) -> float:
    return max(_ULPS * _ulp(dtype), _ACCUMULATION_ERROR)


def _ulp(dtype: torch.dtype) -> float:
    """One unit in the last place, relative to the value. It is zero for a type that is compared as integers."""
    return torch.finfo(dtype).eps if dtype.is_floating_point and dtype != torch.float4_e2m1fn_x2 else 0.0


def _numbers(values: torch.Tensor) -> torch.Tensor:
    """The values in a type that holds them exactly. Booleans are read as bytes, so that poison differs from True."""
    if values.dtype in (torch.bool, torch.float4_e2m1fn_x2):
        values = values.view(torch.uint8)
    if values.dtype.is_complex:
        return values
    narrow = values.dtype.itemsize <= (4 if values.dtype.is_floating_point else 2)
    return values.float() if narrow else values.double()
