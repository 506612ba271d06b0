"""The text and the reasoning around calls, and whether a call in them is made or only shown."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from warpsmith.chat.formats.reader import TAG, Markers, Reader, Reading, Sink, discard
from warpsmith.chat.formats.schema import Schema

FENCE = "```"

Offered = Mapping[str, Schema]  # by the tool's name

_FENCE_LINE = re.compile(r"(`{3,}(?=[^`]*\Z)|~{3,})(.*)", re.DOTALL)
_BACKTICKS = re.compile("`+")


class Calls(NamedTuple):
    """The way that a family writes tool calls."""

    openers: Markers
    # From an opener, which it passes over. Returns whether there was a call; if not, it has emitted nothing.
    read: Callable[[Reader], Reading[bool]]
    weak: Markers = ()  # the openers that may just as well be part of a sentence


def announce(reader: Reader, name: str, offered: Offered) -> Sink:
    """Begin a call, if its tool was offered. Returns where its arguments go."""
    if name not in offered:
        return discard
    reader.emit("call", name)
    return reader.sink("arguments")


def read_reasoning(reader: Reader, calls: Calls, closer: str) -> Reading[None]:
    """Reads reasoning up to `closer`. A call in it is only a draft, unless the answer ends with it, unclosed."""
    yield from reader.within((closer,), _thoughts(reader, calls), cuts=True)
    yield from reader.take(closer)
    yield from reader.skip_space()


def _thoughts(reader: Reader, calls: Calls) -> Reading[None]:
    yield from reader.skip_space()
    while (yield from reader.upto(calls.openers, reader.sink("reasoning"), trim=True)):
        start, called = reader.position, False
        with reader.muted():
            while (yield from reader.comes(*calls.openers)):
                called |= yield from calls.read(reader)
        if called and (yield from reader.at_end()) and not (yield from reader.at_cut()):
            reader.position = start
            yield from read_text(reader, calls)
        else:
            reader.emit("reasoning", reader.since(start))


def read_text(reader: Reader, calls: Calls, ends: Markers = (), begun: str = "") -> Reading[str | None]:
    """Text and calls, up to one of `ends`, which is left unread. `begun` is what the prompt has of the text."""
    markdown = _Markdown()
    markdown.push(begun)

    def say(text: str) -> None:
        markdown.push(text)
        reader.emit("text", text)

    while True:
        marker = yield from reader.upto((*calls.openers, *ends), say, trim=bool(calls.openers))
        start = reader.position
        yield from reader.skip_space()
        if marker not in calls.openers:
            say(reader.since(start))
            return marker
        markdown.push(reader.since(start))
        if (yield from _is_shown(reader, calls, markdown)):
            reader.emit("text", reader.since(start))
        elif (yield from calls.read(reader)):
            markdown.push("\n")
            yield from reader.skip_space()
        else:
            markdown.push(TAG)
            reader.emit("text", reader.since(start))


class _Markdown:
    """Follows a text far enough to say whether its end is in code."""

    def __init__(self) -> None:
        self.fence = ""  # that is open
        self.endless = False  # it is known never to close
        self.in_span = self.in_line = False
        self._parts: list[str] = []  # of the line

    def push(self, text: str) -> None:
        *lines, rest = text.split("\n")
        for line in lines:
            self._parts.append(line)
            self.settle()
            self.in_span = self.in_line = False
        self._parts.append(rest)

    def settle(self) -> None:
        """Take in the line so far. A model may begin a call straight after a fence."""
        line, self._parts = "".join(self._parts).strip(), []
        found = None if self.in_line else _FENCE_LINE.match(line)
        if not found:
            self.in_span ^= len(_BACKTICKS.findall(line)) % 2 == 1
        elif not self.fence:
            self.fence = found[1]
        elif found[1].startswith(self.fence) and not found[2]:
            self.fence = ""
        self.in_line |= bool(line) and not found


def _is_shown(reader: Reader, calls: Calls, markdown: _Markdown) -> Reading[bool]:
    """Whether the next opener begins an example and not a call. Only an example is passed over."""
    start, shown = reader.position, False
    markdown.settle()
    with reader.muted():
        if markdown.fence and not markdown.endless:
            shown = yield from _fence_closes(reader, calls, markdown)
            markdown.endless = not shown
        elif markdown.in_span or (markdown.in_line and (yield from reader.comes(*calls.weak))):
            yield from calls.read(reader)
            end = reader.position
            rest, _ = yield from reader.gather(("\n", *calls.openers))
            shown, reader.position = "`" in rest if markdown.in_span else bool(rest.strip()), end
    if not shown:
        reader.position = start
    return shown


def _fence_closes(reader: Reader, calls: Calls, markdown: _Markdown) -> Reading[bool]:
    """Reads on to see whether the open code fence closes. Fences inside calls do not count."""
    while markdown.fence:
        marker = yield from reader.upto(("\n", *calls.openers), markdown.push)
        markdown.settle()
        if not (marker and markdown.fence):
            break
        if marker == "\n":
            reader.position += 1
            markdown.push("\n")
        else:
            markdown.push("\n" if (yield from calls.read(reader)) else TAG)
    return not markdown.fence
