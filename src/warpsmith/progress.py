"""Progress of long work, on stderr. The command line shows all of it, and a library call only a long batch."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 2.0

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Show the tasks that start inside: as bars on a terminal, and as a line each in a log."""
    token = _display.set(_new_display(redirect_stderr=True))
    try:
        yield
    finally:
        _display.reset(token)


@contextmanager
def task(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """One piece of long work; yields the function that reports how much more of `total` is done."""
    display = _display.get()
    if display is None or not display.console.is_terminal:
        if display is not None:
            display.console.print(description, markup=False, highlight=False)
        yield lambda amount: None
        return
    handle = display.add_task(description, total=total)
    display.start()
    try:
        yield lambda amount: display.advance(handle, amount)
    finally:
        display.remove_task(handle)
        if not display.tasks:
            display.stop()


@contextmanager
def if_long(description: str, total: int, wanted: bool) -> Iterator[Callable[[float], None]]:
    """As `task`, for a library call on several items. A terminal or a notebook gets a bar if it lasts a while."""
    display = _new_display(redirect_stderr=False) if wanted and total > 1 and _display.get() is None else None
    if display is None or not (display.console.is_terminal or display.console.is_jupyter):
        yield lambda amount: None
        return
    handle, timer = display.add_task(description, total=total), threading.Timer(_QUIET_SECONDS, display.start)
    timer.start()
    try:
        yield lambda amount: display.advance(handle, amount)
    finally:
        timer.cancel()
        timer.join()
        display.live.stop()


def _new_display(*, redirect_stderr: bool) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    # Drawing takes the interpreter's lock from the thread that steps the engine, so it is done seldom.
    return Progress(
        *columns,
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=redirect_stderr,
    )
