"""Qwen's other form: <function=NAME> <parameter=KEY> value </parameter> </function>, turned into JSON.

Values carry no quotes, so only the tool's schema says whether 12 is a number or a string. Nor is anything escaped, so
only what follows a tag says whether it is part of a value.
"""

import re
from collections.abc import Callable

from pydantic_core import from_json

from warpsmith.chat.formats.arguments import Parameters, tagged
from warpsmith.chat.formats.json_calls import read_body
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.literals import escaping, parse, read_value, scalar, to_json
from warpsmith.chat.formats.prose import Offered, announce
from warpsmith.chat.formats.reader import TAG, Reader, Reading, Sink, discard
from warpsmith.chat.formats.schema import WRITTEN_AS_JSON, Schema, Types, type_of

CALL, END_CALL = "<tool_call>", "</tool_call>"
FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"

_BRACKETS = {"[": "array", "(": "array", "{": "object"}
_LITERAL = re.compile(r"""[\[{][\s\[{]*(['"]|True|False|None).*[]}]""", re.DOTALL)  # and not "[INFO] Started"


def grammar(lark: Lark, schema: Parameters) -> str:
    """A call after its CALL."""
    tags = (FUNCTION, _END_FUNCTION, _PARAMETER, _END_PARAMETER)
    arguments = tagged(lark, schema, f"{_PARAMETER}{{}}>\n", f"\n{_END_PARAMETER}\n", tags)
    if arguments is None:
        arguments = schema.json(lark) + " " + lark.literal("\n")
    head, end = f"\n{FUNCTION}{schema.tool.name}>\n", f"{_END_FUNCTION}\n{END_CALL}"
    return f"{lark.literal(head)} {arguments} {lark.literal(end)}"


def read_call(reader: Reader, offered: Offered, *, wrapped: bool) -> Reading[bool]:
    """Reads a call from FUNCTION, which is `wrapped` if CALL came first. With no call, nothing is emitted."""
    if (name := (yield from _tag(reader, FUNCTION))) is None:
        return False
    if wrapped and (yield from reader.comes("{")):
        called = yield from read_body(reader, name, offered, (_END_FUNCTION, END_CALL))
        yield from reader.take(_END_FUNCTION)
        return called
    continued = yield from reader.comes(_PARAMETER, _END_FUNCTION, END_CALL)
    if not (continued or (wrapped and (yield from _nothing_follows(reader)))):
        return False
    sink, schema = announce(reader, name, offered), offered.get(name, Schema({}))
    sink("{")
    seen: set[str] = set()
    while (key := (yield from _tag(reader, _PARAMETER))) is not None:
        sink(f"{', ' if seen else ''}{to_json(key)}: ")
        seen.add(key)
        if not (yield from read_typed(reader, _Value(reader, schema, seen).read, sink, schema.types(key))):
            return name in offered
        yield from reader.take(_END_PARAMETER)
    closed = yield from take_all(reader, _END_FUNCTION)
    if closed or (yield from reader.comes(END_CALL)) or not (yield from reader.at_cut()):
        sink("}")
    return name in offered


def read_typed(reader: Reader, read_text: Callable[[Sink], Reading[bool]], sink: Sink, types: Types) -> Reading[bool]:
    """Emits a value's text as JSON. Returns whether it is whole; if not, it is left open so that clients can tell."""
    if types == WRITTEN_AS_JSON:
        return (yield from read_value(reader, sink, (TAG,)))
    if types == {"string"}:
        sink('"')
        whole = yield from read_text(escaping(sink))
        sink('"' if whole else "")
    else:
        parts: list[str] = []
        whole = yield from read_text(parts.append)
        sink(_typed("".join(parts), types) if whole else "")
    return whole


def take_all(reader: Reader, closer: str) -> Reading[bool]:
    """Passes over closing tags, which models repeat. Returns whether there was one."""
    start = reader.position
    while (yield from reader.take(closer)):
        pass
    return reader.position > start


def _tag(reader: Reader, opener: str) -> Reading[str | None]:
    """The name in a tag, if that comes. Only the first line is read of one that is never closed."""
    if not (yield from reader.take(opener)):
        return None
    name, end = yield from reader.gather((">", "\n", TAG))
    reader.position += end == ">"
    return name.strip(" \t\r\"'") if end in (">", "\n") else None


