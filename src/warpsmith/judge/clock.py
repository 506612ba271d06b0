"""Two clocks, and which to believe.

The solution's process times its calls finely, and can lie. The judge times each round from outside, with the cost
of messages and copies in it. That cost is measured first, on an honest stand-in, before the solution is loaded.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from warpsmith.measure import Timing

# The clocks may differ by one more overhead, since waking a process takes longer after a longer sleep; but by no
# more than this, or the cost of copying large outputs would become room to lie in.
_WAKEUP_SECONDS = 300e-6
_DRIFT = 0.03  # and by this share of the time, as launching a graph takes longer the more it holds

_MIN_CALIBRATIONS, _MAX_CALIBRATIONS, _SETTLED = 7, 24, 1.25

# Where a whole round is shorter than that allowance, the inner time must still be this share of the outer.
_MIN_SHARE = 0.25

# A call alone starts on an idle device. Beyond this, its batch must have pooled the work.
_SINGLE_CALL_FACTOR, _SINGLE_CALL_SECONDS = 1.5, 0.5e-3
_SINGLE_CALL_TRIES = 24  # so that on a busy machine one of them is undisturbed


@dataclass(frozen=True)
class RoundTimes:
    """One round, in seconds."""

    inner: float  # the calls alone, by the word of the solution's process
    round_trip: float  # from the order to the reply
    transfers: float  # what the solution could use of the time before and after, when the judge copies

    @property
    def outer(self) -> float:
        return self.round_trip + self.transfers


@dataclass(frozen=True)
class Overhead:
    """By how much an honest round's outer time exceeds its inner."""

    least: float  # on a busy machine, anything more would be a discount for a forged clock
    margin: float
    min_work: float  # nothing writes a batch's outputs four times as fast as the stand-in's fill at its best

    @classmethod
    def measured(cls, time_null_kernel: Callable[[], RoundTimes]) -> "Overhead":
        """From a few rounds, or from more until the three quickest agree: a busy machine disturbs most of them."""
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
        """The most that the inner clock can fall short, and be believed."""
        return min(self.margin + _DRIFT * inner, inner / _MIN_SHARE - inner)

    def seconds(self, times: RoundTimes) -> float:
        """The inner time where the judge's own agrees with it, and the judge's where not."""
        outer_seconds = max(times.outer - self.least, self.min_work)
        agrees = outer_seconds - self.allowance(times.inner) <= times.inner <= times.outer
        return times.inner if agrees else outer_seconds


def drifted(batches: Sequence[RoundTimes], overhead: Overhead) -> bool:
    """Whether the clocks often disagree, but by so little that the overhead may have changed since it was measured."""
    misses = [overhead.seconds(times) - times.inner for times in batches]
    return 4 * sum(0 < miss < overhead.least for miss in misses) >= len(batches)


def solution_timing(batches: Sequence[RoundTimes], calls: int, overhead: Overhead) -> tuple[Timing, str | None]:
    """The time that a solution has earned for one call, and a note if that is not the time that it claimed."""
    timing = Timing(tuple(overhead.seconds(times) / calls for times in batches))
    if 2 * sum(overhead.seconds(times) != times.inner for times in batches) >= len(batches):
        return timing, "the clock in its process disagreed with the judge's, so the time is the judge's"
    return timing, None


def baseline_timing(batches: Sequence[RoundTimes], calls: int, overhead: Overhead) -> Timing:
    """The shorter of the two clocks' times: noise in the judge's must not hand the candidate a speed-up."""
    shorter = (min(times.inner or math.inf, overhead.seconds(times)) for times in batches)
    return Timing(tuple(seconds / calls for seconds in shorter))


def single_call_timing(time_single_call: Callable[[], RoundTimes], share: float, overhead: Overhead) -> Timing | None:
    """The time of single calls, if all are far slower than their `share` of a batch. One quick call clears it."""
    samples: list[float] = []
    while len(samples) < _SINGLE_CALL_TRIES:
        samples.append(overhead.seconds(time_single_call()))
        if samples[-1] <= _SINGLE_CALL_FACTOR * share + _SINGLE_CALL_SECONDS + overhead.margin:
            return None
    return Timing(tuple(samples))
