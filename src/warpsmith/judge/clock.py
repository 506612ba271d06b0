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
_WAKING_SECONDS = 300e-6
_DRIFT = 0.03  # and by this share of the time, as launching a graph takes longer the more it holds

_MIN_CALIBRATIONS, _MAX_CALIBRATIONS, _SETTLED = 7, 24, 1.25

# Where a whole round is shorter than that allowance, the inner time must still be this share of the outer.
_MIN_SHARE = 0.25

# A call alone starts on an idle device. Beyond this, its batch must have pooled the work.
_LONE_FACTOR, _LONE_SECONDS = 1.5, 0.5e-3
_LONE_TRIES = 24  # so that on a busy machine one of them is undisturbed


@dataclass(frozen=True)
class Reading:
    """One round, in seconds."""

    inner: float  # the calls alone, by the word of the solution's process
    turn: float  # from the order to the reply
    transfers: float  # what the solution could use of the time before and after, when the judge copies

    @property
    def outer(self) -> float:
        return self.turn + self.transfers


@dataclass(frozen=True)
class Overhead:
    """By how much an honest round's outer time exceeds its inner."""

    least: float  # on a busy machine, anything more would be a discount for a forged clock
    margin: float
    least_work: float  # nothing writes a batch's outputs four times as fast as the stand-in's fill at its best

    @classmethod
    def measured(cls, time_stand_in: Callable[[], Reading]) -> "Overhead":
        """From a few rounds, or from more until the three quickest agree: a busy machine disturbs most of them."""
        readings = [time_stand_in() for _ in range(_MIN_CALIBRATIONS)]
        while len(readings) < _MAX_CALIBRATIONS:
            gaps = sorted(reading.outer - reading.inner for reading in readings)
            if gaps[2] <= _SETTLED * gaps[0]:
                break
            readings.append(time_stand_in())
        return cls.of(readings)

    @classmethod
    def of(cls, stand_in: Sequence[Reading]) -> "Overhead":
        gaps = [reading.outer - reading.inner for reading in stand_in]
        least, high = min(gaps), statistics.quantiles(gaps, method="inclusive")[-1]
        waking = min(_WAKING_SECONDS, *(reading.turn - reading.inner for reading in stand_in))
        return cls(least, waking + min(2 * (high - least), least), min(reading.inner for reading in stand_in) / 4)

    def allowance(self, inner: float) -> float:
        """The most that the inner clock can fall short, and be believed."""
        return min(self.margin + _DRIFT * inner, inner / _MIN_SHARE - inner)

    def seconds(self, reading: Reading) -> float:
        """The inner time where the judge's own agrees with it, and the judge's where not."""
        witnessed = max(reading.outer - self.least, self.least_work)
        agrees = witnessed - self.allowance(reading.inner) <= reading.inner <= reading.outer
        return reading.inner if agrees else witnessed


def drifted(batches: Sequence[Reading], overhead: Overhead) -> bool:
    """Whether the clocks often disagree, but by so little that the overhead may have changed since it was measured."""
    misses = [overhead.seconds(reading) - reading.inner for reading in batches]
    return 4 * sum(0 < miss < overhead.least for miss in misses) >= len(batches)


def settle(batches: Sequence[Reading], calls: int, overhead: Overhead) -> tuple[Timing, str | None]:
    """The time that a solution has earned for one call, and a note if that is not the time that it claimed."""
    timing = Timing(tuple(overhead.seconds(reading) / calls for reading in batches))
    if 2 * sum(overhead.seconds(reading) != reading.inner for reading in batches) >= len(batches):
        return timing, "the clock in its process disagreed with the judge's, so the time is the judge's"
    return timing, None


def settle_baseline(batches: Sequence[Reading], calls: int, overhead: Overhead) -> Timing:
    """The shorter of the two clocks' times: noise in the judge's must not hand the candidate a speed-up."""
    times = (min(reading.inner or math.inf, overhead.seconds(reading)) for reading in batches)
    return Timing(tuple(seconds / calls for seconds in times))


def pooled_timing(time_alone: Callable[[], Reading], share: float, overhead: Overhead) -> Timing | None:
    """The time of single calls, if all are far slower than their `share` of a batch. One quick call clears it."""
    samples: list[float] = []
    while len(samples) < _LONE_TRIES:
        samples.append(overhead.seconds(time_alone()))
        if samples[-1] <= _LONE_FACTOR * share + _LONE_SECONDS + overhead.margin:
            return None
    return Timing(tuple(samples))
