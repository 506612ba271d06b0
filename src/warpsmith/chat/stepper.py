"""Steps the engine for coroutines, on a thread of its own, so that their event loop never waits for a step."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress

from warpsmith.engine.core import EngineCore


class Stepper:
    """One thread serves every coroutine, so however many there are, their requests share each step."""

    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._thread = ThreadPoolExecutor(1, "warpsmith-steps")
        self._waiting: dict[Future[None], Callable[[], bool]] = {}

    async def step_until(self, done: Callable[[], bool]) -> None:
        """As `EngineCore.step_until`. `done` is called on the other thread."""
        future: Future[None] = Future()
        self._waiting[future] = done
        self._thread.submit(self._serve)
        await asyncio.wrap_future(future)

    def _serve(self) -> None:
        while self._waiting:
            failure = None
            try:
                self._core.step_until(self._due)
            except BaseException as error:  # nobody can tell whose request caused it
                failure = error
            for future in list(self._waiting) if failure else self._due():
                del self._waiting[future]
                with suppress(InvalidStateError):  # its coroutine has been cancelled
                    if failure:
                        future.set_exception(failure)
                    else:
                        future.set_result(None)

    def _due(self) -> list[Future[None]]:
        return [future for future, done in self._waiting.copy().items() if future.cancelled() or done()]
