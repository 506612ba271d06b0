"""Lets threads use one engine in turn."""

import threading
from collections.abc import Callable


class Turns:
    """A first-come, first-served lock, whose waiters may leave once another thread has done their work.

    With a plain lock, a thread that steps in a loop takes it again before any waiter has woken up.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queue: dict[int, None] = {}  # thread ids; the first has the turn

    def run(self, work: Callable[[], object], unless: Callable[[], object] = bool) -> None:
        """Call `work` while no other thread does, or return as soon as `unless()` holds. It must then stay true."""
        thread = threading.get_ident()
        try:
            with self._changed:
                self._queue[thread] = None
                self._changed.wait_for(lambda: next(iter(self._queue)) == thread or unless())
            if not unless():
                work()
        finally:
            with self._changed:
                self._queue.pop(thread, None)
                self._changed.notify_all()
