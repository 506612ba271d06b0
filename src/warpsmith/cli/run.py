"""`warpsmith run`: answer one prompt, or hold a chat."""

import io
import os
import stat
import sys
from typing import Annotated

import typer

from warpsmith.cli import sampling
from warpsmith.cli.options import Context, Device, DraftModel, Drafts, GpuMemory, KvCache, Model, Quantize, Speculate
from warpsmith.errors import ArgumentError


def run(
    command: typer.Context,
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="It follows any text on stdin. With neither: a chat.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: sampling.MaxTokens = None,
    device: Device = None,
    context: Context = None,
    quantize: Quantize = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    speculate: Speculate = "auto",
    drafts: Drafts = None,
    draft_model: DraftModel = None,
    temperature: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
    seed: sampling.Seed = None,
) -> None:
    """Answer a prompt, or chat. A model without a chat template continues the text."""
    if prompt is None and not sys.stdin.isatty():
        prompt = _read_stdin()
    elif prompt is not None and _stdin_is_redirected() and (document := _read_stdin()).strip():
        prompt = f"{document}\n\n{prompt}"
    if prompt is not None and not prompt.strip():
        raise ArgumentError("the prompt is empty; give some text, as an argument or on stdin")

    from warpsmith.chat.engine import load_engine
    from warpsmith.cli.session import Session
    from warpsmith.engine.speculate.options import check_speculation

    given = sampling.given_to(command)
    speculation = check_speculation(speculate, drafts, draft_model)
    engine = load_engine(model, device, context, None, quantize, kv_cache, gpu_memory, speculation, in_command=True)
    session = Session(engine, given, system)
    try:
        if prompt is None:
            session.chat()
        else:
            session.answer(prompt)
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes stdout once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _stdin_is_redirected() -> bool:
    """Whether stdin is a pipe or a file. What else a service or a remote shell leaves there may never end."""
    try:
        mode = os.fstat(sys.stdin.fileno()).st_mode
    except (OSError, AttributeError):  # it is closed
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode)


def _read_stdin() -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), "utf-8-sig").read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"stdin is not text in UTF-8: {error}") from error
