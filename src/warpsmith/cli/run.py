"""`warpsmith run`: answer one prompt, or hold a chat. Answers alone go to stdout, and reasoning to stderr."""

import io
import os
import stat
import sys
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, TextIO, cast

import typer

from warpsmith.cli.options import Device, GpuMemory, KvCache, Model, Quantize
from warpsmith.errors import ArgumentError, PromptTooLongError

if TYPE_CHECKING:
    from warpsmith.chat import Engine
    from warpsmith.chat.answer import Answer
    from warpsmith.engine.request import Options

_BASE_MODEL_TOKENS = 256  # a base model seldom stops by itself

# A terminal obeys the C0 and C1 control characters, so it is shown them in Python's notation.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling (the defaults are the checkpoint's)")


def run(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(help="It follows any text on stdin. With neither: a chat.")] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help=f"The longest answer. Default: no limit; {_BASE_MODEL_TOKENS} for a base model."),
    ] = None,
    device: Device = None,
    context: Annotated[int | None, typer.Option(help="The most tokens in all. Default: what fits.")] = None,
    quantize: Quantize = None,
    kv_cache: KvCache = None,
    gpu_memory: GpuMemory = None,
    temperature: Annotated[float | None, _sampling("0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens; 0 keeps all.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens up to this probability.")] = None,
    min_p: Annotated[float | None, _sampling("Keep tokens at least this likely relative to the top.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1, discourages repeated tokens.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
) -> None:
    """Answer a prompt, or chat. A model without a chat template continues the text."""
    if prompt is None and not sys.stdin.isatty():
        prompt = _read_stdin()
    elif prompt is not None and _stdin_is_redirected() and (document := _read_stdin()).strip():
        prompt = f"{document}\n\n{prompt}"
    if prompt is not None and not prompt.strip():
        raise ArgumentError("the prompt is empty; give some text, as an argument or on stdin")

    from warpsmith.chat.engine import load_engine
    from warpsmith.engine.request import check_options

    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "seed": seed,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    check_options(cast("Options", given))

    engine = load_engine(model, device, context, None, quantize, kv_cache, gpu_memory, needs_tokenizer=True)
    is_chat_model = engine.chat_model.tokenizer.has_chat_template
    options: dict[str, float | None] = {"max_tokens": None if is_chat_model else _BASE_MODEL_TOKENS}
    options |= engine.checkpoint_sampling
    if given.keys() & {"top_k", "top_p", "min_p"} and not options.get("temperature"):
        options["temperature"] = 1  # a filter would do nothing to a checkpoint that asks for greedy
    session = _Session(engine, cast("Options", options | given))
    try:
        if prompt is None:
            session.chat()
        else:
            session.show(session.ask([{"role": "user", "content": prompt}]), [])
    except BrokenPipeError:
        # The reader has what it wanted. Python flushes stdout once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@dataclass(frozen=True)
class _Session:
    engine: "Engine"
    options: "Options"

    def ask(self, messages: list[dict[str, str]]) -> "Answer":
        model = self.engine.chat_model
        if model.tokenizer.has_chat_template:
            return model.prepare_messages(messages, self.options)
        return model.prepare_text(messages[-1]["content"], self.options, continues=False)

    def show(self, answer: "Answer", said: list[str]) -> None:
        """Print an answer as it comes, and then its speed, which leaves out the time to its first piece.

        `said` keeps what went to stdout, even if this is interrupted.
        """
        start, untimed, aside = time.perf_counter(), 0, False
        try:
            with closing(self.engine.pieces(answer)) as pieces:
                for kind, piece in pieces:
                    if not untimed:
                        start, untimed = time.perf_counter(), answer.tokens
                    if kind == "text":
                        if aside:
                            _note("")
                        said.append(piece)
                        _write(piece)
                    else:
                        _note(piece, end=False)
                    aside = kind != "text"
        finally:
            seconds = time.perf_counter() - start
            if aside:
                _note("")
            _write("\n" if said and not said[-1].endswith("\n") else "")
        tokens = answer.tokens
        speed = f", {(tokens - untimed) / seconds:.1f} tokens a second" if tokens > untimed else ""
        cut = "; cut short by --max-tokens or --context" if answer.ending == "length" else ""
        _note(f"{tokens} token{'s' * (tokens != 1)}{speed}{cut}")

    def chat(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing and a history)

        _note("Ctrl-C stops an answer; Ctrl-D leaves.")
        history: list[dict[str, str]] = []
        while (line := _read_line()) is not None:
            if not line.strip():
                continue
            try:
                messages, answer = self._ask_with_room([*history, {"role": "user", "content": line}])
            except ArgumentError as error:
                _note(str(error))
                continue
            said: list[str] = []
            with suppress(KeyboardInterrupt):
                self.show(answer, said)
            history = [*messages, {"role": "assistant", "content": "".join(said)}]

    def _ask_with_room(self, messages: list[dict[str, str]]) -> tuple[list[dict[str, str]], "Answer"]:
        """Drops the oldest turns until there is room for an answer. Returns the turns that are left, and the answer."""
        quarter = self.engine.context // 4
        max_prompt = self.engine.context - min(self.options["max_tokens"] or quarter, quarter)
        for start in range(0, len(messages) - 1, 2):
            with suppress(PromptTooLongError):
                if (answer := self.ask(messages[start:])).prompt_tokens <= max_prompt:
                    return messages[start:], answer
            if start == 0:
                _note("The context is full, so the oldest turns are left out.")
        return messages[-1:], self.ask(messages[-1:])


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


def _read_line() -> str | None:
    """Returns None at Ctrl-D. Ctrl-C discards what was typed, as in a shell."""
    try:
        if sys.stdout.isatty():
            return input("> ")
        typer.echo("> ", nl=False, err=True)
        return input()
    except (KeyboardInterrupt, EOFError) as error:
        _note("")
        return None if isinstance(error, EOFError) else ""


def _write(text: str) -> None:
    _print(_harmless(text, sys.stdout), sys.stdout)


def _note(text: str, *, end: bool = True) -> None:
    text = _harmless(text, sys.stderr)
    _print((typer.style(text, dim=True) if sys.stderr.isatty() else text) + "\n" * end, sys.stderr)


def _harmless(text: str, stream: TextIO) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROLS) if stream.isatty() else text


def _print(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding), end="", file=stream, flush=True)
