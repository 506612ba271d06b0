"""The speed-up of one side over another, with its interval, from rounds in which both were timed.

The interval is the sign test's, for the median of the rounds' ratios. It assumes nothing about the noise, except that
the order of the turns is random.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

_TAIL = 0.025  # on each side
MIN_ROUNDS = 6  # the fewest whose extremes make such an interval
_SAME = 1.1  # an interval that holds 1 and stays within this factor of it shows that the two are alike


class Finding(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Ratio:
    """The baseline's time divided by the solution's, with a 95% interval."""

    value: float
    low: float
    high: float
    control_held: bool = True  # whether the baseline timed the same as itself
    resolved: bool = True  # false if both sides are too quick for the clock to tell apart

    @property
    def finding(self) -> Finding:
        if not (self.control_held and self.resolved):
            return Finding.INCONCLUSIVE
        if self.low > 1:
            return Finding.FASTER
        if self.high < 1:
            return Finding.SLOWER
        return Finding.SAME if self.low >= 1 / _SAME and self.high <= _SAME else Finding.INCONCLUSIVE

    @classmethod
    def of(cls, solution: Sequence[float], baseline: Sequence[float], overhead: float, bias: float) -> "Ratio":
        """From the seconds of each round, which include the clock's `overhead`.

        A solution that rewrites its own process can save some of that overhead, so a difference within it is no gain,
        and each end of the interval supposes that one side paid none. `bias` is the fraction by which two processes
        with the same code may differ in every round.
        """
        pairs = list(zip(solution, baseline, strict=True))
        value = statistics.median(net(theirs, overhead) / net(ours, overhead) for ours, theirs in pairs)
        resolved = max(map(statistics.median, (solution, baseline))) > 2 * overhead
        if not resolved or abs(statistics.median(theirs - ours for ours, theirs in pairs)) <= overhead:
            value = 1.0
        lows = sorted(net(theirs, overhead) / max(ours, overhead) for ours, theirs in pairs)
        highs = sorted(max(theirs, overhead) / net(ours, overhead) for ours, theirs in pairs)
        outside = _outside(len(pairs))
        low, high = min(value, lows[outside]) / (1 + bias), max(value, highs[-1 - outside]) * (1 + bias)
        return cls(value, low, high, resolved=resolved)

    def controlled_by(self, control: "Ratio") -> "Ratio":
        """This ratio, given that of the baseline against itself.

        A control that misses 1 widens the interval by as much. It fails, unless the effect is many times larger.
        """
        if control.low <= 1 <= control.high:
            return self
        miss = max(control.value, 1 / control.value)
        held = abs(math.log(self.value)) > 4 * math.log(miss)
        return replace(self, low=self.low / miss, high=self.high * miss, control_held=held)

    @classmethod
    def mean(cls, ratios: Sequence["Ratio"]) -> "Ratio":
        """The geometric mean. Its interval lets all errors lean one way, and takes an unresolved ratio as a tie."""
        figures = ((r.value, r.low, r.high) if r.resolved else (1, 1, 1) for r in ratios)
        value, low, high = map(statistics.geometric_mean, zip(*figures, strict=True))
        return cls(value, low, high, all(r.control_held for r in ratios), any(r.resolved for r in ratios))


def net(seconds: float, overhead: float) -> float:
    """A time without the clock's overhead. Less than that overhead cannot be resolved."""
    return max(seconds - overhead, overhead)


def _outside(rounds: int) -> int:
    """How many of the sorted rounds lie beyond each end of the interval."""
    return sum(sum(math.comb(rounds, k) for k in range(n + 1)) <= _TAIL * 2**rounds for n in range(1, rounds // 2))
