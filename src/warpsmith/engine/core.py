"""The engine on token ids: `add`, `step` and `abort`, for any number of threads."""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch

from warpsmith.engine.runner import Runner
from warpsmith.engine.scheduler import Scheduler
from warpsmith.engine.sequence import FinishReason, Logprobs, Sequence
from warpsmith.engine.table import PendingStep
from warpsmith.engine.turns import Turns
from warpsmith.errors import ArgumentError
from warpsmith.ops.draft import Outcome
from warpsmith.ops.sample import NO_TOKEN, Sampling


class StepOutput(NamedTuple):
    """What one step gave one sequence. One that failed has the reason "error"."""

    sequence: Sequence
    token_ids: list[int]
    logprobs: list[Logprobs] | None
    finish_reason: FinishReason | None


class Stats(NamedTuple):
    running: int
    waiting: int
    pages_in_use: int  # by requests; those that only keep a prefix count as free
    pages: int


class EngineCore:
    """Only the thread that has the turn touches the scheduler and the runner, and always on the same CUDA stream.
    Others leave word in a queue, as does a finalizer, which the garbage collector may run in the middle of a step."""

    def __init__(self, runner: Runner, scheduler: Scheduler, context: int) -> None:
        self.runner, self.scheduler = runner, scheduler
        self.context = context  # the most tokens that a prompt and its answer may have together
        self.spec = runner.decoder.spec
        self._live: dict[Sequence, None] = {}  # oldest first
        self._pending: PendingStep | None = None  # launched ahead, so that a GPU never waits for the host
        self._turns = Turns()
        self._stream = torch.cuda.current_stream(runner.device) if runner.device.type == "cuda" else None
        self._arrived: deque[Sequence] = deque()
        self._abandoned: deque[Sequence] = deque()

    def add(self, *sequences: Sequence) -> None:
        """Queues `sequences` together. It never waits."""
        self._arrived.extend(sequences)

    def step(self) -> list[StepOutput]:
        """Runs one step. If it is interrupted or fails, every request stays valid and later steps go on with it."""
        outputs: list[StepOutput] = []
        self._in_turn(lambda: outputs.extend(self._step()))
        return outputs

    def abort(self, sequence: Sequence) -> None:
        """Ends a request and frees its pages. One that has ended already is left as it is."""

        def abort() -> None:
            if not (sequence.finish_reason or sequence in self._live):
                raise ArgumentError("completion is another engine's; it should come from this engine's add")
            self._abort(sequence)

        self._in_turn(abort)

    def abandon(self, *sequences: Sequence) -> None:
        """Aborts `sequences` before the next step. It never waits, so a finalizer may call it."""
        self._abandoned.extend(sequences)

    def step_until(self, done: Callable[[], object]) -> None:
        """Steps, or lets other threads do so, until `done()`, which must then stay true."""
        while not done():
            self._in_turn(self._step, unless=done)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """What follows each token: float32 [len(tokens), vocabulary], on the CPU."""
        logits = torch.empty(len(tokens), self.spec.vocabulary, dtype=torch.float32, device="cpu")
        self._in_turn(partial(self._fill_logits, tokens, logits))
        return logits

    def stats(self) -> Stats:
        stats: list[Stats] = []

        def count() -> None:
            scheduler, pool = self.scheduler, self.scheduler.cache.pool
            stats.append(Stats(len(scheduler.running), len(scheduler.waiting), pool.size - pool.free, pool.size))

        self._in_turn(count)
        return stats[0]

    def warm_up(self) -> None:
        """After this, no request compiles or captures anything."""
        try:
            self._in_turn(self.runner.warm_up)
        finally:
            self.reset_cache()

    def reset_cache(self) -> None:
        """Forgets every cached token. Requests that are under way are recomputed."""
        self._in_turn(self._restart)

    # ---- Taking turns

    def _in_turn(self, work: Callable[[], object], unless: Callable[[], object] = bool) -> None:
        def run() -> None:
            with torch.cuda.stream(self._stream) if self._stream else nullcontext(), torch.inference_mode():
                self._read_queues()
                work()

        self._turns.run(run, unless)

    def _read_queues(self) -> None:
        """An entry is removed only once it is dealt with, so that an interrupt loses none."""
        try:
            while self._arrived:
                if (sequence := self._arrived[0]) not in self._live and not sequence.finish_reason:
                    self._live[sequence] = self.scheduler.waiting[sequence] = None
                self._arrived.popleft()
            while self._abandoned:
                self._abort(self._abandoned[0])
                self._abandoned.popleft()
        except BaseException:
            self._restart()
            raise

    # ---- With the turn

    def _step(self) -> list[StepOutput]:
        try:
            current, self._pending = self._pending, None
            if current is None or _is_stale(current):
                current = self._launch(ahead=False)
            if current is None:
                return []
            if self.scheduler.config.overlap:
                self._pending = self._launch(ahead=True)
            return self._accept(current)
        except BaseException:
            self._restart()
            raise

    def _launch(self, ahead: bool) -> PendingStep | None:
        if (step := self.scheduler.schedule(ahead)) is None:
            return None
        pending = self.runner.run(step)
        self.scheduler.commit(step)
        return pending

    def _accept(self, pending: PendingStep) -> list[StepOutput]:
        outputs = []
        for sequence, outcome, logprobs in pending.result():
            if sequence.finish_reason is not None:  # it ended after this step was launched
                continue
            if pending.round is not None:
                self.scheduler.settle(sequence, pending.round, outcome)
            outputs.append(_extend(sequence, outcome, logprobs))
            if sequence.finish_reason and not sequence.failed:
                self._retire(sequence)
        if any(output.sequence.failed for output in outputs):
            self._restart()  # a NaN spreads to earlier tokens of its tile, whose pages others may have taken
        return outputs

    def _abort(self, sequence: Sequence) -> None:
        sequence.aborted = True
        if sequence in self._live:
            self._retire(sequence)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        del self._live[sequence]

    def _restart(self) -> None:
        """Trusts nothing but each request's tokens, since an interrupt can land between any two lines."""
        self._pending = None
        self._live = {sequence: None for sequence in self._live if not sequence.finish_reason}
        self.scheduler.restart(self._live)
        self.runner.table.clear()

    def _fill_logits(self, tokens: list[int], logits: torch.Tensor) -> None:
        cache, sequence = self.scheduler.cache, Sequence(tokens, len(tokens), len(tokens), frozenset(), Sampling())
        try:
            if not cache.can_admit(sequence, self.scheduler.running, [], reuse=False):
                self._restart()
            cache.admit(sequence, reuse=False)
            running, row = [*self.scheduler.running, sequence], 0
            while sequence.missing:
                length = min(self.scheduler.config.token_budget, cache.max_chunk(sequence, running, []))
                for part in self.runner.logits((sequence, cache.allocate(sequence, length))):
                    logits[row : row + len(part)] = part
                    row += len(part)
                cache.commit(sequence, prefilled=False)
            sequence.cached = 0  # nobody has checked that these are finite, so no other prompt may reuse them
            cache.free(sequence)
        except BaseException:
            self._restart()
            raise


def _extend(sequence: Sequence, outcome: Outcome, logprobs: list[Logprobs] | None) -> StepOutput:
    """Appends a step's tokens, up to where the sequence ends."""
    kept: list[int] = []
    for index, token in enumerate(outcome.tokens):
        if token == NO_TOKEN:
            sequence.failed = True
        else:
            is_draft = index + 1 < len(outcome.tokens)  # the last token stands for the drafts that were rejected
            drafted = 1 if is_draft else outcome.drafted - index
            sequence.append(token, None if logprobs is None else logprobs[index], drafted, is_draft)
            kept.append(token)
        if sequence.finish_reason:
            break
    return StepOutput(sequence, kept, logprobs and logprobs[: len(kept)], sequence.finish_reason)


def _is_stale(pending: PendingStep) -> bool:
    """Whether all that it samples for have ended since its launch, so that nobody waits for it."""
    return bool(pending.sequences) and all(sequence.finish_reason for sequence in pending.sequences)
