"""Stand-ins for the job's side of a worker's turn."""

import threading
from contextlib import suppress
from pathlib import Path

from warpsmith.judge import Status
from warpsmith.optimizer.task import Attempt, Lesson, Outcome, Task, TurnOver

PROBLEMS = Path(__file__).parents[3] / "problems"
KEY = "sk-test-4b1d9c0e7a"


def task(**fields):
    return Task(**{"name": "rms_norm", "problem": PROBLEMS / "rms_norm", "device": "cpu"} | fields)


def lesson(**fields):
    said = {"problem": "norm", "reference": "def run(x): ...", "binding_unit": "memory", "speedup": 2, "knobs": {}}
    return Lesson(**said | {"file": "won.cpp", "source": "// The winner.", "note": "Tiles paid."} | fields)


def passing(speedup=1.5, **fields):
    return Outcome(status=Status.PASSED, seconds=1e-4 / speedup, speedup=speedup, **fields)


def failing(log="error: it is wrong"):
    return Outcome(status=Status.COMPILE_ERROR, reason="it does not build", log=log)


class Coordinator:
    """Scores proposals with a function, and keeps them as a ledger would."""

    def __init__(self, score=lambda proposal: passing()):
        self.score, self.history, self.stop = score, [], threading.Event()

    @property
    def proposals(self):
        return [attempt.proposal for attempt in self.history]

    @property
    def sources(self):
        return [proposal.solution.sources[0].content for proposal in self.proposals]

    def turn(self, worker, **fields):
        given, before = task(history=tuple(self.history), **fields), len(self.history)

        def submit(proposal):
            if len(self.history) - before >= given.attempts:
                raise TurnOver
            self.history.append(Attempt(len(self.history), "worker", "first", proposal, self.score(proposal)))
            return self.history[-1].outcome

        with suppress(TurnOver):
            worker.work(given, submit, self.stop)
        return self
