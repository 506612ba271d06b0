"""A report as text for a person."""

import io

from rich import box
from rich.console import Console
from rich.table import Table

from warpsmith.bench.report import OURS, Race, Report, Row, Score


def render(report: Report) -> str:
    machine = report.machine
    lines = [
        report.subject,
        f"{machine.device}, {machine.traffic}ing {machine.bytes_a_second / 1e9:,.0f} GB/s",
        "",
        _race_grid(report) if isinstance(report, Race) else _grid(report),
        f"In {report.unit}: medians.",
    ]
    if len(report.contenders) > 1 and not isinstance(report, Race):
        lines[-1] += " Beside each peer, how many times as fast Warpsmith is."
    if any(row.step_over_graph is not None for row in report.rows):
        lines.append("step/graph is the time of a `generate` step over that of its graph, replayed back to back.")
    if offloading := next((row.offloading for row in report.rows if row.offloading), None):
        lines.append(
            "misses are the reads of an expert that went to host memory, and resident is the rate with none. "
            "step/sum is a step's time over its resident time plus its missed bytes at the link's "
            f"{offloading.link_bytes_a_second / 1e9:.1f} GB/s; the aim is at most 1.25."
        )
    if report.memory:
        sizes = {name: f"{size / 1e9:.2f} GB" for name, size in report.memory.items()}
        lines.append("GPU memory: {weights} of weights, {kv_cache} of KV cache, {other} of all else.".format(**sizes))
    return "\n".join([*lines, *report.notes, ""])


def _grid(report: Report) -> str:
    sizes = [_cells(report, row) for row in report.rows]
    order = [report.size, "experts", report.limit_name, OURS, f"of {report.limit_name}", *report.contenders]
    order += "host", "step/graph", "misses", "resident", "step/sum"
    columns = [name for name in dict.fromkeys(order) if any(name in cells for cells in sizes)]
    return _text(columns, sizes + _summary(report))


def _race_grid(race: Race) -> str:
    """A line for each contender, and then one for what each part of the device needs."""
    scores = race.rows[0].scores
    lines = [{"": name, **_race_cells(race, score, scores[race.contenders[0]])} for name, score in scores.items()]
    lines += [{"": f"{part} alone", race.unit: f"{time:,.1f}"} for part, time in (race.needs or {}).items()]
    return _text(list(dict.fromkeys(name for cells in lines for name in cells)), lines)


def _race_cells(race: Race, score: Score, first: Score) -> dict[str, str]:
    cells = {
        race.unit: f"{score.value:,.{2 if score.value < 10 else 1}f}",
        "speed": f"{race.speedup(score.value, first.value):.2f}×",
    }
    if race.operations and race.moved:
        cells["TFLOP/s"] = f"{race.operations / score.value / 1e6:,.4g}"
        cells["GB/s"] = f"{race.moved / score.value / 1e3:,.4g}"
    cells |= {"spread": f"{score.spread:.1%}", "error": f"{score.error:.2e}"}
    return cells if score.peak_bytes is None else cells | {"scratch bytes": f"{score.peak_bytes:,}"}


def _text(columns: list[str], lines: list[dict[str, str]]) -> str:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        table.add_column(name, justify="right" if name else "left")
    for cells in lines:
        table.add_row(*(cells.get(name, "") for name in columns))
    text = io.StringIO()
    Console(file=text, width=1000, color_system=None, markup=False).print(table)  # never cut a number short
    return text.getvalue()


def _cells(report: Report, row: Row) -> dict[str, str]:
    ours = row.scores[OURS].value
    cells = {
        report.size: str(row.size),
        report.limit_name: f"{row.limit:,.1f}",
        f"of {report.limit_name}": f"{report.speedup(ours, row.limit):.0%}",
    }
    for name, score in row.scores.items():
        lead = "" if name == OURS else f" ({report.speedup(ours, score.value):.2f}×)"
        cells[name] = f"{score.value:,.1f}{lead}"
    if row.distinct_experts is not None:
        cells["experts"] = f"{row.distinct_experts:.1f}"
    if row.host_microseconds is not None:
        cells["host"] = f"{row.host_microseconds:.1f}"
    if row.step_over_graph is not None:
        cells["step/graph"] = f"{row.step_over_graph:.3f}×"
    if row.offloading is not None:
        cells["misses"], cells["resident"] = f"{row.offloading.miss_rate:.1%}", f"{row.offloading.resident:,.1f}"
        cells["step/sum"] = f"{row.offloading.step_over_sum:.2f}×"
    return cells


def _summary(report: Report) -> list[dict[str, str]]:
    """The last rows: each contender's largest spread, and its errors and memory if those were measured."""
    spreads, errors, peaks = {}, {}, {}
    for name in report.contenders:
        scores = [row.scores[name] for row in report.rows if name in row.scores]
        spreads[name] = f"{max(score.spread for score in scores):.1%}"
        if found := [score.error for score in scores if score.error is not None]:
            errors[name] = "-".join(dict.fromkeys(f"{error:.4f}" for error in (min(found), max(found))))
        if scores[-1].peak_bytes is not None:
            peaks[name] = "/".join(f"{(score.peak_bytes or 0) / 1e9:.2f}" for score in scores)
    labelled = ("spread", spreads), ("error", errors), ("peak GB", peaks)
    return [{report.size: label, **cells} for label, cells in labelled if cells]
