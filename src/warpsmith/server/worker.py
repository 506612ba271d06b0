"""The engine's thread, and the event loop's way to it.

The thread does no work on text, and wakes the loop once a step, however many requests there are. A GPU is by then
running the next step, so the loop's work hides behind it.
"""

import asyncio
import logging
import queue
from collections.abc import Callable
from itertools import zip_longest

from warpsmith.engine.core import EngineCore, StepOutput
from warpsmith.engine.sequence import Logprobs, Sequence
from warpsmith.errors import ArgumentError, DeviceError, NumericalError
from warpsmith.ops.sample import Sampling
from warpsmith.server.request import HttpError

Arrival = tuple[Sequence, int, Logprobs | None]

_TOKENS_AT_ONCE = 64
_SEE_THE_LOG = "the engine failed on this request; the server's log says why"

_log = logging.getLogger(__name__)


class Job:
    """The tokens of one request's sequences, on their way to the event loop that made it."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences = sequences
        self.loop = asyncio.get_running_loop()
        self._arrived: list[Arrival] = []
        self._failure: Exception | None = None
        self._ready = asyncio.Event()

    async def tokens(self) -> list[Arrival]:
        """Waits for the next tokens, and raises any failure after the last. A slow reader holds nobody up."""
        if self._ready.is_set():
            await asyncio.sleep(0)  # others go between the parts of a backlog
        await self._ready.wait()
        tokens = self._arrived[:_TOKENS_AT_ONCE]
        del self._arrived[:_TOKENS_AT_ONCE]
        if self._failure is not None and not tokens:
            raise self._failure
        if self._failure is None and not self._arrived:
            self._ready.clear()
        return tokens

    def deliver(self, output: StepOutput) -> None:
        self._arrived += ((output.sequence, *token) for token in zip_longest(output.token_ids, output.logprobs or ()))
        self._ready.set()

    def fail(self, error: Exception) -> None:
        self._failure = error
        self._ready.set()


class Worker:
    """The loop that steps the engine. `run` takes over its thread, and other threads call the other methods."""

    def __init__(self, core: EngineCore) -> None:
        self.usage = core.stats()  # as of the last step
        self._core = core
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[Sequence, Job] = {}  # oldest first
        self._broken = False

    def submit(self, job: Job, *sequences: Sequence) -> None:
        """Starts these of the job's sequences."""
        self._inbox.put(lambda: self._add(job, *sequences))

    def cancel(self, *sequences: Sequence) -> None:
        """Frees their pages and grammars before the next step. Their tokens must no longer be wanted."""
        self._inbox.put(lambda: self._release(*sequences))

    def close(self) -> None:
        self._inbox.put(None)

    def run(self, on_broken: Callable[[], None]) -> None:
        """Steps until `close`. A lasting fault calls `on_broken`, fails the requests that still come, and is raised."""
        while self._read_inbox():
            try:
                self._step()
            except Exception:
                _log.exception("A step of the engine failed.")
                self._recover()
                if self._broken:
                    on_broken()
        if self._broken:
            raise DeviceError("the engine has failed and does not recover; the log above says why")

    def _read_inbox(self) -> bool:
        """Runs the queued commands, and waits for more while there is no job. Returns False after `close`."""
        while not (self._jobs and self._inbox.empty()):
            self.usage = self._core.stats()
            if (command := self._inbox.get()) is None:
                return False
            command()
        self.usage = self._core.stats()
        return True

    def _add(self, job: Job, *sequences: Sequence) -> None:
        self._jobs |= dict.fromkeys(sequences, job)
        self._core.add(*sequences)

    def _remove(self, *sequences: Sequence) -> None:
        self._core.abandon(*(sequence for sequence in sequences if self._jobs.pop(sequence, None)))

    def _release(self, *sequences: Sequence) -> None:
        self._remove(*sequences)
        for sequence in sequences:
            sequence.constraints = []

    def _step(self) -> None:
        batch = []
        for output in self._core.step():
            job = self._jobs.pop(output.sequence) if output.finish_reason else self._jobs[output.sequence]
            try:
                output.sequence.raise_if_failed()
            except NumericalError as error:
                _log.error("A request failed: %s.", error)
                job.loop.call_soon_threadsafe(job.fail, HttpError(500, str(error)))
            except ArgumentError as error:  # its grammar can go no further
                job.loop.call_soon_threadsafe(job.fail, ArgumentError(str(error)))
            else:
                batch.append((job, output))
        if batch:
            batch[0][0].loop.call_soon_threadsafe(_deliver, batch)

    def _recover(self) -> None:
        """Fails the youngest request, since the steps before it went well. The engine recomputes the others."""
        job = next(reversed(self._jobs.values()))
        self._remove(*job.sequences)
        job.loop.call_soon_threadsafe(job.fail, HttpError(500, _SEE_THE_LOG))
        if not self._jobs and not self._can_step():
            self._broken = True

    def _can_step(self) -> bool:
        """Whether a prompt of one token still runs. A fault on a GPU lasts as long as the process."""
        probe = Sequence([0], prompt_length=1, limit=2, end_tokens=frozenset(), sampling=Sampling())
        try:
            self._core.add(probe)
            self._core.step_until(lambda: probe.finish_reason)
        except Exception:
            self._core.abandon(probe)
            return False
        return True


def _deliver(batch: list[tuple[Job, StepOutput]]) -> None:
    for job, output in batch:
        job.deliver(output)
