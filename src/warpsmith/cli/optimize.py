"""`warpsmith optimize`: make kernels faster unattended, as one Markdown file says."""

import functools
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli.options import own_or_shipped
from warpsmith.errors import ArgumentError, WarpsmithError


def optimize(
    plan: Annotated[
        Path | None, typer.Argument(help="Settings, then the rules for the workers. Default: PLAN.md.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="For the ledger and the results. A job there is resumed. Default with --tune: tuning."
        ),
    ] = None,
    init: Annotated[
        bool, typer.Option("--init", help="Write the plan, and an example if there is no problem.")
    ] = False,
    reference: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="With --init: what your kernel should compute.")
    ] = None,
    kernel: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With --init: your kernel, which becomes the baseline.")
    ] = None,
    check: Annotated[bool, typer.Option("--check", help="Try each worker and the judge once, and stop.")] = False,
    export: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write a task for each problem, to be solved elsewhere, and stop."),
    ] = None,
    hand_in: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Judge the solutions in exported tasks, and stop.")
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Tune Warpsmith's own kernels for this GPU, by the plan that it ships.")
    ] = False,
    model: Annotated[
        list[str] | None,
        typer.Option("--model", metavar="MODEL", help="With --tune: for this model's shapes and formats. Repeatable."),
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="With --model: the format that you load it in.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="With --tune: cuda:N. Default: every GPU.")] = None,
) -> None:
    """Set a planner and its workers to make kernels faster."""
    if (reference or kernel) and not init:
        raise ArgumentError("--reference and --kernel go with --init")
    if sum(map(bool, (init, check, export, hand_in))) > 1:
        raise ArgumentError("--init, --check, --export and --hand-in are separate steps; give one")
    if (model or quantize or device) and not tune:
        raise ArgumentError("--model, --quantize and --device go with --tune; a plan has settings of its own")
    if tune and (reference or kernel or check or export or hand_in or (plan and not init)):
        raise ArgumentError(
            "--tune brings its own plan; `--tune --init` writes a copy to edit, check and run like any other"
        )
    from warpsmith.optimizer.autotune.options import TuneOptions
    from warpsmith.optimizer.scaffold import write_plan

    plan = plan or Path("PLAN.md")
    if init:
        _announce(
            TuneOptions(model or [], quantize, device).write(plan) if tune else write_plan(plan, reference, kernel)
        )
    elif check:
        _check(own_or_shipped(plan))
    elif tune:
        out = out or Path("tuning")
        _run(TuneOptions(model or [], quantize, device).plan_in(out), out)
    elif out and export:
        _export(own_or_shipped(plan), out, export)
    elif out:
        _run(own_or_shipped(plan), out, hand_in)
    else:
        raise ArgumentError("--out is missing; it should name a folder for the results")


def _announce(written: list[Path]) -> None:
    for path in written:
        typer.echo(f"Wrote {path}")
    plan = shlex.quote(str(written[0]))
    typer.echo(f"\nwarpsmith optimize {plan} --check\nwarpsmith optimize {plan} --out results")


def _check(plan: Path) -> None:
    from warpsmith.cli.live import printable
    from warpsmith.optimizer.check import check
    from warpsmith.optimizer.plan import read_plan

    failed = []
    for subject, good, text in check(read_plan(plan)):
        typer.echo(f"{'ok' if good else 'FAILED':7}{subject}: " + "\n       ".join(map(printable, text.splitlines())))
        failed += [] if good else [subject]
    if failed:
        raise WarpsmithError(f"the check failed for {', '.join(dict.fromkeys(failed))}")


def _export(plan: Path, out: Path, tasks: Path) -> None:
    from warpsmith.cli.live import watching
    from warpsmith.optimizer.job import Job
    from warpsmith.optimizer.offline import export

    with redirect_stdout(sys.stderr), watching() as watch:
        Job(plan, out, watch, errand=functools.partial(export, tasks)).run()
    command = shlex.join(["warpsmith", "optimize", str(plan), "--out", str(out), "--hand-in", str(tasks)])
    typer.echo(f"Each folder in {tasks} has a TASK.md. When they hold solutions:\n\n{command}")


def _run(plan: Path, out: Path, tasks: Path | None = None) -> None:
    from warpsmith.cli.live import print_summary, watching
    from warpsmith.optimizer.job import Job
    from warpsmith.optimizer.offline import exported_tasks, hand_in

    errand = functools.partial(hand_in, exported_tasks(tasks)) if tasks else None
    with redirect_stdout(sys.stderr), watching() as watch:  # a problem's own code may print
        summary = Job(plan, out, watch, errand=errand, untrusted=bool(tasks)).run()
    print_summary(summary, out)
    if not summary["solved"]:
        raise WarpsmithError(f"no solution passed in {summary['attempts']} attempts; {out / 'report.html'} says why")
