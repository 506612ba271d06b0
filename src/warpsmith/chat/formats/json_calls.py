"""Calls written as {"name": ..., "arguments": {...}}, alone as Qwen has them or in a list as Granite does."""

import json

from warpsmith.chat.formats.literals import parse, read_key, read_value, to_json
from warpsmith.chat.formats.prose import FENCE, Offered, announce
from warpsmith.chat.formats.reader import Markers, Reader, Reading

_ARGUMENTS = ("arguments", "parameters")


def read_calls(reader: Reader, offered: Offered, tags: Markers) -> Reading[bool]:
    """Reads one call or a list of them. Returns whether there was a call; if not, nothing has been emitted."""
    fenced = yield from reader.take(f"{FENCE}json")
    yield from reader.take("[")
    called = False
    refused = []
    while (yield from reader.comes("{")):
        start = reader.position
        if (yield from _call(reader, offered, (*tags, FENCE))):
            called = True
        else:
            refused.append(reader.since(start))
        while (yield from reader.take(",", "}", "]")):
            pass
    if fenced:
        yield from reader.take(FENCE)
    if called and not (yield from reader.at_cut()):
        reader.emit("text", "".join(refused).strip())
    return called


def _call(reader: Reader, offered: Offered, tags: Markers) -> Reading[bool]:
    """Reads one call. Arguments that follow its name are streamed, and those that precede it are held back."""
    yield from reader.take("{")
    name, streamed, whole = "", False, True
    held: dict[str, str] = {}  # the other members, as JSON
    while whole and (key := (yield from read_key(reader, (",", "}", "]", *tags)))) is not None:
        if key in _ARGUMENTS and name and not streamed and (yield from reader.comes("{")):
            streamed = True
            whole = yield from read_value(reader, announce(reader, name, offered), tags)
        else:
            parts: list[str] = []
            if whole := (yield from read_value(reader, parts.append, tags)):
                held[key] = "".join(parts)
            if key == "name" and not name and held.get(key, "").startswith('"'):
                name = json.loads(held.pop(key)).strip()
        yield from reader.take(",")
    if streamed or name not in offered:
        return name in offered
    written = next((held[key] for key in _ARGUMENTS if key in held), None)
    if written is None and (yield from reader.at_cut()):
        arguments: str | None = ""
    elif written is None:  # they may stand beside the name
        members = [f"{to_json(key)}: {value}" for key, value in held.items() if key in offered[name].parameters]
        arguments = f"{{{', '.join(members)}}}"
    else:
        arguments = as_object(written)
    if arguments is not None:
        announce(reader, name, offered)(arguments)
    return arguments is not None


def as_object(written: str) -> str | None:
    """The arguments in a JSON value, which may be an object, a string that holds one, or empty."""
    value = parse(json.loads(written).strip() or "{}") if written.startswith('"') else written
    return "{}" if value in ("null", "[]") else value if value and value.startswith("{") else None


def read_body(reader: Reader, name: str, offered: Offered, tags: Markers) -> Reading[bool]:
    """Reads the arguments of a named call. Returns whether it is a call; if not, nothing has been emitted."""
    fenced = yield from reader.take(f"{FENCE}json", FENCE)
    tags = (*tags, FENCE)
    called = name in offered
    if (yield from reader.comes("{")):
        yield from read_value(reader, announce(reader, name, offered), tags)
    else:
        parts: list[str] = []
        if not ((yield from reader.at_end()) or (yield from reader.comes(*tags))):
            yield from read_value(reader, parts.append, tags)
        arguments = "" if (yield from reader.at_cut()) else as_object("".join(parts) or "{}")
        called &= arguments is not None
        if arguments is not None:
            announce(reader, name, offered)(arguments)
    while (yield from reader.take("}")):
        pass
    if fenced:
        yield from reader.take(FENCE)
    return called
