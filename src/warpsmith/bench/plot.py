"""Reports as a picture: a row for each, with its figures and their share of the limit, or with a bar a contender."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from warpsmith.bench.report import OURS, Race, Report
from warpsmith.errors import FileError


def check_destination(path: Path) -> None:
    """Refuse a path that `save` would fail on, before the benchmark has spent its time."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise FileError(f"the plot {path} should end in an image type, such as .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise FileError(f"the plot {path} cannot be written: there is no folder {path.parent}")


def save(reports: Sequence[Report], path: Path) -> None:
    figure = Figure(figsize=(11, 4.2 * len(reports)), dpi=150, layout="constrained")
    for report, strip in zip(reports, figure.subfigures(len(reports), squeeze=False).flat, strict=True):
        machine = report.machine
        strip.suptitle(f"{report.subject}\n{machine.device}, {machine.bytes_a_second / 1e9:,.0f} GB/s")
        if isinstance(report, Race):
            _draw_race(report, strip.subplots())
        else:
            _draw(report, *strip.subplots(1, 2))
    try:
        figure.savefig(path)
    except OSError as error:
        raise FileError(f"the plot {path} cannot be written: {error.strerror}") from error


def _draw_race(race: Race, axes: Axes) -> None:
    row = race.rows[0]
    bars = {name: (score.value, "C0" if name.startswith(OURS) else "C1") for name, score in row.scores.items()}
    bars |= {f"{part} alone": (time, "0.7") for part, time in (race.needs or {}).items()}
    values, colors = zip(*bars.values(), strict=True)
    axes.bar_label(axes.barh(list(bars), values, color=colors), fmt="{:,.1f}", padding=3)
    axes.axvline(row.limit, linestyle="--", color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel(race.unit)
    axes.spines[["top", "right"]].set_visible(False)


def _draw(report: Report, figures: Axes, shares: Axes) -> None:
    sizes = [row.size for row in report.rows]
    limits = [row.limit for row in report.rows]
    figures.plot(sizes, limits, "_--", color="black", linewidth=1, label=report.limit_name)
    shares.axhline(1, linestyle="--", color="black", linewidth=1)
    for name in report.contenders:
        rows = [row for row in report.rows if name in row.scores]
        at, width = [row.size for row in rows], 2.5 if name == OURS else 1.5
        figures.plot(at, [row.scores[name].value for row in rows], "o-", linewidth=width, label=name)
        reached = [report.speedup(row.scores[name].value, row.limit) for row in rows]
        shares.plot(at, reached, "o-", linewidth=width)

    for axes in (figures, shares):
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, [str(size) for size in sizes])
        axes.set_xlabel(report.size)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figures.set(yscale="log", ylabel=report.unit)
    figures.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    figures.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    figures.yaxis.set_minor_formatter(NullFormatter())
    figures.legend(frameon=False)
    shares.set(ylabel=f"share of the {report.limit_name}", ylim=(0, max(1.05, shares.get_ylim()[1])))
    shares.yaxis.set_major_formatter(PercentFormatter(1))
