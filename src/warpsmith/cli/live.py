"""The display of a running job: a live table on a terminal, and one line for each event in a log."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from warpsmith.optimizer.report import counted
from warpsmith.optimizer.snapshot import Row, Snapshot

_SPARE_LINES = 5  # for the job's heading, the table's header and the prompt
_NOTES = 3  # the commonest; the report has all


def printable(text: str) -> str:
    """Remove the control characters with which a worker's text could redraw the screen."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


@contextmanager
def watching() -> Iterator[Callable[[Snapshot], None]]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False, redirect_stderr=False)
    last: Snapshot | None = None

    def watch(now: Snapshot) -> None:
        nonlocal last
        for line in _news(last, now, gains=not console.is_terminal):
            console.print(printable(line), soft_wrap=True)
        if console.is_terminal:
            live.start()
            live.update(_screen(now, console.height - _SPARE_LINES), refresh=True)
        last = now

    try:
        yield watch
    finally:
        live.stop()


def print_summary(summary: Mapping[str, Any], folder: Path) -> None:
    rows = []
    for problem in summary["problems"]:
        best = problem["best"] or {}
        figures = best.get("speedup"), best.get("fraction"), best.get("binding_unit")
        rows.append(Row(problem["name"], problem["attempts"], *figures, (), problem["state"]))
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = console.width if console.is_terminal else 200
    console.print(_table(rows))
    notes = Counter(note for problem in summary["problems"] if problem["best"] for note in problem["best"]["notes"])
    for note, count in notes.most_common(_NOTES):
        console.print(f"The judge, of {counted(count, 'winner')}: {printable(note)}", soft_wrap=True)
    for problem in summary["problems"]:
        for warning in (problem["best"] or {}).get("warnings", ()):
            console.print(f"{problem['name']}: {printable(warning)}", soft_wrap=True)
    console.print(
        f"\nGeometric mean {summary['geometric_mean']:.2f}×; {summary['solved']} of {counted(len(rows), 'problem')} "
        f"solved in {counted(summary['attempts'], 'attempt')}. See {folder / 'report.html'}",
        soft_wrap=True,
    )
    if expected := summary.get("model_speedup"):
        console.print(
            f"By their shares, the model should be {expected:.2f}× as fast; ws.apply measures it", soft_wrap=True
        )
    if tuning := summary.get("tuning"):
        console.print(f"{tuning['table']} has tiles for {len(tuning['entries'])} of them", soft_wrap=True)


def _news(last: Snapshot | None, now: Snapshot, *, gains: bool) -> Iterator[str]:
    if last is None and now.attempts:
        yield f"Resuming after {counted(now.attempts, 'attempt')}"
    if gains and (last is None or last.phase != now.phase):
        yield _heading(now)
    yield from (
        f"{source}: {message}"
        for time, source, message in now.events
        if last and (time, source, message) not in last.events
    )
    before = {row.name: row.speedup or 0 for row in (last or now).rows}
    for row in now.rows:
        if gains and row.speedup and row.speedup > before.get(row.name, 0):
            yield f"{_clock(now.seconds)}  attempt {now.attempts:,}: {row.name} {row.speedup:.2f}×"


def _screen(now: Snapshot, lines: int) -> Group:
    rows = now.rows
    if len(rows) > lines:
        rows = tuple(sorted(rows, key=lambda row: (not row.workers, -(row.speedup or 0)))[: max(1, lines)])
    rest = f"and {len(now.rows) - len(rows)} more" if rows is not now.rows else ""
    return Group(Text(_heading(now), "bold", no_wrap=True), _table(rows), Text(rest, "dim"))


def _heading(now: Snapshot) -> str:
    time = _clock(now.seconds) + (f" of {_clock(60 * now.budget.minutes)}" if now.budget.minutes else "")
    attempts = f"{now.attempts:,}" + (f" of {now.budget.attempts:,}" if now.budget.attempts else "")
    return f"{time}  {attempts} attempts  mean {now.speedup:.2f}×  judges: {now.judges}  {now.phase}"


def _table(rows: Sequence[Row]) -> Table:
    numbers = (Column(title, justify="right") for title in ("attempts", "speed-up", "of limit"))
    table = Table(Column("problem", no_wrap=True), *numbers, "bound by", Column(no_wrap=True), box=None, pad_edge=False)
    for row in rows:
        table.add_row(
            row.name,
            f"{row.attempts:,}",
            Text(f"{row.speedup:.2f}×", "green" if row.speedup > 1 else "") if row.speedup else "-",
            f"{row.fraction:.1%}" if row.fraction else "",
            row.binding_unit or "",
            ", ".join(row.workers) or ("" if row.state == "open" else row.state),
        )
    return table


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
