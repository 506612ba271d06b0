"""Parse text that arrives in pieces.

A grammar is a generator, written as if it had the whole text: each of the reader's methods yields until enough has come
to decide. What a grammar finds therefore cannot depend on where the text was cut.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
Kind = Literal["text", "reasoning", "call", "arguments"]

_SPACE = " \t\r\n"


class Piece(NamedTuple):
    """Part of an answer. A "call" holds the tool's whole name, and the "arguments" after it join to a JSON object."""

    kind: Kind
    text: str


def find_first(text: str, start: int, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the marker that is complete soonest begins. With none, where one may yet turn out to begin."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker, start)) >= 0]
    if found:
        return min(found)[1:]
    safe = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker) + 1), safe)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, safe)
        if at >= 0:
            safe = at
    return safe, None


class Reader:
    def __init__(self, grammar: Callable[["Reader"], Reading[None]]) -> None:
        self.text = ""
        self.position = 0  # a grammar may move it back over what it has not emitted
        self._ended = False
        self._pieces: list[Piece] = []
        self._grammar = grammar(self)

    def feed(self, text: str, *, last: bool = False) -> list[Piece]:
        """The pieces that this much more text settles."""
        self.text += text
        self._ended = last
        next(self._grammar, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

    def sink(self, kind: Kind) -> Sink:
        return lambda text: self.emit(kind, text)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end."""
        while self.position == len(self.text) and not self._ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip_space(self) -> Reading[None]:
        while (character := (yield from self.peek())) and character in _SPACE:
            self.position += 1

    def take(self, literal: str) -> Reading[bool]:
        """Pass over any space and then `literal`, if that is what comes. Otherwise nothing moves."""
        start = self.position
        yield from self.skip_space()
        for character in literal:
            if (yield from self.peek()) != character:
                self.position = start
                return False
            self.position += 1
        return True

    def until(self, markers: Sequence[str], sink: Sink, *, trim: bool = False) -> Reading[str | None]:
        """Give `sink` the text up to a marker, and return the marker, or None at the end.

        With `trim`, the space in front of the marker is left out.
        """
        while True:
            at, marker = find_first(self.text, self.position, markers)
            if marker is None and self._ended:
                sink(self.text[self.position :])
                self.position = len(self.text)
                return None
            settled = self.text[self.position : at].rstrip(_SPACE if trim else "")
            sink(settled)
            if marker is not None:
                self.position = at + len(marker)
                return marker
            self.position += len(settled)
            yield

    def gather(self, markers: Sequence[str]) -> Reading[tuple[str, str | None]]:
        """As `until`, returning the text too."""
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker
