"""`warpsmith judge` checks a kernel, times it, and compares it with the hardware's limit."""

import ast
import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import redirect_stdout, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from warpsmith.cli.options import Device, own_or_shipped
from warpsmith.errors import ArgumentError, WarpsmithError

if TYPE_CHECKING:
    from warpsmith.judge import Profile, Ratio, Verdict
    from warpsmith.judge.problem import Size
    from warpsmith.optimizer.workers.mailbox import Answer

# Rows are printed as they come, so each column has a fixed width.
_CHECK_COLUMNS = {"#": 2, "status": 19, "error": 7, "workload": 0}
_TIME_COLUMNS = {
    "time": 10,
    "baseline": 10,
    "speed-up": 8,
    "95% interval": 13,
    "finding": 12,
    "of limit": 8,
    "bound by": 11,
    "score": 5,
}


class SandboxMode(StrEnum):
    AUTO = "auto"
    NONE = "none"


class RulesName(StrEnum):
    WARPSMITH = "warpsmith"
    SOL_EXECBENCH = "sol-execbench"


def judge(
    problem: Annotated[
        Path, typer.Argument(help="An SOL-ExecBench, KernelBench, FlashInfer-Bench or GPU MODE problem.")
    ],
    solution: Annotated[Path, typer.Argument(help="A solution.json, or one .py, .cu or .cpp file.")],
    baseline: Annotated[
        Path | None, typer.Option(metavar="SOLUTION", help="What to beat.", show_default="the reference")
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Set an axis, or a KernelBench file's module-level size. Repeatable."),
    ] = None,
    build_only: Annotated[bool, typer.Option("--build-only", help="Compile it, and run nothing.")] = False,
    check_only: Annotated[bool, typer.Option("--check-only", help="Check its outputs, and time nothing.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Show each launch, and say what binds it.")] = False,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="If it passes, run it under compute-sanitizer too.")
    ] = False,
    rules: Annotated[
        RulesName, typer.Option(help="With sol-execbench, check only what NVIDIA's harness checks.")
    ] = RulesName.WARPSMITH,
    trust: Annotated[
        bool, typer.Option("--trust", help="On a GPU, let the solution's own process time it. For your own code.")
    ] = False,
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
    asked = [name for name, given in (("build", build_only), ("check", check_only), ("profile", profile)) if given]
    if len(asked) > 1:
        raise ArgumentError("--build-only, --check-only and --profile exclude each other; give one")
    mode = asked[0] if asked else "judge"
    if profile and (baseline or as_json or trust):
        raise ArgumentError("--profile prints text about one solution; leave out --baseline, --json and --trust")
    if memory is not None and not 0 < memory < 2**30:
        raise ArgumentError(f"--memory is {memory:g}; it should be a positive number of GiB")

    from warpsmith.judge import Judge, Limits, load_problem, read_solution
    from warpsmith.judge.solution import BuildError
    from warpsmith.optimizer.workers.mailbox import Mailbox

    if mailbox := Mailbox.find(problem, solution):
        if baseline or sizes or trust or rules is not RulesName.WARPSMITH:
            raise ArgumentError(
                "inside an optimizer's task, the plan sets the baseline, sizes and rules; leave them out"
            )
        if sanitize:
            raise ArgumentError("inside an optimizer's task, leave out --sanitize: the job runs it on every leader")
        _print_answer(mailbox.send(problem, read_solution(solution), mode), as_json)
        return

    limits = Limits(timeout) if memory is None else Limits(timeout, int(memory * 2**30))
    running = Judge(device, limits, rules=rules.value, sandbox="none" if sandbox is SandboxMode.NONE else "required")
    out = sys.stdout
    with running, redirect_stdout(sys.stderr):  # a problem's own code may print
        if sanitize and running.device.type != "cuda":
            raise ArgumentError(f"--sanitize needs a GPU, and the device is {running.device}")
        loaded, candidate = load_problem(problem, sizes), read_solution(solution)
        rival = read_solution(baseline) if baseline else None
        try:
            if mode == "build":
                _echo(f"{running.build(candidate, loaded).log}\n{candidate.name} builds".lstrip(), out)
                return
            if mode == "profile":
                _echo(running.sheet(), out)
                passed = _print_profiles(running.profiles(loaded, candidate), out)
            else:
                verdicts = running.verdicts(loaded, candidate, rival, timed=mode == "judge", trusted=trust)
                passed = _print_traces(verdicts, out) if as_json else _print_table(verdicts, mode == "judge", out)
            if passed and sanitize:
                passed = _print_sanitized(running.sanitize(loaded, candidate), sys.stderr if as_json else out)
        except BuildError as error:  # keep the compiler's line breaks
            _echo(f"warpsmith: {error}", sys.stderr)
            raise typer.Exit(1) from None
    if not passed:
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


def _print_profiles(profiles: Iterable["Profile"], out: TextIO) -> bool:
    passed = True
    for profile in profiles:
        _echo(f"\n{profile}" if profile.verdict.passed else f"\n{profile}\n{profile.verdict.log}", out)
        passed &= profile.verdict.passed
    return passed


def _print_sanitized(verdict: "Verdict | None", out: TextIO) -> bool:
    if verdict is None:
        raise WarpsmithError("compute-sanitizer could not run here")
    _echo("\ncompute-sanitizer found no fault" if verdict.passed else f"\n{verdict.reason}\n{verdict.log}", out)
    return verdict.passed


def _print_traces(verdicts: Iterable["Verdict"], out: TextIO) -> bool:
    passed = True
    for verdict in verdicts:
        typer.echo(json.dumps(verdict.to_trace()), out)
        passed &= verdict.passed
    return passed


def _print_table(verdicts: Iterable["Verdict"], timed: bool, out: TextIO) -> bool:
    """Print each verdict as it comes, and then what they share. Returns whether all passed."""
    from warpsmith.judge import overall

    first, last = list(_CHECK_COLUMNS.items())[:2], list(_CHECK_COLUMNS.items())[2:]
    columns, seen = dict([*first, *(_TIME_COLUMNS.items() if timed else ()), *last]), list["Verdict"]()

    def row(cells: dict[str, str]) -> None:
        _echo("  ".join(cells.get(title, "").ljust(width) for title, width in columns.items()), out)

    for number, verdict in enumerate(verdicts, 1):
        if number == 1:
            _echo(f"{verdict.solution} on {verdict.problem}, {verdict.hardware}\n", out)
            row({title: title for title in columns})
        row({"#": str(number), **_cells(verdict)})
        seen.append(verdict)
    passed = all(verdict.passed for verdict in seen)
    if timed and passed and len(seen) > 1:
        row({"status": "geometric mean", **_ratio_cells(overall(seen))})
    _print_details(seen, out)
    return passed


def _cells(verdict: "Verdict") -> dict[str, str]:
    from warpsmith.judge.verdict import readable_time

    axes = " ".join(f"{name}={value}" for name, value in verdict.workload["axes"].items())
    cells = {"status": str(verdict.status), "workload": axes}
    if (errors := verdict.correctness) and not (errors.has_nan or errors.has_inf):
        cells["error"] = f"{errors.max_absolute_error:.2g}"
    if measured := verdict.performance:
        cells |= {"time": readable_time(measured.timing.median), "baseline": readable_time(measured.baseline.median)}
        cells |= _ratio_cells(measured.ratio)
        if measured.sol_seconds is not None:
            cells |= {"of limit": f"{measured.sol_fraction:.1%}", "score": f"{measured.sol_score:.2f}"}
            cells["bound by"] = str(measured.binding_unit)
    return cells


def _ratio_cells(ratio: "Ratio") -> dict[str, str]:
    interval = f"{ratio.low:.2f} to {ratio.high:.2f}"
    return {"speed-up": f"{ratio.value:.2f}×", "95% interval": interval, "finding": ratio.finding.value}


def _print_details(verdicts: Sequence["Verdict"], out: TextIO) -> None:
    """Print each distinct reason and note once, with the rows that it applies to."""
    rows: dict[str, list[str]] = {}
    for number, verdict in enumerate(verdicts, 1):
        failure = [] if verdict.passed else [f"{verdict.reason}\n{verdict.log}".rstrip()]
        for text in (*failure, *verdict.notes):
            rows.setdefault(text, []).append(f"#{number}")
    for text, numbers in rows.items():
        prefix = "" if len(numbers) == len(verdicts) else " ".join(numbers) + ": "
        _echo(f"\n{prefix}{text}".replace("\n", "\n  "), out)


def _echo(text: str, out: TextIO | None = None) -> None:
    """Print untrusted text, without the control characters that could redraw the table."""
    printable = "".join(letter if letter.isprintable() or letter in "\n\t" else "?" for letter in text)
    typer.echo("\n".join(line.rstrip() for line in printable.split("\n")), out)
