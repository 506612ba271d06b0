"""The engine's thread, and the event loop's way to it.

The thread does no work on text, and wakes the loop once a step, however many requests there are. A GPU is by then
running the next step, so the loop's work hides behind it.
"""

import asyncio
import logging
import queue
from collections.abc import Callable
from typing import NamedTuple

from warpsmith.chat import Completion, Engine
from warpsmith.engine.request import Options
from warpsmith.errors import DeviceError, NumericalError
from warpsmith.server.request import HttpError

_TOKENS_AT_ONCE = 64
_SEE_THE_LOG = "the engine failed on this request; the server's log says why"

_log = logging.getLogger(__name__)


class Token(NamedTuple):
    id: int
    logprobs: tuple[float, list[tuple[int, float]]] | None = None
    finish_reason: str | None = None
    cached_tokens: int = 0  # of the prompt


class Job:
    """One request's tokens, on their way to the event loop that made it."""

    def __init__(self, prompt: list[int], options: Options) -> None:
        self.prompt, self.options = prompt, options
        self.loop = asyncio.get_running_loop()
        self.completion: Completion | None = None  # only the engine's thread touches it
        self._arrived: list[Token] = []
        self._failure: str | None = None
        self._ready = asyncio.Event()

    async def tokens(self) -> list[Token]:
        """The next of those that have come, and after the last any failure. A slow reader holds nobody up."""
        if self._ready.is_set():
            await asyncio.sleep(0)  # others go between the parts of a backlog
        await self._ready.wait()
        tokens = self._arrived[:_TOKENS_AT_ONCE]
        del self._arrived[:_TOKENS_AT_ONCE]
        if self._failure is not None and not tokens:
            raise HttpError(500, self._failure)
        if self._failure is None and not self._arrived:
            self._ready.clear()
        return tokens

    def deliver(self, token: Token) -> None:
        self._arrived.append(token)
        self._ready.set()

    def fail(self, message: str) -> None:
        self._failure = message
        self._ready.set()


class Worker:
    """`run` takes over the thread that calls it. The other public methods are for any other thread."""

    def __init__(self, engine: Engine) -> None:
        self.usage = engine.core.stats()  # as of the last step
        self._engine = engine
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[Completion, Job] = {}  # oldest first
        self._broken = False

    def submit(self, job: Job) -> None:
        self._inbox.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        """Free its pages before the next step. A job that has ended is left as it is."""
        self._inbox.put(lambda: self._remove(job))

    def close(self) -> None:
        self._inbox.put(None)

    def run(self, on_broken: Callable[[], None]) -> None:
        """Until `close`. If the engine breaks for good it says so at once, fails what still comes, and then raises."""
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
        """Waits while there is nothing to step."""
        while not (self._jobs and self._inbox.empty()):
            self.usage = self._engine.core.stats()
            if (command := self._inbox.get()) is None:
                return False
            command()
        self.usage = self._engine.core.stats()
        return True

    def _add(self, job: Job) -> None:
        try:
            job.completion = self._engine.add(job.prompt, **job.options)
        except Exception:
            _log.exception("The engine refused a request that had passed its checks.")
            job.loop.call_soon_threadsafe(job.fail, _SEE_THE_LOG)
        else:
            self._jobs[job.completion] = job

    def _remove(self, job: Job) -> None:
        if job.completion is not None and job.completion in self._jobs:
            del self._jobs[job.completion]
            self._engine.abort(job.completion)

    def _step(self) -> None:
        batch = []
        for completion in self._engine.step():
            if completion.finish_reason == "error":
                self._fail(completion)
                continue
            sequence, reason = completion.sequence, completion.finish_reason  # the public lists are whole copies
            index = len(sequence.tokens) - sequence.prompt_length - 1
            logprobs = None if sequence.top_logprobs is None else sequence.logprobs[index]
            token = Token(sequence.tokens[-1], logprobs, reason, completion.sequence.cached_tokens)
            batch.append((self._jobs.pop(completion) if reason else self._jobs[completion], token))
        if batch:
            batch[0][0].loop.call_soon_threadsafe(_deliver, batch)

    def _fail(self, completion: Completion) -> None:
        job = self._jobs.pop(completion)
        try:
            completion.sequence.raise_if_failed()
        except NumericalError as error:
            _log.error("A request failed: %s.", error)
            job.loop.call_soon_threadsafe(job.fail, str(error))

    def _recover(self) -> None:
        """Blame the youngest request, since the steps before it went well. The engine recomputes the others."""
        job = next(reversed(self._jobs.values()))
        self._remove(job)
        job.loop.call_soon_threadsafe(job.fail, _SEE_THE_LOG)
        if not self._jobs:
            try:
                self._engine.generate([[0]], max_tokens=1)
            except NumericalError:  # the device works
                pass
            except Exception:  # a fault on a GPU lasts as long as the process
                self._broken = True


def _deliver(batch: list[tuple[Job, Token]]) -> None:
    for job, token in batch:
        job.deliver(token)
