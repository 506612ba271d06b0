"""Arguments and printing only. Each command imports PyTorch for itself, so that `--help` is instant."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from warpsmith import progress
from warpsmith.cli import batch, bench, doctor, judge, optimize, perplexity, run, serve
from warpsmith.errors import ArgumentError, FileError, WarpsmithError
from warpsmith.version import VERSION

FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130  # as a shell reports Ctrl-C

# Click's UsageError, which Typer does not export. Some versions use Click, and some a private copy of it.
_UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(run.run)
app.command()(serve.serve)
app.command()(batch.batch)
app.command()(perplexity.perplexity)
app.command()(judge.judge)
app.command()(optimize.optimize)
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"warpsmith {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Mixture-of-experts language models on one GPU, at the limit of its memory system."""
    # OpenMP reads this as PyTorch loads. Its default is to spin for milliseconds, which halves a busy CPU's speed.
    runs_a_model = context.invoked_subcommand in ("run", "serve", "batch", "perplexity")
    if runs_a_model and "torch" not in sys.modules and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Only a bug ends in a traceback."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with progress.shown():
            code = typer.main.get_command(app).main(arguments or ["--help"], "warpsmith", standalone_mode=False)
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "warpsmith"
        return _fail(f"{error.format_message().rstrip('.')}. See '{command} --help'.", BAD_INPUT)
    except (ArgumentError, FileError) as error:
        return _fail(str(error), BAD_INPUT)
    except WarpsmithError as error:
        return _fail(str(error), FAILED)
    except (KeyboardInterrupt, typer.Abort):
        code = INTERRUPTED
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        return _fail(f"out of memory. {error}", FAILED)
    return _fail("interrupted", code) if code == INTERRUPTED else code or 0


def _is_out_of_memory(error: Exception) -> bool:
    """By its words, since PyTorch has a class for only one of the ways in which an allocation fails."""
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def _fail(message: str, code: int) -> int:
    typer.echo(f"warpsmith: {' '.join(message.split())}", err=True)
    return code
