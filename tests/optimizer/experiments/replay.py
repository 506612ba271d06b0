"""Replays scheduling policies on a table of timings, at equal attempts. It says nothing of agents.

    python -m tests.optimizer.experiments.replay TABLE.json --attempts 88 132 --seeds 300

timings.py writes the table, and timings.json is one. Half of each setting's samples are all that a policy sees: an
attempt draws a few, and a duel draws more. The other half score the leaders at the end, as the geometric mean of their
gains over the default settings. Every policy gets the same settings in the same order, from the search worker's own
`Space`, except that random points stand in for Optuna's, and that only the planner passes winning settings from one
problem to another.

The oracle knows what each problem's coming attempts will gain, and takes the problem with the most gain per attempt.
With `--flat`, every setting has the default's samples, so there is nothing to gain and every new leader is an error.
"""

import argparse
import copy
import json
import math
import random
from pathlib import Path
from statistics import fmean, median, stdev

from warpsmith.judge import Finding, Ratio, Status, load_problem
from warpsmith.optimizer.archive import most_similar
from warpsmith.optimizer.contest import MIN_GAIN
from warpsmith.optimizer.knobs import Knob
from warpsmith.optimizer.ledger import Score
from warpsmith.optimizer.planner import Planner
from warpsmith.optimizer.task import Lesson, Outcome
from warpsmith.optimizer.workers.search import _HINTS, Space

PROBLEMS = Path(__file__).parents[3] / "problems"
ROUNDS = 12


class Timed:
    """One problem's part of the table."""

    def __init__(self, name, entry, flat):
        self.name, self.limit, self.unit = name, entry["limit"], entry["unit"]
        self.reference = load_problem(PROBLEMS / name).source
        self.knobs = [Knob(key, knob["default"], tuple(knob["values"])) for key, knob in entry["knobs"].items()]
        samples = dict(entry["microseconds"])
        self.baseline, default = median(samples.pop("reference")), " ".join(str(knob.default) for knob in self.knobs)
        samples = {setting: samples[default if flat else setting] for setting in samples}
        self.seen = {setting: times[0::2] for setting, times in samples.items()}
        self.gains = {
            setting: math.log(median(samples[default][1::2]) / median(times[1::2]))
            for setting, times in samples.items()
        }


class Search(Space):
    """The search of one problem, with its leader."""

    def __init__(self, timed, seed):
        self.timed, self.seed, self.knobs, self.speedups = timed, f"{seed} {timed.name}", timed.knobs, {}
        self.default = tuple(knob.values.index(knob.default) for knob in self.knobs)
        self.size, self.leader, self.leading_speedup, self.lesson = len(timed.seen), None, 0, None
        self.points = sorted(self._all_points())
        random.Random(self.seed).shuffle(self.points)

    def _all_points(self):
        settings = (zip(self.knobs, setting.split(), strict=True) for setting in self.timed.seen)
        return (tuple(knob.values.index(int(value)) for knob, value in setting) for setting in settings)

    def _suggestions(self, rng):
        return self.points

    @property
    def gain(self):
        return self.timed.gains[self.leader] if self.leader else 0.0

    def attempt(self, hints=(), duels=True):
        """Returns the speed-up, and the gain if the attempt takes the lead."""
        point = self.choose(hints, lambda point: True, None)
        setting = " ".join(map(str, self.defines(point).values()))
        rng = random.Random(f"{self.seed} {setting}")
        speedup = self.timed.baseline / median(rng.choices(self.timed.seen[setting], k=ROUNDS))
        self.record(point, Outcome(status=Status.PASSED, speedup=speedup))
        gain = None if self.leader else 1.0
        if self.leader and speedup > MIN_GAIN * self.leading_speedup:
            gain = speedup / self.leading_speedup
            if duels:
                ours, theirs = (rng.choices(self.timed.seen[one], k=ROUNDS) for one in (setting, self.leader))
                ratio = Ratio.of(ours, theirs, 0, 0)
                gain = ratio.value if ratio.finding is Finding.FASTER and ratio.value > MIN_GAIN else None
        if gain and self.leader:
            said = {"problem": self.timed.name, "reference": self.timed.reference, "binding_unit": self.timed.unit}
            knobs = {knob.name: (knob.default, self.defines(point)[knob.name]) for knob in self.knobs}
            self.lesson = Lesson(**said, speedup=speedup, file="", source="", note="", knobs=knobs)
        if gain:
            self.leader, self.leading_speedup = setting, speedup
        return speedup, gain


