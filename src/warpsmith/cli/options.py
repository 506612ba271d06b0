"""The arguments that several commands take."""

import os
from pathlib import Path
from typing import Annotated

import typer

_SHIPPED = Path(__file__).parents[1] / "shipped"  # in a wheel, the repository's problems/ and plans/

Model = Annotated[str, typer.Argument(help="A Hugging Face id, owner/name:QUANT, a folder or a .gguf file.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: the GPU, if any.")]
Context = Annotated[int | None, typer.Option(help="The most tokens in a prompt and its answer. Default: what fits.")]
Quantize = Annotated[
    str | None, typer.Option(metavar="FORMAT", help="Round the weights while loading: Q8_0, IQ4_XS, MXFP4 or FP8.")
]
KvCache = Annotated[
    str | None, typer.Option(metavar="TYPE", help="fp8 halves the KV cache. Default: auto, the model's type.")
]
Speculate = Annotated[
    str,
    typer.Option(metavar="MODE", help="Where drafts come from: auto, off, lookup, mtp or model."),
]
Drafts = Annotated[int | None, typer.Option(metavar="N", help="Drafts in each round, 1 to 7. Default: they adapt.")]
DraftModel = Annotated[
    str | None, typer.Option(metavar="MODEL", help="A smaller model with the same vocabulary, to draft.")
]
GpuMemory = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Take at most this much, such as 16GB. Default: what is free.")
]


def public_name(model: str) -> str:
    """A hub id whole, and of a path only its last part."""
    path = Path(os.path.abspath(os.path.expanduser(model)))  # noqa: PTH100, PTH111 (links keep their own names)
    return path.name if path.exists() else model


def own_or_shipped(path: Path) -> Path:
    """A path such as problems/rms_norm or plans/cpu.md names the installed copy, unless the user has one."""
    shipped = _SHIPPED / path
    if os.path.lexists(path) or path.parts[0] not in ("plans", "problems") or not os.path.lexists(shipped):
        return path
    typer.echo(f"There is no {path} here, so this uses the one that comes with Warpsmith: {shipped}", err=True)
    return shipped
