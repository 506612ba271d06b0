"""The timing of a candidate against a baseline, by clocks that neither can reach.

A turn is one call. The sides take their turns on the same draw, in a random order, and the next draw does not exist
until all their outputs have been taken. A second process of the baseline is the control.
"""

import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from warpsmith.judge.draw import Draw
from warpsmith.judge.memory import SharedMemory
from warpsmith.judge.ratio import MIN_ROUNDS, Finding, Ratio, net
from warpsmith.judge.solution_process import SolutionProcess
from warpsmith.judge.verdict import Rejection, Status
from warpsmith.measure import Timing

_ROUNDS, _SLOW_SECONDS = 12, 4.0  # after this long, `MIN_ROUNDS` are enough
_MAX_DRAWS, _ROUND_SECONDS = 8, 0.03  # in a round
_COPY_TIMINGS, _SHORTEST_SECONDS = 8, 1e-6

# How much two processes with the same code may differ throughout, since their memory is placed differently.
_BIAS = {"cpu": 0.03, "cuda": 0.01}

Turn = Callable[[Draw], float]


class BaselineFailure(Exception):
    def __init__(self, rejection: Rejection) -> None:
        super().__init__(f"{rejection.status}: {rejection.reason}")


class NoReplay(Exception):
    """A side cannot be timed on the GPU's clock. The message says why."""


@dataclass(frozen=True)
class Sides:
    candidate: SolutionProcess
    baseline: SolutionProcess
    control: SolutionProcess
    null: SolutionProcess  # its turns measure the overhead of the judge's clock
    players: tuple[SolutionProcess, ...]  # on a GPU, trusted processes that replay the first three

    def start_on_gpu(self) -> None:
        """Start the processes that a replay needs, so that they all open the device at once."""
        self.baseline.start()
        for side, player in zip((self.candidate, self.baseline, self.control), self.players, strict=True):
            (side if side.built and side.built.trusted else player).start()


@dataclass(frozen=True)
class Measurement:
    timing: Timing
    baseline: Timing
    ratio: Ratio
    overhead: float


def by_judges_clock(sides: Sides, memories: Sequence[SharedMemory], draw: Draw) -> Measurement:
    """Time each call from outside its process. The candidate has been loaded into the first of `memories`."""
    turns: list[Turn] = [saying("in a timed call, ")(sides.candidate.call)]
    with _blaming_the_baseline():
        for process in (sides.baseline, sides.control, sides.null):
            process.load(draw.plan, memories[1])
            process.call(draw)
            turns.append(_blaming_the_baseline()(process.call))
        # On a GPU, a turn includes the judge's copies. No solution can shorten those, so they are no part of the
        # resolution.
        copies = [sides.null.copy_seconds]
        for _ in range(_COPY_TIMINGS if draw.plan.device.type == "cuda" else 0):
            sides.null.call(draw)
            copies.append(sides.null.copy_seconds)
    # Other programs only ever slow a call down, so the fastest of a round is the truest.
    return _measure(turns, draw, lambda seconds: max(min(seconds) - min(copies), _SHORTEST_SECONDS))


def by_gpu_clock(sides: Sides, memories: Sequence[SharedMemory], draw: Draw) -> Measurement:
    """Time each call with CUDA events, in processes that run no untrusted host code. Raises `NoReplay`."""
    if not draw.plan.capturable:
        raise NoReplay("the problem's scalars change from draw to draw")
    with _blaming_the_baseline():
        sides.baseline.load(draw.plan, memories[1])
        sides.baseline.call(draw)
    turns = []
    for side, player in zip((sides.candidate, sides.baseline, sides.control), sides.players, strict=True):
        name, memory = ("solution", memories[0]) if side is sides.candidate else ("baseline", memories[1])
        if side.built and side.built.trusted:
            with _giving_up(name, side):
                if side is sides.control:
                    side.load(draw.plan, memory)
                side.capture(draw)
            turns.append(_giving_up(name, side)(side.replay))
            continue
        if side is not sides.control:  # which plays the baseline's recording
            if not side.records:
                raise NoReplay(f"the {name}'s launches cannot be recorded, since CUPTI does not start")
            with _giving_up(name, side):
                recording = side.record(draw)
        with _giving_up(name, player):
            player.load(draw.plan, memory)
            player.capture(draw, recording)
        turns.append(_giving_up(name, player)(player.replay))
    return _measure(turns, draw, statistics.median)


def _measure(turns: Sequence[Turn], first: Draw, summary: Callable[[list[float]], float]) -> Measurement:
    """`turns` are the candidate's, the baseline's, the control's, and the null kernel's if the clock has overhead."""
    start = time.monotonic()

    def more_rounds() -> list[list[float]]:
        rounds: list[list[float]] = []
        while len(rounds) < (MIN_ROUNDS if time.monotonic() - start > _SLOW_SECONDS else _ROUNDS):
            rounds.append([summary(seconds) for seconds in _round(turns, first)])
        return rounds

    rounds = more_rounds()
    measured = _summarize(rounds, _BIAS[first.plan.device.type])
    unresolved = abs(measured.timing.median - measured.baseline.median) <= measured.overhead
    if not measured.ratio.control_held:
        rounds = more_rounds()
    elif measured.ratio.finding is Finding.INCONCLUSIVE and not unresolved and time.monotonic() - start < _SLOW_SECONDS:
        rounds += more_rounds()
    return _summarize(rounds, _BIAS[first.plan.device.type])


def _round(turns: Sequence[Turn], first: Draw) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in turns]
    deadline = time.monotonic() + _ROUND_SECONDS
    for _ in range(_MAX_DRAWS):
        draw = Draw.fresh(first.plan, constants_of=first)
        for side in random.SystemRandom().sample(range(len(turns)), len(turns)):
            seconds[side].append(turns[side](draw))
        if time.monotonic() > deadline:
            break
    return seconds


def _summarize(rounds: Sequence[Sequence[float]], bias: float) -> Measurement:
    ours, theirs, control, *null = zip(*rounds, strict=True)
    overhead = statistics.quantiles(null[0])[0] if null else 0.0  # its lower quartile is undisturbed
    ratio = Ratio.of(ours, theirs, overhead, bias).controlled_by(Ratio.of(control, theirs, overhead, bias))
    timing, baseline = (Timing(tuple(net(seconds, overhead) for seconds in side)) for side in (ours, theirs))
    return Measurement(timing, baseline, ratio, overhead)


@contextmanager
def saying(when: str) -> Iterator[None]:
    """Begin the reason of a solution's failure with `when`."""
    try:
        yield
    except Rejection as rejection:
        if rejection.status is Status.INVALID_REFERENCE:
            raise
        raise Rejection(rejection.status, when + rejection.reason, rejection.correctness) from rejection


@contextmanager
def _blaming_the_baseline() -> Iterator[None]:
    try:
        yield
    except Rejection as rejection:
        if rejection.status is Status.INVALID_REFERENCE:
            raise
        raise BaselineFailure(rejection) from rejection


@contextmanager
def _giving_up(name: str, process: SolutionProcess) -> Iterator[None]:
    """No failure of a capture or a replay is a verdict: the judge's clock takes over, and checks each call again."""
    try:
        yield
    except Rejection as rejection:
        process.stop()  # PyTorch is unreliable after a failed capture
        process.take_log()
        cause = rejection.reason.partition("\n")[0][:300]
        if rejection.status is Status.INCORRECT_NUMERICAL:
            cause = "its recorded launches give other outputs, as when a kernel is launched on the default stream"
        raise NoReplay(f"the {name} cannot be replayed ({cause})") from rejection
