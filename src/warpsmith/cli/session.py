"""A conversation on the terminal. Answers alone go to stdout, and reasoning and notices to stderr."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, TextIO

import typer
from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from warpsmith.chat import Completion, Engine
from warpsmith.chat.batch import Request
from warpsmith.chat.template import Message
from warpsmith.cli.sampling import with_defaults
from warpsmith.errors import ArgumentError, NumericalError, PromptTooLongError

_HELP = """\
Enter        sends the message. A paste is one message, however many lines it has
Alt-Enter    starts a new line
Up, Down     recall earlier messages
Ctrl-C       stops an answer, or discards what is typed
/clear       starts a new conversation
/exit        leaves, as Ctrl-D does
/help        shows this"""
_COMMAND = re.compile(r"/[a-z?]+")  # a message may well begin with a path

# A terminal obeys the C0 and C1 control characters, so it is shown them in Python's notation.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\t\n"}


class Session:
    def __init__(self, engine: Engine, given: dict[str, Any], system: str | None) -> None:
        self._engine, self._has_template = engine, engine.chat_model.tokenizer.has_chat_template
        self._options = with_defaults(engine, given, to_the_end=self._has_template)
        self._system = [] if system is None else [{"role": "system", "content": system}]
        if self._system and not self._has_template:
            raise ArgumentError("--system needs a chat template, and this model has none; put the text in the prompt")

    def answer(self, prompt: str) -> None:
        self._show(self._request([{"role": "user", "content": prompt}]), [])

    def chat(self) -> None:
        _note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        history: list[Message] = []
        for text in _typed_messages():
            match text.strip():
                case "":
                    pass
                case "/exit":
                    return
                case "/help" | "/?":
                    _note(_HELP)
                case "/clear":
                    history = []
                    _note("This is a new conversation.")
                case command if _COMMAND.fullmatch(command):
                    _note(f"{command} is not a command. The commands are /clear, /exit and /help.")
                case _:
                    history = self._reply(history, text)

    def _reply(self, history: list[Message], text: str) -> list[Message]:
        """Returns the history with this exchange, or as it was if the message got no answer."""
        messages, said = history, list[str]()
        try:
            messages, request = self._request_with_room([*history, {"role": "user", "content": text}])
            self._show(request, said)
        except KeyboardInterrupt:
            if not said:
                return history
        except (ArgumentError, NumericalError) as error:
            _note(str(error))
            return history
        return [*messages, {"role": "assistant", "content": "".join(said)}]

    def _request(self, messages: list[Message]) -> Request:
        if self._has_template:
            return self._engine.chat_request([*self._system, *messages], self._options)
        answer = self._engine.chat_model.prepare_text(messages[-1]["content"], self._options, continues=False)
        return Request(Completion(answer.sequence), answer)

    def _request_with_room(self, messages: list[Message]) -> tuple[list[Message], Request]:
        """Drops the oldest turns until there is room for an answer. Returns the turns that are left too."""
        quarter = self._engine.context // 4
        max_prompt = self._engine.context - min(self._options["max_tokens"] or quarter, quarter)
        for start in range(0, len(messages) - 1, 2):
            with suppress(PromptTooLongError):
                if (request := self._request(messages[start:])).sequence.prompt_length <= max_prompt:
                    return messages[start:], request
            if start == 0:
                _note("The context is full, so the oldest turns are left out.")
        return messages[-1:], self._request(messages[-1:])

    def _show(self, request: Request, said: list[str]) -> None:
        """Print an answer as it comes, and then its speed, which leaves out the time to its first piece.

        `said` keeps what went to stdout, even if this is interrupted.
        """
        answer = request.answer
        assert answer is not None
        start, untimed, aside = time.perf_counter(), 0, False
        try:
            with closing(self._engine.pieces(request)) as pieces:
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
        drafts = f", {answer.accepted_tokens} of {answer.drafted_tokens} drafts accepted" * bool(answer.drafted_tokens)
        _note(f"{tokens} token{'s' * (tokens != 1)}{speed}{drafts}{cut}")


def _typed_messages() -> Iterator[str]:
    """Ends at Ctrl-D. Ctrl-C discards what was typed, as in a shell."""
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    output = None if sys.stdout.isatty() else create_output(sys.stderr)
    editor: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output, enable_suspend=True)
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):
                yield editor.prompt()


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
