"""An answer's tokens as text, with its reasoning told apart in one way for every family."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.chat import Message
from warpsmith.dialects import Chat, Dialect, dialect_of

_OPENING, _CLOSING = "<think>\n", "\n</think>\n\n"  # as Qwen3 writes them
_REASONING = re.compile(rf"\A{_OPENING}.*?({_CLOSING}|\Z)", re.DOTALL)


@dataclass(frozen=True)
class Transcript:
    tokenizer: Tokenizer
    dialect: Dialect | None = None  # None leaves the text as it is
    prompt: str = ""  # which may have opened the reasoning

    def pieces(self, tokens: Iterable[int]) -> Iterator[tuple[str, bool]]:
        """The text as it is settled, and whether each piece of it is said to the user."""
        return self._read(self._texts(tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return _tagged(self.pieces(tokens))

    def decode(self, tokens: list[int]) -> str:
        return "".join(_tagged(self._read([self.tokenizer.decode(tokens)])))

    def _texts(self, tokens: Iterable[int]) -> Iterator[str]:
        stream = self.tokenizer.stream()
        yield from map(stream.push, tokens)
        yield stream.flush()

    def _read(self, texts: Iterable[str]) -> Iterator[tuple[str, bool]]:
        if self.dialect is None:
            yield from ((text, True) for text in texts if text)
            return
        reader = self.dialect.start(self.prompt, Chat([])).reader
        for text in texts:
            yield from ((piece.text, piece.kind == "text") for piece in reader.feed(text))
        yield from ((piece.text, piece.kind == "text") for piece in reader.feed("", last=True))


def begin_answer(tokenizer: Tokenizer, messages: Sequence[Message]) -> tuple[list[int], Transcript]:
    """A conversation's prompt, and how to read the answer to it."""
    dialect = dialect_of(tokenizer.template_source)
    if not dialect.thinks:
        return tokenizer.chat(messages), Transcript(tokenizer)
    if "</think>" not in dialect.markers and isinstance(messages, list | tuple):  # else the template deals with them
        messages = [_without_reasoning(message) for message in messages]
    prompt = tokenizer.render(messages)
    marked = replace(tokenizer, shown=frozenset(dialect.markers))
    return tokenizer.encode_chat(prompt), Transcript(marked, dialect, prompt)


def _tagged(pieces: Iterable[tuple[str, bool]]) -> Iterator[str]:
    was_said = True
    for text, is_said in pieces:
        yield text if is_said == was_said else (_CLOSING if is_said else _OPENING) + text
        was_said = is_said


def _without_reasoning(message: Message) -> Message:
    """So that an answer's text can go back into the conversation. One that is malformed is left for the checks."""
    if isinstance(message, Mapping) and message.get("role") == "assistant" and isinstance(message.get("content"), str):
        return {**message, "content": _REASONING.sub("", message["content"])}
    return message
