"""Parse text that arrives in pieces.

A grammar is a generator, written as if it had the whole text: each of the reader's methods yields until enough has come
to decide. What a grammar finds therefore cannot depend on where the text was cut. A grammar may look ahead and move
back, but over any stretch only a fixed number of times, which keeps reading linear.
"""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
Kind = Literal["text", "reasoning", "call", "arguments"]
Markers = tuple[str, ...]

TAG = "<"  # every control token begins so, and matches this as a marker

_SPACE = " \t\r\n"
_WINDOW = 256  # characters searched at a time; more than any marker has
_SURROGATES = 0xD800  # no decoded text has one, so they can stand for control tokens


class Piece(NamedTuple):
    """Part of an answer. A "call" holds the tool's whole name, and the "arguments" after it join to a JSON object."""

    kind: Kind
    text: str


def discard(text: str) -> None:
    """The sink for what is passed over."""


def find_first(text: str, markers: Sequence[str]) -> tuple[int, str | None]:
    """Where the marker that is complete soonest begins. With none, where one may yet turn out to begin."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    if found:
        return min(found)[1:]
    safe = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), safe)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, safe)
        if at >= 0:
            safe = at
    return safe, None


class Reader:
    """An incremental parser, which runs a grammar over text as it arrives."""

    def __init__(self, grammar: Callable[["Reader"], Reading[object]], markers: Markers = ()) -> None:
        self.markers = markers  # those that a vocabulary may have as tokens
        self.position = 0  # a control token counts as one character
        self._text = io.StringIO(newline="")
        self._size, self._ended, self._cut = 0, False, False
        self._controls: dict[int, str] = {}  # by the code of the character that stands for each
        self._stored: dict[Markers, dict[str, str]] = {}
        self._pieces: list[Piece] = []
        self._muted = False
        self._grammar = grammar(self)

    # ---- For whoever has the text

    def reserve(self, controls: Iterable[str]) -> None:
        """Names the markers that are control tokens, before any `feed`. Outside `markup` they are plain text."""
        self._controls = dict(enumerate(controls, _SURROGATES))

    def feed(self, text: str, *, markup: bool = False) -> list[Piece]:
        """The pieces that this much more text settles. `markup` is a control token, or what the prompt began."""
        self._text.seek(self._size)
        self._size += self._text.write(self._as_markup(text) if markup else text)
        next(self._grammar, None)
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self, *, cut: bool = False) -> list[Piece]:
        """Returns the remaining pieces. `cut` says that the model was stopped, and did not end the text itself."""
        self._ended, self._cut = True, cut
        return self.feed("")

    # ---- For grammars

    def emit(self, kind: Kind, text: str) -> None:
        if text and not self._muted:
            self._pieces.append(Piece(kind, text))

    def sink(self, kind: Kind) -> Sink:
        return lambda text: self.emit(kind, text)

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Emits nothing inside the block, so that a grammar can look ahead."""
        before, self._muted = self._muted, True
        yield
        self._muted = before

    def since(self, start: int) -> str:
        """The text from `start` to the current position."""
        return self._spelled(start, self.position)

    def peek(self) -> Reading[str]:
        """The next character or control token, or "" at the end."""
        while self.position == self._size and not self._ended:
            yield
        return self._spelled(self.position, self.position + 1)

    def skip_space(self) -> Reading[None]:
        while (character := (yield from self.peek())) and character in _SPACE:
            self.position += 1

    def at_end(self) -> Reading[bool]:
        """Whether only space is left."""
        start = self.position
        yield from self.skip_space()
        left, self.position = self._size - self.position, start
        return not left

    def at_cut(self) -> Reading[bool]:
        """Whether only space is left, and the model had more to write."""
        return (yield from self.at_end()) and self._cut

    def take(self, *literals: str) -> Reading[str | None]:
        """Pass over any space and the first of `literals` that comes, and return it. Otherwise nothing moves."""
        start = self.position
        yield from self.skip_space()
        first = self._slice(self.position, self.position + 1)
        for stored, literal in self._as_stored(literals).items():
            if stored[0] != first:
                continue
            stop = self.position + len(stored)
            while (come := self._slice(self.position, stop)) != stored and stored.startswith(come) and not self._ended:
                yield
            if come == stored:
                self.position = stop
                return literal
        self.position = start
        return None

    def comes(self, *literals: str) -> Reading[str | None]:
        """What `take` would return."""
        start = self.position
        literal = yield from self.take(*literals)
        self.position = start
        return literal

    def upto(self, markers: Markers, sink: Sink, *, trim: bool = False) -> Reading[str | None]:
        """Give `sink` the text in front of a marker, which is returned and left unread. At the end, return None.

        With `trim`, the space in front of the marker or the end is left unread too.
        """
        searched = self.position
        while True:
            at, marker = self._search(searched, markers)
            if settled := len(self._slice(searched, at).rstrip(_SPACE if trim else "")):
                start, self.position = self.position, searched + settled
                sink(self.since(start))
            if marker or self._ended:
                return marker
            searched = at
            yield

    def gather(self, markers: Markers) -> Reading[tuple[str, str | None]]:
        """As `upto`, returning the text too."""
        start = self.position
        marker = yield from self.upto(markers, discard)
        return self.since(start), marker

    def within(self, markers: Markers, grammar: Reading[object], *, cuts: bool = False) -> Reading[str | None]:
        """Run `grammar` as if the text ended at a marker, or with `cuts` were cut there. The marker is left unread."""
        searched = self.position
        while True:
            searched, marker = self._search(searched, markers)
            whole = self._size, self._ended, self._cut
            self._size, self._ended, self._cut = (searched, True, cuts) if marker else (searched, *whole[1:])
            next(grammar, None)
            self._size, self._ended, self._cut = whole
            if marker or self._ended:
                self.position = searched
                return marker
            yield

    # ---- The text as it is stored

    def _slice(self, start: int, stop: int) -> str:
        self._text.seek(start)
        return self._text.read(min(stop, self._size) - start)

    def _spelled(self, start: int, stop: int) -> str:
        return self._slice(start, stop).translate(self._controls)

    def _as_markup(self, text: str) -> str:
        for code, control in self._controls.items():
            text = text.replace(control, chr(code))
        return text

    def _as_stored(self, markers: Markers) -> dict[str, str]:
        if markers not in self._stored:
            tags = dict.fromkeys(map(chr, self._controls), TAG) if TAG in markers else {}
            self._stored[markers] = tags | {self._as_markup(marker): marker for marker in markers}
        return self._stored[markers]

    def _search(self, start: int, markers: Markers) -> tuple[int, str | None]:
        """As `find_first`, in all that has come."""
        stored = self._as_stored(markers)
        while True:
            at, found = find_first(self._slice(start, start + _WINDOW), tuple(stored))
            if found:
                return start + at, stored[found]
            if start + _WINDOW >= self._size:
                return self._size if self._ended else start + at, None
            start += at
