"""The speed of light: how long some work must take on a device, and how near a time comes to that."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from warpsmith.measure.cache import cache_bytes
from warpsmith.measure.ceilings import ceiling, datasheet_bandwidth
from warpsmith.measure.units import Unit
from warpsmith.measure.work import Work


@dataclass(frozen=True)
class Limit:
    """The time limits of some work. Algebra or an approximation can beat `seconds`, but not `impossible_seconds`."""

    times: Mapping[Unit, float]  # the seconds that each unit needs for its part
    impossible_seconds: float | None = None  # None where nothing is provable

    @property
    def unit(self) -> Unit:
        """The bottleneck: the unit that needs the most time."""
        return max(self.times, key=self.times.__getitem__, default=Unit.MEMORY)

    @property
    def seconds(self) -> float:
        """The roofline time, with every unit at its ceiling and all working at once."""
        return self.times.get(self.unit, 0.0)


def speed_of_light(work: Work, device: torch.device) -> Limit:
    """The roofline limit of `work`. The first use of a unit measures its ceiling, so the device should be idle."""
    times = {unit: amount / ceiling(unit, device) for unit, amount in work.amounts.items()}
    return Limit(times, impossible_seconds(work, device))


def impossible_seconds(work: Work, device: torch.device) -> float | None:
    """A time that no call can beat; None if there is none.

    A flush makes it unlikely that inputs are still in L2, but no documented rule makes it certain. So a whole L2 of
    them is taken as free.
    """
    from_memory = work.necessary_bytes - cache_bytes(device)
    if from_memory <= 0 or (bandwidth := datasheet_bandwidth(device)) is None:
        return None
    if bandwidth < ceiling(Unit.MEMORY, device):  # the driver's figures do not describe this memory
        return None
    return from_memory / bandwidth


def sol_score(seconds: float, baseline_seconds: float, limit_seconds: float) -> float:
    """SOL-ExecBench's score: 1 at the speed of light, a half at the baseline's time, and towards 0 beyond.

    It stays at 1 past the speed of light, where the formula would rise to a pole and then turn negative.
    """
    if seconds <= limit_seconds:
        return 1.0
    headroom = max(baseline_seconds - limit_seconds, 0.0)
    return headroom / (headroom + seconds - limit_seconds)
