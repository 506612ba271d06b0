"""A profile as text, which ends with what binds the solution."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from warpsmith.judge.profile.launches import Launch, Sm, Trace
from warpsmith.judge.profile.nsight import STALLS
from warpsmith.judge.verdict import Performance, Verdict, readable_time
from warpsmith.measure import Unit

_AT_THE_LIMIT = 0.7  # of a unit's ceiling
_DOMINANT = 0.6  # of the time
_MANY_CONFLICTS, _LOW_OCCUPANCY = 0.2, 0.25
_LAUNCH_SECONDS = 4e-6  # a kernel this short spends most of its time starting and ending


@dataclass(frozen=True)
class Profile:
    """One workload's verdict and launches. Its text is partly the solution's own: escape it for display."""

    verdict: Verdict
    trace: Trace
    sm: Sm | None  # None on the CPU

    def __str__(self) -> str:
        axes = " ".join(f"{name}={value}" for name, value in self.verdict.workload["axes"].items())
        if not self.verdict.performance:
            return f"{axes}: {self.verdict.status}: {self.verdict.reason}"
        launches = (line for launch in self.trace.launches for line in self._lines(launch))
        return "\n".join([axes or self.verdict.problem, *launches, *self.trace.notes, self.conclusion])

    @property
    def conclusion(self) -> str:
        """A sentence on the distance to the limit, and one on the likeliest cause of it."""
        measured = self.verdict.performance
        if measured is None:
            return ""
        time = readable_time(measured.timing.median)
        if measured.sol_seconds is None or measured.sol_fraction is None:
            return " ".join([f"It takes {time}.", *list(self._causes(measured))[:1]])
        limit = f"the limit that {_unit(measured)} sets ({readable_time(measured.sol_seconds)})"
        if measured.sol_fraction >= _AT_THE_LIMIT:
            return f"It takes {time}, near {limit}. Only less work for that unit would make it much faster."
        return " ".join(
            [f"It takes {time}, {1 / measured.sol_fraction:.1f} times {limit}.", *list(self._causes(measured))[:1]]
        )

    def _lines(self, launch: Launch) -> Iterator[str]:
        yield f"  {readable_time(launch.seconds):>10}  {launch.name}"
        indent = " " * 14
        if self.sm and launch.blocks:
            occupancy, limit = self.sm.occupancy(launch)
            yield (
                f"{indent}{launch.blocks} blocks of {launch.threads} threads, {launch.registers} registers, "
                f"{launch.shared_bytes} B of shared memory; occupancy up to {occupancy:.0%}, limited by {limit}"
            )
        if code := launch.sass:
            kinds = "".join(f", {count} {kind}" for kind, count in code.kinds.items())
            yield f"{indent}SASS: {code.instructions} instructions{kinds}"
        if counters := launch.counters:
            achieved = {} if counters.occupancy is None else {"occupancy": counters.occupancy}
            shares = counters.throughputs | achieved | {"bank conflicts": 100 * counters.bank_conflicts}
            yield indent + ", ".join(f"{name} {percent:.0f}%" for name, percent in shares.items())
            stalls = sorted(counters.stalls.items(), key=lambda stall: -stall[1])[:3]
            yield f"{indent}stalled warps for each issue: " + ", ".join(f"{name} {warps:.1f}" for name, warps in stalls)

    def _causes(self, measured: Performance) -> Iterator[str]:
        """Yields what may be holding it back, the likeliest first."""
        launches = self.trace.launches
        total = sum(launch.seconds for launch in launches)
        longest = max(launches, key=lambda launch: launch.seconds, default=None)
        if not measured.captured and measured.timing.median <= measured.resolution:
            yield "The call is too short for the judge's clock to resolve; profile a larger size."
        if self.sm and not measured.captured and total < measured.timing.median / 2:
            yield f"The GPU works for only {readable_time(total)} of that, so the host binds it."
        if longest and longest.seconds < _DOMINANT * total:
            kind = "launches" if self.sm else "operators"
            yield f"The time is spread over several {kind}, which pass their results through memory: fuse them."
        if self.sm and longest and longest.blocks:
            yield from _kernel_causes(longest, self.sm, measured)
        elif longest and total > measured.timing.median / 2:
            yield f"Most of the time is in {longest.name}."
        elif self.sm is None and measured.binding_unit == Unit.MEMORY:
            yield "Look at whether its loops vectorise, pass over the data only once, and use every core."
        elif self.sm is None:
            yield "Look at whether its loops vectorise, reuse their operands from registers, and use every core."


def _kernel_causes(kernel: Launch, sm: Sm, measured: Performance) -> Iterator[str]:
    kinds, counters = kernel.sass.kinds if kernel.sass else {}, kernel.counters
    memory_bound = measured.binding_unit == Unit.MEMORY
    if kernel.seconds < _LAUNCH_SECONDS:
        yield "A kernel this short is bound by its launch and by one trip to memory, so only fusing it would help."
    if 2 * kernel.blocks <= sm.number:
        yield f"Its {kernel.blocks} blocks leave most of the {sm.number} SMs idle: split the work more finely."
    if kernel.sass and str(measured.binding_unit).startswith("matrix") and "tensor core" not in kinds:
        yield "It multiplies matrices without the tensor cores."
    if counters and counters.bank_conflicts > _MANY_CONFLICTS and counters.throughputs.get("L1", 0) > 50:
        yield f"Bank conflicts make {counters.bank_conflicts:.0%} of its shared-memory traffic: pad or swizzle."
    if "local memory" in kinds:
        yield "It uses local memory, since registers spill or an array is indexed at run time."
    if counters and (busiest := _largest(counters.throughputs)) and counters.throughputs[busiest] > 100 * _AT_THE_LIMIT:
        yield f"{busiest} is at {counters.throughputs[busiest]:.0f}% of its peak: give it less to do."
    if (
        memory_bound
        and "narrower global load" in kinds
        and kinds.keys().isdisjoint(("128-bit global load", "TMA", "cp.async"))
    ):
        yield "None of its global loads is 128 bits wide, so too few bytes are in flight."
    occupancy, limit = sm.occupancy(kernel)
    if memory_bound and occupancy < _LOW_OCCUPANCY:
        yield f"Its occupancy of {occupancy:.0%}, limited by {limit}, hides too little of memory's latency."
    if counters and (stall := _largest(counters.stalls)) in STALLS:
        yield f"Its warps mostly wait for {STALLS[stall]}."


def _largest(amounts: Mapping[str, float]) -> str:
    return max(amounts, key=amounts.__getitem__, default="")


def _unit(measured: Performance) -> str:
    return "memory's bandwidth" if measured.binding_unit == Unit.MEMORY else f"the {measured.binding_unit} unit"