def in_turn(searches, attempts, duels=True):
    leads = 0
    while attempts:
        for search in [one for one in searches if len(one.speedups) < one.size][:attempts]:
            leads += bool(search.attempt(duels=duels)[1])
            attempts -= 1
    return leads


def oracle(searches, attempts):
    futures = []
    for search in searches:
        future = copy.copy(search)
        future.speedups = {}
        futures.append([0.0, *(future.attempt() and future.gain for _ in range(future.size))])
    done = [1] * len(searches)
    while left := attempts - sum(done):
        _, _, count, index = max(
            ((future[at + count] - future[at]) / count, -count, count, index)
            for index, (future, at) in enumerate(zip(futures, done, strict=True))
            for count in range(1, min(left + 1, len(future) - at))
        )
        done[index] += count
    return sum(bool(search.attempt()[1]) for search, count in zip(searches, done, strict=True) for _ in range(count))


def planned(searches, attempts, planner=Planner, lessons=True, duels=True):
    planner, leads = planner(), 0
    for number in range(1, attempts + 1):
        unfinished = [index for index, one in enumerate(searches) if len(one.speedups) < one.size]
        if not (ranked := planner.rank(unfinished, "search")):
            break
        search = searches[ranked[0]]
        takes_hints = lessons and len(search.speedups) <= _HINTS
        others = [one.lesson for one in searches if takes_hints and one.lesson and one is not search]
        hints = [one.knobs for one in most_similar(others, search.timed.reference, search.timed.unit)]
        speedup, gain = search.attempt(hints, duels)
        figures = 1.0, speedup, search.timed.limit * speedup / search.timed.baseline, search.timed.unit, False
        score = Score(number, ranked[0], "search", "tune", "", "{}", 0, "PASSED", *figures)
        planner.observe(score._replace(lead=number if gain else None, gain=gain))
        leads += bool(gain)
    return leads


def without(**terms):
    planner = type("Ablated", (Planner,), {name: lambda *given, v=value: v for name, value in terms.items()})
    return lambda searches, attempts: planned(searches, attempts, planner)


POLICIES = {
    "taking turns": in_turn,
    "the oracle": oracle,
    "the planner": planned,
    "  less lessons": lambda searches, attempts: planned(searches, attempts, lessons=False),
    "  less duels": lambda searches, attempts: planned(searches, attempts, duels=False),
    "  less the gap to the limit": without(_room=1.0),
    "  less recent gains": without(_momentum=0.0),
}


def replay(table, attempts, seeds, flat=False, policies=POLICIES):
    """Each policy's mean gain and count of new leaders, for each seed."""
    problems, results = [Timed(name, entry, flat) for name, entry in table.items()], {}
    for name, policy in policies.items():
        results[name] = []
        for seed in seeds:
            searches = [Search(timed, seed) for timed in random.Random(seed).sample(problems, len(problems))]
            leads = policy(searches, attempts) - len(searches)
            results[name].append((fmean(search.gain for search in searches), leads))
    return results


def report(results):
    turns = [gain for gain, _ in results["taking turns"]]
    most = fmean(gain for gain, _ in results["the oracle"]) - fmean(turns)
    for name, runs in results.items():
        ahead = [gain - other for (gain, _), other in zip(runs, turns, strict=True)]
        gain, leads = map(fmean, zip(*runs, strict=True))
        line = f"{name:28}{math.exp(gain):.3f}×  {leads:5.1f} new leaders"
        if most:
            line += (
                f"  {fmean(ahead) / most:5.0%} ± {1.96 * stdev(ahead) / len(ahead) ** 0.5 / most:.0%} of the oracle's"
            )
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--attempts", type=int, nargs="+", default=[132])
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--flat", action="store_true")
    arguments = parser.parse_args()
    for attempts in arguments.attempts:
        print(f"\n{attempts} attempts")
        report(replay(json.loads(arguments.table.read_text()), attempts, range(arguments.seeds), arguments.flat))
