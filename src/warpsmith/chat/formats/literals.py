"""Values written as JSON, as Python or in Gemma's form, turned into JSON as they come.

What comes out is valid whatever went in, unless the text was cut: then it stays open, or a part would pass for all.
`tags` are the markers that end a call. Outside a string they close all that the model left open.
"""

import json
import re
import string

from warpsmith.chat.formats.reader import Markers, Reader, Reading, Sink

QUOTE = '<|"|>'  # Gemma's. Nothing is escaped between two of them

_QUOTES = ('"', "'", QUOTE)
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_WORDS = {"True": "true", "False": "false", "None": "null"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_DIGITS = {'"': {"u": 4}, "'": {"u": 4, "x": 2, "U": 8}}


def to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """A sink that escapes its text for the inside of a JSON string."""
    return lambda text: sink(to_json(text)[1:-1])


def scalar(text: str) -> str | None:
    """A number, a truth value or null, as JSON."""
    written = _WORDS.get(text.strip(), text.strip())
    return written if _SCALAR.fullmatch(written) else None


def parse(text: str) -> str | None:
    """The JSON for `text`, if all of it is one value."""
    parts: list[str] = []
    reader = Reader(lambda reader: read_value(reader, parts.append))
    reader.feed(text)
    reader.finish()
    return None if text[reader.position :].strip() else "".join(parts)


def read_value(reader: Reader, sink: Sink, tags: Markers = (), *, keyed: bool = False) -> Reading[bool]:
    """Reads a value and returns whether it is whole. With `keyed`, even round outer brackets hold an object."""
    nest: list[tuple[str, str]] = []  # the closer that each open bracket has in the text, and in JSON
    while True:
        if opener := (yield from reader.take(*_CLOSERS)):
            brackets = "{}" if opener == "{" or (keyed and not nest) else "[]"
            nest.append((_CLOSERS[opener], brackets[1]))
            sink(brackets[0])
        elif not (yield from _plain(reader, sink, nest[-1][0] if nest else "}", tags)):
            return False
        if not (yield from _to_next_value(reader, sink, nest, "" if opener else ", ", tags)):
            return not nest


def _to_next_value(reader: Reader, sink: Sink, nest: list[tuple[str, str]], comma: str, tags: Markers) -> Reading[bool]:
    """Pass over commas, closers and a key. Returns whether a value comes. A key that has none is dropped."""
    while nest:
        ends = (",", "}", "]", nest[-1][0])
        if end := (yield from reader.take(*ends)):
            if end != ",":
                sink(nest.pop()[1])
                comma = ", "
        elif (yield from reader.at_cut()):
            break
        elif (yield from _ends(reader, tags)):
            sink("".join(closer for _, closer in reversed(nest)))
            nest.clear()
        elif nest[-1][1] == "]":
            sink(comma)
            return True
        elif (key := (yield from read_key(reader, (*ends, *tags)))) is not None:
            sink(f"{comma}{to_json(key)}: ")
            return True
    return False


def _ends(reader: Reader, ends: Markers) -> Reading[bool]:
    return bool((yield from reader.at_end()) or (yield from reader.comes(*ends)))


def read_key(reader: Reader, ends: Markers) -> Reading[str | None]:
    """Reads a key and its colon, if a value follows them before any of `ends`."""
    if quote := (yield from reader.take(*_QUOTES)):
        parts: list[str] = []
        yield from _string(reader, parts.append, quote, None, ())
        key = "".join(parts)
    else:
        yield from reader.skip_space()
        key = (yield from reader.gather((":", "=", "\n", *ends)))[0].strip(" \t\r\"'")
    return key if (yield from reader.take(":", "=")) and not (yield from _ends(reader, ends)) else None


def _plain(reader: Reader, sink: Sink, closer: str, tags: Markers) -> Reading[bool]:
    """Reads a value that is not a list or an object. Returns whether it is whole."""
    if quote := (yield from reader.take(*_QUOTES)):
        sink('"')
        whole = yield from _string(reader, escaping(sink), quote, None if quote == QUOTE else closer, tags)
        sink('"' if whole else "")
        return whole
    yield from reader.skip_space()
    text, end = yield from reader.gather((",", "}", "]", closer, "\n", ' "', *tags))
    if end is None and (yield from reader.at_cut()):
        return False
    sink(scalar(text) or to_json(text.strip()))
    return True


def _string(reader: Reader, sink: Sink, quote: str, closer: str | None, tags: Markers) -> Reading[bool]:
    """Reads a string from after its quote. Inside brackets, whose `closer` is given, it may hold bare quotes."""
    stops = (quote, "}", "\n", *tags, *(("\\",) if quote in _DIGITS else ()))
    while stop := (yield from reader.upto(stops, sink)):
        start = reader.position
        if stop == "\\":
            sink((yield from _escape(reader, quote)))
            continue
        if stop == quote:
            yield from reader.take(quote)
            if closer is None or (yield from _follows_a_value(reader, closer, tags)):
                return True
        else:  # if only closers are left, they are the call's, and the model forgot the quote
            while (yield from reader.take("}", "]", *tags)):
                pass
            yield from reader.skip_space()
            if (yield from reader.at_end()) and not (yield from reader.at_cut()):
                return True
        sink(reader.since(start))
    return not (yield from reader.at_cut())


def _follows_a_value(reader: Reader, closer: str, tags: Markers) -> Reading[bool]:
    """Whether the text that comes next can follow the end of a string. In valid JSON it always can."""
    start = reader.position
    if (yield from reader.take(",")):
        follows = closer == "]" or (yield from _ends(reader, (",", closer, *_QUOTES, *tags)))
        if not follows:
            yield from reader.skip_space()
            _, end = yield from reader.gather((":", "=", " ", ",", "\n", *_QUOTES))
            follows = end is None or closer == ")" or bool((yield from reader.comes(":", "=")))
    else:
        spaced = (yield from reader.peek()).isspace()  # the comma may be missing
        follows = yield from _ends(reader, ("}", closer, *tags, *(_QUOTES if spaced else ())))
    reader.position = start
    return follows


def _escape(reader: Reader, quote: str) -> Reading[str]:
    """Reads an escape from its backslash, which stands for itself if no escape follows."""
    start = reader.position
    code = yield from _code(reader, quote)
    if code is None:
        reader.position = start + 1
        return "\\"
    if 0xD800 <= code < 0xDC00 and (yield from reader.peek()) == "\\":
        start = reader.position
        low = yield from _code(reader, quote)
        if low is not None and 0xDC00 <= low < 0xE000:
            return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
        reader.position = start
    return "\N{REPLACEMENT CHARACTER}" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


def _code(reader: Reader, quote: str) -> Reading[int | None]:
    reader.position += 1
    letter = yield from reader.peek()
    reader.position += 1
    if letter not in _DIGITS[quote]:
        return ord(_ESCAPES[letter]) if letter in _ESCAPES else None
    start = reader.position
    for _ in range(_DIGITS[quote][letter]):
        if not (digit := (yield from reader.peek())) or digit not in string.hexdigits:
            return None
        reader.position += 1
    return int(reader.since(start), 16)
