"""The comparison of outputs: by the problem's tolerance, and by RMS error where a constant would meet that."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from warpsmith.judge.problem import Tolerance
from warpsmith.judge.verdict import Correctness

# The RMS rule allows this fraction of the expected values' standard deviation, plus rounding. Rounding is relative to
# the values' size: two units in the last place (ULPs), or the error of a long FP32 sum.
RELATIVE_ERROR = 0.05
# plus rounding, as a share of their size: two units in the last place, or what a long FP32 sum loses.
_ULPS, _ACCUMULATION_ERROR = 2, 1e-5

_CHUNK = 1 << 24  # elements compared at once, which bounds the temporaries


@dataclass(frozen=True)
class AccuracyCheck:
    """The accuracy that one output must reach.

    Its methods take tensors of shape [calls, *shape], and each call must pass separately.
    """

    tolerance: Tolerance
    deviation: float | None = None  # the standard deviation for the RMS rule; None if the rule does not apply
    any_values: bool = False  # whether NaN and infinity match themselves, as in a cache that was never initialised

    @classmethod
    def fitted(cls, expected: torch.Tensor, tolerance: Tolerance) -> "AccuracyCheck":
        """The check for an output, given the reference's values from several draws."""
        values = _numbers(expected.flatten()[:: 1 + expected.numel() // _CHUNK]).real.double()
        values = values[values.isfinite()]
        plain = cls(tolerance)
        if len(values) < 2 or values.min() == values.max():
            return plain
        middle = (values.min() + values.max()) / 2
        for constant in (0.0, float(values.median()), float(values.mean()), float(middle)):
            guess = torch.tensor(constant, device=expected.device).expand(expected.shape)
            # The constant must pass most draws, since the median of three scalars always equals one of them.
            if 2 * (plain._error_stats(guess, expected).misses <= plain._allowed_misses(expected)).sum() > len(
                expected
            ):
                return cls(tolerance, float(values.std()))
        return plain

    @classmethod
    def of_update(cls, before: torch.Tensor, after: torch.Tensor, tolerance: Tolerance) -> "AccuracyCheck":
        """The check for an input that is written in place. The tolerance is widened to one ULP of the input's type."""
        plain = cls(tolerance, any_values=True)
        if not after.numel():
            return plain
        changed, squares = 0, 0.0
        for old, new in plain._chunks(before[None], after[None]):
            changed += int((old != new).sum())
            squares += float(torch.linalg.vector_norm((new - old).abs().nan_to_num(0, 0), dtype=torch.float64)) ** 2
        # The ratio applies to the changed values only. Otherwise a whole new row of a cache could be wrong.
        fields = {"required_matched_ratio": 1 - (1 - tolerance.required_matched_ratio) * changed / after.numel()}
        if after.dtype in (torch.int8, torch.uint8):
            fields["max_atol"] = max(tolerance.max_atol, 1.0)
        fields["max_rtol"] = max(tolerance.max_rtol, _ulp(after.dtype))
        plain = replace(plain, tolerance=tolerance.model_copy(update=fields))
        if squares and not plain.check(before[None], after[None])[1]:
            return replace(plain, deviation=math.sqrt(squares / after.numel()))
        return plain

    def check(self, got: torch.Tensor, expected: torch.Tensor) -> tuple[Correctness, str | None]:
        """Returns the largest errors, and a description of the failure or None."""
        if not expected.numel():
            return Correctness(), None
        stats = self._error_stats(got, expected)
        count = expected[0].numel()
        errors = Correctness(float(stats.absolute.max()), float(stats.relative.max()))
        if stats.not_finite.any():
            call = int(stats.not_finite.argmax())
            nan = bool(_numbers(got[call]).isnan().any())
            what = f"{int(stats.not_finite[call])} of {count} values are NaN or infinite, or were never written"
            return Correctness(has_nan=nan, has_inf=not nan), self._locate(what, got[call], expected[call])

        tolerance = self.tolerance
        if stats.misses.max() > self._allowed_misses(expected):
            call = int(stats.misses.argmax())
            bound = f"{tolerance.max_atol:g} + {tolerance.max_rtol:g} × |expected|"
            what = f"{int(stats.misses[call])} of {count} values are off by more than {bound}"
        elif tolerance.max_error_cap is not None and errors.max_absolute_error > tolerance.max_error_cap:
            call = int(stats.absolute.argmax())
            what = f"an error is above the cap of {tolerance.max_error_cap:g}"
        elif self.deviation is not None:
            rounding = _ULPS * _ulp(expected.dtype)
            error, size = (stats.error_squares / count).sqrt(), (stats.true_squares / count).sqrt()
            allowed = RELATIVE_ERROR * self.deviation + max(rounding, _ACCUMULATION_ERROR) * size
            call = int((error - allowed).argmax())
            if error[call] <= allowed[call]:
                return errors, None
            what = (
                f"the root mean square error is {error[call]:.3g}, where the true values vary by "
                f"{self.deviation:.3g} and {allowed[call]:.3g} is allowed"
            )
        else:
            return errors, None
        return errors, self._locate(what, got[call], expected[call])

    def admits(self, expected: torch.Tensor) -> bool:
        """Whether `expected` is finite. SOL-ExecBench accepts no NaN or infinity, even from the reference."""
        return all(bool(true.isfinite().all()) for _, true in self._chunks(expected, expected))

    def _allowed_misses(self, expected: torch.Tensor) -> int:
        """The number of values in one call that may be outside the tolerance."""
        count = expected[0].numel()
        return count - math.ceil(round(self.tolerance.required_matched_ratio * count, 6))

    def _chunks(self, got: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        calls, count = len(expected), expected[0].numel()
        rows = (torch.split(stack.reshape(calls, count), _CHUNK // calls, dim=1) for stack in (got, expected))
        for actual, true in zip(*rows, strict=True):
            actual, true = _numbers(actual), _numbers(true)
            if self.any_values:
                both = (actual.isnan() & true.isnan()) | (true.isinf() & (actual == true))
                actual, true = actual.masked_fill(both, 0), true.masked_fill(both, 0)
            elif self.tolerance.allow_negative_inf:
                both = (actual == -math.inf) & (true == -math.inf)
                actual, true = actual.masked_fill(both, 0), true.masked_fill(both, 0)
            yield actual, true

    def _error_stats(self, got: torch.Tensor, expected: torch.Tensor) -> "_ErrorStats":
        atol, rtol = self.tolerance.max_atol, self.tolerance.max_rtol
        sums, maxima = [], []
        for actual, true in self._chunks(got, expected):
            error, size = (actual - true).abs(), true.abs()
            relative = (error / size.clamp(min=atol)).nan_to_num(nan=0.0)
            counts = [(~error.isfinite()).sum(1), (~(error <= atol + rtol * size)).sum(1)]
            squares = [torch.linalg.vector_norm(x, dim=1, dtype=torch.float64) ** 2 for x in (error, size)]
            sums.append(torch.stack([*(count.double() for count in counts), *squares]))
            maxima.append(torch.stack([error.amax(1), relative.amax(1)]).double())
        return _ErrorStats(*torch.cat([torch.stack(sums).sum(0), torch.stack(maxima).amax(0)]).cpu())

    def _locate(self, what: str, got: torch.Tensor, expected: torch.Tensor) -> str:
        worst, start = (-math.inf, 0, 0.0, 0.0), 0
        for (actual,), (true,) in self._chunks(got[None], expected[None]):
            excess = ((actual - true).abs() - self.tolerance.max_rtol * true.abs()).nan_to_num(nan=math.inf)
            at = int(excess.argmax())
            if excess[at] > worst[0]:
                worst = (float(excess[at]), start + at, actual[at].item(), true[at].item())
            start += len(true)
        index = [int(axis) for axis in torch.unravel_index(torch.tensor(worst[1]), expected.shape or (1,))]
        digits = 17 if f"{worst[2]:.7g}" == f"{worst[3]:.7g}" else 7
        return f"{what}; the worst is at {index}: {worst[2]:.{digits}g}, expected {worst[3]:.{digits}g}"


@dataclass(frozen=True)
class _ErrorStats:
    """The errors of a batch. Each field has one number for each call."""

    not_finite: torch.Tensor
    misses: torch.Tensor
    error_squares: torch.Tensor
    true_squares: torch.Tensor
    absolute: torch.Tensor
    relative: torch.Tensor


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
