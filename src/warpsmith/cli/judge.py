"""`warpsmith judge` checks a kernel, times it, and compares it with the hardware's limit."""

import ast
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli.options import Device, own_or_shipped
from warpsmith.errors import ArgumentError, WarpsmithError

if TYPE_CHECKING:
    from warpsmith.judge import Verdict
    from warpsmith.judge.problem import Size
    from warpsmith.optimizer.workers.mailbox import Answer

_MAX_SPREAD = 0.25  # an idle machine's spread is a few percent


class SandboxMode(StrEnum):
    AUTO = "auto"
    NONE = "none"


def judge(
    problem: Annotated[Path, typer.Argument(help="An SOL-ExecBench folder, or a KernelBench file.")],
    solution: Annotated[Path, typer.Argument(help="A solution.json, or one .py, .cu or .cpp file.")],
    baseline: Annotated[
        Path | None, typer.Option(metavar="SOLUTION", help="What to beat.", show_default="the reference")
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Set an axis, or a KernelBench file's module-level size. Repeatable."),
    ] = None,
    device: Device = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For each compiler run, and the solution's calls of a workload.")
    ] = 300,
    memory: Annotated[
        float | None,
        typer.Option(metavar="GIB", help="Host memory for the solution.", show_default="half of the machine's"),
    ] = None,
    sandbox: Annotated[
        SandboxMode, typer.Option(help="With none, the solution runs with all your rights.")
    ] = SandboxMode.AUTO,
    as_json: Annotated[bool, typer.Option("--json", help="Print an SOL-ExecBench trace for each workload.")] = False,
) -> None:
    """Check a kernel, time it, and compare it with the hardware's limit."""
    problem, solution, baseline = (
        own_or_shipped(problem),
        own_or_shipped(solution),
        baseline and own_or_shipped(baseline),
    )
    sizes = dict(map(_size, size or ()))
    if memory is not None and not 0 < memory < 2**30:
        raise ArgumentError(f"--memory is {memory:g}; it should be a positive number of GiB")

    from warpsmith.judge import Judge, Limits, load_problem, read_solution
    from warpsmith.judge.solution import BuildError
    from warpsmith.optimizer.workers.mailbox import Mailbox

    if mailbox := Mailbox.find(problem, solution):
        if baseline or sizes:
            raise ArgumentError("inside an optimizer's task, the plan sets the baseline and the sizes; leave them out")
        _print_answer(mailbox.send(problem, read_solution(solution)), as_json)
        return

    limits = Limits(timeout) if memory is None else Limits(timeout, int(memory * 2**30))
    running = Judge(device, limits, sandbox="none" if sandbox is SandboxMode.NONE else "required")
    with running, redirect_stdout(sys.stderr):  # a problem's own code may print
        loaded, candidate = load_problem(problem, sizes), read_solution(solution)
        try:
            verdicts = running.judge(loaded, candidate, read_solution(baseline) if baseline else None)
        except BuildError as error:  # the baseline does not build; keep the compiler's line breaks
            _echo(f"warpsmith: {error}")
            raise typer.Exit(1) from None
    if as_json:
        for verdict in verdicts:
            typer.echo(json.dumps(verdict.to_trace()))
    else:
        _print_table(verdicts, "baseline" if baseline else "reference")
        _print_details(verdicts)
    if not all(verdict.passed for verdict in verdicts):
        raise typer.Exit(1)


def _size(setting: str) -> tuple[str, "Size"]:
    name, _, text = setting.partition("=")
    with suppress(ValueError, SyntaxError, TypeError):
        value = ast.literal_eval(text.strip())
        if type(value) in (int, float):
            return name.strip(), value
        if isinstance(value, tuple | list) and all(type(item) is int for item in value):
            return name.strip(), tuple(value)
    raise ArgumentError(f"--size is {setting!r}; it should be like batch_size=4 or input_shape=64,64")


def _print_answer(answer: "Answer", as_json: bool) -> None:
    """Print the verdict that a running optimizer job gave."""
    if not answer.judged:
        raise WarpsmithError(answer.text)
    _echo("\n".join(map(json.dumps, answer.traces)) if as_json and answer.traces else answer.text)
    if not answer.passed:
        raise typer.Exit(1)


def _print_table(verdicts: Sequence["Verdict"], baseline_title: str) -> None:
    rows = [
        [
            "#",
            "status",
            "time",
            "spread",
            baseline_title,
            "speed-up",
            "of limit",
            "bound by",
            "score",
            "error",
            "workload",
        ]
    ]
    for number, verdict in enumerate(verdicts, 1):
        figures = [""] * 7
        if measured := verdict.performance:
            timing = measured.timing
            figures[:3] = _time(timing.median), f"{timing.spread:.1%}", _time(measured.baseline.median)
            figures[3] = f"{measured.speedup:.2f}×"
            if measured.sol_seconds is not None:
                figures[4:] = (
                    f"{measured.sol_fraction:.1%}",
                    f"{measured.binding_unit}",
                    f"{measured.sol_score:.2f}",
                )
        errors = verdict.correctness
        error = f"{errors.max_absolute_error:.2g}" if errors and not (errors.has_nan or errors.has_inf) else ""
        axes = " ".join(f"{name}={value}" for name, value in verdict.workload["axes"].items())
        rows.append([str(number), verdict.status, *figures, error, axes])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    _echo(f"{verdicts[0].solution} on {verdicts[0].problem}, {verdicts[0].hardware}\n")
    for row in zip(*columns, strict=True):
        _echo("  ".join(cell.ljust(max(map(len, column))) for cell, column in zip(row, columns, strict=True)).rstrip())


def _print_details(verdicts: Sequence["Verdict"]) -> None:
    """Print each distinct reason and note once, with the rows that it applies to."""
    rows: dict[str, list[str]] = {}
    for number, verdict in enumerate(verdicts, 1):
        failure = [] if verdict.passed else [f"{verdict.reason}\n{verdict.log}".rstrip()]
        for text in (*failure, *verdict.notes, *_noise_warnings(verdict)):
            rows.setdefault(text, []).append(f"#{number}")
    for text, numbers in rows.items():
        _echo(f"\n{'' if len(numbers) == len(verdicts) else ' '.join(numbers) + ': '}{text}".replace("\n", "\n  "))


def _noise_warnings(verdict: "Verdict") -> list[str]:
    """Warn if either side's times are noisy. The table shows only the solution's spread."""
    measured = verdict.performance
    if measured and max(measured.timing.spread, measured.baseline.spread) > _MAX_SPREAD:
        return [f"warning: times spread by over {_MAX_SPREAD:.0%}, so the speed-up is unreliable; is the machine busy?"]
    return []


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:.2f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.3f} ms"


def _echo(text: str) -> None:
    """Print untrusted text, without the control characters that could redraw the table."""
    printable = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
    typer.echo("\n".join(line.rstrip() for line in printable.split("\n")))
