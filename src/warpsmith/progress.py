"""Progress of long work. A library call stays silent; the command line shows it on stderr."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

_display: ContextVar["Progress | None"] = ContextVar("display", default=None)


@contextmanager
def shown() -> Iterator[None]:
    """Show the tasks that start inside: as bars on a terminal, and as a line each in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    token = _display.set(Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False))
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
