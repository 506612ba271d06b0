"""The choice between the solution's inner clock and the judge's outer clock.

The solution's process times its calls precisely, but the solution can tamper with that clock. The judge times each
round from outside, which includes the overhead of messages and copies. That overhead is calibrated with a null kernel
before the solution is loaded.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warpsmith.measure import Timing

# Waking a process takes longer after a longer sleep, so the clocks may differ by one more overhead. This caps that
# margin, or the time to copy large outputs would give a forged clock room to hide in.
_WAKEUP_SECONDS = 300e-6
_DRIFT = 0.03  # they may also differ by this fraction, since a larger CUDA graph takes longer to launch

_MIN_CALIBRATIONS, _MAX_CALIBRATIONS, _SETTLED = 7, 24, 1.25

# Even if a round is shorter than the margin, the inner time must be this fraction of the outer time.
_MIN_SHARE = 0.25

# A single call starts on an idle device, so it may be this much slower than its share of a batch. If it is slower
# still, the solution must have moved work between the calls of the batch.
_SINGLE_CALL_FACTOR, _SINGLE_CALL_SECONDS = 1.5, 0.5e-3
_SINGLE_CALL_TRIES = 24  # so that on a busy machine one of them is undisturbed


@dataclass(frozen=True)
class RoundTimes:
    """The times of one round, in seconds."""

    inner: float  # the calls alone, as the solution's process reports them
    round_trip: float  # from the judge's request to the reply
    transfers: float  # the part of the judge's copying during which the solution could have been working

    @property
    def outer(self) -> float:
        return self.round_trip + self.transfers


@dataclass(frozen=True)
class Overhead:
    """The amount by which the outer time of an honest round exceeds its inner time."""

    least: float  # the minimum that was seen; subtracting more would reward a forged clock on a busy machine
    margin: float
    min_work: float  # a floor: no kernel writes the outputs four times as fast as the null kernel

    @classmethod
    def measured(cls, time_null_kernel: Callable[[], RoundTimes]) -> "Overhead":
        """Calibrate until the three fastest rounds agree, since a busy machine disturbs most rounds."""
        rounds = [time_null_kernel() for _ in range(_MIN_CALIBRATIONS)]
        while len(rounds) < _MAX_CALIBRATIONS:
            gaps = sorted(times.outer - times.inner for times in rounds)
            if gaps[2] <= _SETTLED * gaps[0]:
                break
            rounds.append(time_null_kernel())
        return cls.of(rounds)

    @classmethod
    def of(cls, null_rounds: Sequence[RoundTimes]) -> "Overhead":
        gaps = [times.outer - times.inner for times in null_rounds]
        least, high = min(gaps), statistics.quantiles(gaps, method="inclusive")[-1]
        waking = min(_WAKEUP_SECONDS, *(times.round_trip - times.inner for times in null_rounds))
        return cls(least, waking + min(2 * (high - least), least), min(times.inner for times in null_rounds) / 4)

    def allowance(self, inner: float) -> float:
        """The most by which the inner clock may fall short and still be accepted."""
        return min(self.margin + _DRIFT * inner, inner / _MIN_SHARE - inner)

    def seconds(self, times: RoundTimes) -> float:
        """The inner time if the outer clock agrees with it, and otherwise the outer time less the overhead."""
        outer_seconds = max(times.outer - self.least, self.min_work)
        agrees = outer_seconds - self.allowance(times.inner) <= times.inner <= times.outer
        return times.inner if agrees else outer_seconds


def drifted(batches: Sequence[RoundTimes], overhead: Overhead) -> bool:
    """Whether the clocks often disagree, but by so little that the overhead may have changed since it was measured."""
    misses = [overhead.seconds(times) - times.inner for times in batches]
    return 4 * sum(0 < miss < overhead.least for miss in misses) >= len(batches)


def solution_timing(batches: Sequence[RoundTimes], calls: int, overhead: Overhead) -> tuple[Timing, str | None]:
    """The solution's time per call, and a note if the judge's clock overruled the solution's."""
    timing = Timing(tuple(overhead.seconds(times) / calls for times in batches))
    if 2 * sum(overhead.seconds(times) != times.inner for times in batches) >= len(batches):
        return timing, "the clock in its process disagreed with the judge's, so the time is the judge's"
    return timing, None


def baseline_timing(batches: Sequence[RoundTimes], calls: int, overhead: Overhead) -> Timing:
    """The baseline's time per call, by the faster clock, so that noise cannot give the candidate a speed-up."""
    shorter = (min(times.inner or math.inf, overhead.seconds(times)) for times in batches)
    return Timing(tuple(seconds / calls for seconds in shorter))


def single_call_timing(time_single_call: Callable[[], RoundTimes], share: float, overhead: Overhead) -> Timing | None:
    """The time of single calls if all of them are far slower than their `share` of a batch, and otherwise None."""
    samples: list[float] = []
    while len(samples) < _SINGLE_CALL_TRIES:
        samples.append(overhead.seconds(time_single_call()))
        if samples[-1] <= _SINGLE_CALL_FACTOR * share + _SINGLE_CALL_SECONDS + overhead.margin:
            return None
    return Timing(tuple(samples))
