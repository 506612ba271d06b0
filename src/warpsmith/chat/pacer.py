"""`Engine.step` hands out one token a completion, however many a round of speculation has given it."""

import threading

from warpsmith.chat.completion import Completion, Outcome
from warpsmith.engine.core import EngineCore


class Pacer:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._open: dict[Completion, None] = {}  # from `add`, and not yet seen to have ended
        self._lock = threading.Lock()  # never held while the engine runs

    def add(self, completion: Completion) -> None:
        completion.sequence.owner = completion
        with self._lock:
            self._open[completion] = None
        self._core.add(completion.sequence)

    def step(self) -> list[Completion]:
        """The engine runs unless every open completion has a token waiting."""
        with self._lock:
            self._open = {completion: None for completion in self._open if completion.finish_reason is None}
            must_run = not (self._open and all(completion.withheld for completion in self._open))
        outputs = [output for output in self._core.step() if output.sequence.owner] if must_run else []
        with self._lock:
            for output in outputs:
                output.sequence.owner.withheld += len(output.token_ids)
            grown = [output.sequence.owner for output in outputs] + [each for each in self._open if each.withheld]
            grown = list(dict.fromkeys(grown))
            for completion in grown:
                completion.withheld = 0 if completion.sequence.failed else completion.withheld - 1
            return grown

    def abort(self, completion: Completion) -> None:
        """Tokens that have not been handed out are dropped."""
        self._core.abort(completion.sequence)
        with self._lock:
            if completion.withheld and completion in self._open:
                completion.settle(Outcome(completion.text, [], len(completion.token_ids), "abort"))
                completion.withheld = 0
