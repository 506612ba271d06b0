"""`warpsmith perplexity`: score a text, and compare a model with a reference on it."""

import json
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli.options import Device, GpuMemory, KvCache, Model, Quantize
from warpsmith.errors import FileError

_WINDOW = 512  # as in llama.cpp

# Each figure's label and format.
_ROWS = {
    "tokens": ("Tokens scored", ",d"),
    "perplexity": ("Perplexity", ".4f"),
    "reference_perplexity": ("The reference's perplexity", ".4f"),
    "perplexity_ratio": ("Their ratio", ".4f"),
    "kl_divergence": ("KL divergence, mean", ".6f"),
    "kl_divergence_99": ("KL divergence, 99th percentile", ".6f"),
    "top_token_agreement": ("Top-token agreement", ".2%"),
}


def perplexity(
    model: Model,
    text: Annotated[Path, typer.Argument(help="A text file in UTF-8.")],
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A reference to compare with. --quantize and --kv-cache leave it alone."),
    ] = None,
    context: Annotated[
        int | None, typer.Option(min=4, help=f"The tokens in a window. Default: {_WINDOW}, or the model's most.")
    ] = None,
    device: Device = None,
    quantize: Quantize = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Score a text. With --against, measure what a quantisation loses."""
    content = _read(text)

    from warpsmith.bench.perplexity import score
    from warpsmith.chat.engine import load_engine
    from warpsmith.engine.speculate.options import OFF

    window = context or _WINDOW  # a cache of just that size leaves room for the reference
    engine = load_engine(model, device, context, window, quantize, kv_cache, gpu_memory, OFF, in_command=True)
    reference = None
    if against is not None:
        reference = load_engine(against, device, context, window, None, None, gpu_memory, OFF, in_command=True)
    window = min(engine.context, (reference or engine).context)
    figures = score(engine, reference, content, window).figures()
    if as_json:
        typer.echo(json.dumps({"context": window, **figures}))
        return
    for name, (label, form) in _ROWS.items():
        if name in figures:
            error = f" ± {figures[f'{name}_error']:{form}}" if f"{name}_error" in figures else ""
            typer.echo(f"{label:32}{figures[name]:{form}}{error}")


def _read(path: Path) -> str:
    try:
        content = path.read_text("utf-8-sig")
    except OSError as error:
        raise FileError(f"{str(path)!r:.200} should be a text file: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not text in UTF-8: {error}") from error
    if not content.strip():
        raise FileError(f"{path} is empty; it should have a text to score")
    return content