def _nothing_follows(reader: Reader) -> Reading[bool]:
    """Whether the text ends here, or was cut inside a tag that begins here, which is then passed over."""
    start = reader.position
    if (yield from reader.take(TAG)):
        yield from reader.upto((">", " ", "\n", TAG), discard)
        if (yield from reader.at_cut()):
            return True
        reader.position = start
    return (yield from reader.at_end())


class _Value:
    """The value of one parameter. The template sets it between two line breaks, which are not part of it."""

    def __init__(self, reader: Reader, schema: Schema, seen: set[str]) -> None:
        self._reader, self._schema, self._seen = reader, schema, seen
        self._quoted = 0  # parameter tags that it has opened

    def read(self, sink: Sink) -> Reading[bool]:
        reader = self._reader
        if (yield from reader.peek()) == "\n":
            reader.position += 1
        while stop := (yield from reader.upto(("\n", TAG), sink)):
            start = reader.position
            reader.position += stop == "\n"
            following = yield from reader.peek()
            if not following:
                break
            if following.startswith(TAG):
                if (yield from self._ends(at_line_start=stop == "\n")):
                    reader.position = start
                    return True
                if (yield from reader.at_cut()):
                    break
            sink(reader.since(start))
        yield from reader.skip_space()
        return not (yield from reader.at_cut())

    def _ends(self, *, at_line_start: bool) -> Reading[bool]:
        """Whether the next tag ends the value. If not, it passes over the text that belongs to the value."""
        reader, start = self._reader, self._reader.position
        if (yield from reader.comes(_END_PARAMETER, _END_FUNCTION, END_CALL)):
            return (yield from self._closes(at_line_start=at_line_start))
        if (key := (yield from _tag(reader, _PARAMETER))) is not None:
            if self._is_next(key) and (at_line_start or (yield from reader.peek()) == "\n"):
                return True
            self._quoted += 1
            return False
        reader.position = start
        yield from reader.take(CALL)
        if (yield from _begins_a_call(reader)):  # an example, unless the answer ends with it
            marker = yield from reader.upto((_END_FUNCTION, FUNCTION), discard)
            if marker == _END_FUNCTION:
                yield from reader.take(_END_FUNCTION)
                yield from reader.take(END_CALL)
            if not (yield from reader.at_end()) or (yield from reader.at_cut()):
                return False
            if at_line_start:
                return True
        reader.position = start + 1
        return False

    def _is_next(self, key: str) -> bool:
        parameters = self._schema.parameters
        return key not in self._seen and (key in parameters or not parameters)

    def _closes(self, *, at_line_start: bool) -> Reading[bool]:
        """Looks past a closing tag, which ends the value unless another unmatched one is still to come."""
        reader = self._reader
        parameter = yield from reader.take(_END_PARAMETER)
        after = reader.position
        if parameter and (key := (yield from _tag(reader, _PARAMETER))) is not None:
            if not self._quoted or self._is_next(key):
                return True
            reader.position, self._quoted = after, self._quoted - 1
            return False
        reader.position = after
        function = yield from take_all(reader, _END_FUNCTION)
        call = yield from reader.take(END_CALL)
        complete = parameter and (function or call)  # then what follows is more likely prose, which may name tags
        signs = (f"\n{_END_PARAMETER}", *(() if complete else (_END_PARAMETER, f"\n{_PARAMETER}")))
        if not (complete or (function and call) or (parameter and at_line_start)):
            signs += (f"\n{_END_FUNCTION}",)
        while (marker := (yield from reader.upto((*signs, FUNCTION), discard))) == FUNCTION:
            if (yield from _begins_a_call(reader)):
                return True
        if marker is None:
            return bool(complete or (function and call)) or not (yield from reader.at_cut())
        self._quoted = max(0, self._quoted - bool(parameter))
        return False


def _begins_a_call(reader: Reader) -> Reading[bool]:
    return (yield from _tag(reader, FUNCTION)) is not None and bool(
        (yield from reader.comes(_PARAMETER, _END_FUNCTION))
    )


def _typed(text: str, types: Types) -> str:
    """A value as JSON. It is a string if it can be nothing else that `types` allows."""
    written = scalar(text) or text.strip()
    try:
        kind = type_of(from_json(written, allow_inf_nan=False))
    except ValueError:
        if _BRACKETS.get(written[:1]) in types and ("string" not in types or _LITERAL.fullmatch(written)):
            return parse(written) or to_json(text)
        return to_json(text)
    return written if "string" not in types or (kind in types and kind != "string") else to_json(text)
