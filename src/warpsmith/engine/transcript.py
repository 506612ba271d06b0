"""An answer's tokens as text, with its reasoning told apart in one way for every family."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warpsmith.checkpoint import Tokenizer
from warpsmith.dialects import Chat, Dialect

OPENING, CLOSING = "<think>\n", "\n</think>\n\n"  # as Qwen3 writes them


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


def _tagged(pieces: Iterable[tuple[str, bool]]) -> Iterator[str]:
    was_said = True
    for text, is_said in pieces:
        yield text if is_said == was_said else (CLOSING if is_said else OPENING) + text
        was_said = is_said
