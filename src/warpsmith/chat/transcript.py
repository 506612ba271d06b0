"""An answer's tokens as text, with its reasoning told apart in one way for every family."""

import codecs
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warpsmith.chat.formats import Chat, ChatFormat, Piece
from warpsmith.checkpoint import Tokenizer

OPENING, CLOSING = "<think>\n", "\n</think>\n\n"  # as Qwen3 writes them


def control_tokens(tokenizer: Tokenizer, markers: Iterable[str]) -> dict[int, str]:
    """The markers that the vocabulary has as tokens, by id."""
    return {
        token: marker
        for marker in markers
        for token in tokenizer.encode(marker, special=False)
        if tokenizer.vocabulary.token_bytes(token, True).strip() == marker.encode()
    }


@dataclass(frozen=True)
class Transcript:
    tokenizer: Tokenizer
    dialect: ChatFormat | None = None  # None leaves the text as it is
    prompt: str = ""  # which may have opened the reasoning

    def pieces(self, tokens: Iterable[int]) -> Iterator[tuple[str, bool]]:
        """The text as it is settled, and whether each piece of it is said to the user."""
        if self.dialect is None:
            return ((text, True) for text in self._texts(tokens) if text)
        return ((piece.text, piece.kind == "text") for piece in self._read(self.dialect, tokens))

    def stream(self, tokens: Iterable[int]) -> Iterator[str]:
        return _tagged(self.pieces(tokens))

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens) if self.dialect is None else "".join(self.stream(tokens))

    def _texts(self, tokens: Iterable[int]) -> Iterator[str]:
        stream = self.tokenizer.stream()
        yield from map(stream.push, tokens)
        yield stream.flush()

    def _read(self, dialect: ChatFormat, tokens: Iterable[int]) -> Iterator[Piece]:
        reader = dialect.start(self.prompt, Chat([])).reader
        controls = control_tokens(self.tokenizer, reader.markers)
        reader.reserve(controls.values())
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for token in tokens:
            if token in controls:
                yield from reader.feed(decoder.decode(b"", True)) + reader.feed(controls[token], markup=True)
            else:
                yield from reader.feed(decoder.decode(self.tokenizer.vocabulary.token_bytes(token, False)))
        yield from reader.feed(decoder.decode(b"", True)) + reader.finish()


def _tagged(pieces: Iterable[tuple[str, bool]]) -> Iterator[str]:
    was_said = True
    for text, is_said in pieces:
        yield text if is_said == was_said else (CLOSING if is_said else OPENING) + text
        was_said = is_said
