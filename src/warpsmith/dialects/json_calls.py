"""Calls written as {"name": ..., "arguments": {...}}, alone as Qwen has them or in a list as Granite does."""

import json

from warpsmith.dialects.reader import Reader, Reading, Sink

_ARGUMENTS = ("arguments", "parameters")


def read_calls(reader: Reader) -> Reading[bool]:
    """Whether there was a call. If there was none, nothing has been emitted."""
    listed = yield from reader.take("[")
    if not (yield from _call(reader)):
        return False
    while listed:
        start = reader.position
        if (yield from reader.take("]")):
            break
        if not ((yield from reader.take(",")) and (yield from _call(reader))):
            reader.position = start
            break
    return True


def _call(reader: Reader) -> Reading[bool]:
    """Arguments that follow the name are streamed. Those that precede it wait for it."""
    if not (yield from reader.take("{")):
        return False
    name, streamed = None, False
    held: list[str] = []
    while (key := (yield from _string(reader))) is not None and (yield from reader.take(":")):
        yield from reader.skip_space()
        if key == "name" and not name:
            name = yield from _string(reader)
            reader.emit("call", name or "")
        elif key not in _ARGUMENTS or streamed or held:
            yield from read_value(reader, lambda _: None)
        elif (yield from reader.peek()) == "{":
            streamed = bool(name)
            yield from read_value(reader, reader.sink("arguments") if streamed else held.append)
        else:  # the object inside a string, or null
            held.append((yield from _string(reader)) or "")
        if not (yield from reader.take(",")):
            break
    yield from reader.take("}")
    if name and not streamed:
        reader.emit("arguments", "".join(held) or "{}")
    return bool(name)


def _string(reader: Reader) -> Reading[str | None]:
    """Pass over any value, and return it if it is a whole string."""
    parts: list[str] = []
    yield from reader.skip_space()
    yield from read_value(reader, parts.append)
    text = "".join(parts)
    try:
        return str(json.loads(text, strict=False)) if text.startswith('"') else None
    except ValueError:
        return None


def read_value(reader: Reader, sink: Sink) -> Reading[None]:
    """Give `sink` one value as it comes. Only quotes and brackets are checked, and a tag outside quotes ends it."""
    depth, quoted, escaped, start = 0, False, False, reader.position
    while True:
        if reader.position == len(reader.text):
            sink(reader.text[start:])
            start = reader.position
        character = yield from reader.peek()
        if not character or (not quoted and (character == "<" or (not depth and character in ",]}"))):
            break
        reader.position += 1
        if escaped:
            escaped = False
        elif quoted:
            escaped, quoted = character == "\\", character != '"'
        else:
            quoted = character == '"'
            depth += (character in "[{") - (character in "]}")
        if not depth and not quoted and character in '"]}':
            break
    sink(reader.text[start : reader.position])
