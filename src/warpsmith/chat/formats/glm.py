"""GLM's calls: <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>, turned into JSON.

As in Qwen's XML form, strings have no quotes and nothing is escaped. These models often leave out one of the tags.
"""

from functools import partial

from warpsmith.chat.formats import json_calls
from warpsmith.chat.formats.arguments import Parameters, tagged
from warpsmith.chat.formats.base import CallList, message, with_object_arguments
from warpsmith.chat.formats.conversation import Chat, Json
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.literals import to_json
from warpsmith.chat.formats.prose import Offered, announce
from warpsmith.chat.formats.reader import TAG, Reader, Reading, Sink, discard
from warpsmith.chat.formats.schema import Schema
from warpsmith.chat.formats.tagged import END_THINK, Tagged
from warpsmith.chat.formats.xml_calls import CALL, END_CALL, read_typed, take_all

KEY, _END_KEY = "<arg_key>", "</arg_key>"
_VALUE, _END_VALUE = "<arg_value>", "</arg_value>"


class Glm(Tagged):
    has_tools = True
    markers = (*Tagged.markers, CALL, END_CALL, KEY, _END_KEY, _VALUE, _END_VALUE)
    reasoning = Tagged.reasoning._replace(endings=(END_THINK,))
    call_list = CallList((CALL,), between=CALL)

    def call(self, lark: Lark, schema: Parameters) -> str:
        arguments = tagged(lark, schema, f"{KEY}{{}}{_END_KEY}{_VALUE}", _END_VALUE)
        arguments = schema.json(lark) if arguments is None else arguments
        return f"{lark.literal(schema.tool.name)} {arguments} {lark.literal(END_CALL)}"

    def messages(self, chat: Chat) -> list[Json]:
        return [message(with_object_arguments(turn)) for turn in chat.turns]

    def read_calls(self, reader: Reader, offered: Offered) -> Reading[bool]:
        yield from reader.take(CALL)
        yield from reader.skip_space()
        name, _ = yield from reader.gather((TAG, " ", "\n", "{"))
        if not (yield from reader.comes("{")):
            called = yield from _read_pairs(reader, name, offered)
        elif name:
            called = yield from json_calls.read_body(reader, name, offered, (END_CALL, CALL))
        else:
            called = yield from json_calls.read_calls(reader, offered, (END_CALL, CALL))
        yield from take_all(reader, END_CALL)
        return called


def _read_pairs(reader: Reader, name: str, offered: Offered) -> Reading[bool]:
    """Reads the arguments after a name. Returns whether it is a call; if not, nothing has been emitted."""
    key = yield from _key(reader)
    if key is None and not (yield from _call_ends(reader)):
        return False
    sink, schema = announce(reader, name, offered), offered.get(name, Schema({}))
    sink("{")
    seen: set[str] = set()
    while key is not None:
        sink(f"{', ' if seen else ''}{to_json(key)}: ")
        seen.add(key)
        if not (yield from read_typed(reader, partial(_value, reader, schema, seen), sink, schema.types(key))):
            return name in offered
        yield from take_all(reader, _END_VALUE)
        key = yield from _key(reader)
    start = reader.position
    if (yield from reader.upto((END_CALL, CALL), discard)) or not (yield from reader.at_cut()):
        sink("}")
    reader.position = start
    return name in offered


def _call_ends(reader: Reader) -> Reading[bool]:
    if (yield from reader.comes(END_CALL, CALL)):
        return True
    return (yield from reader.at_end()) and not (yield from reader.at_cut())


def _key(reader: Reader) -> Reading[str | None]:
    """Reads up to a value, and returns its key. Any one of the three tags may be missing. Otherwise nothing moves."""
    start = reader.position
    opened = yield from reader.take(KEY)
    yield from reader.skip_space()
    key, _ = yield from reader.gather((TAG, "\n"))
    closed = yield from reader.take(_END_KEY)
    begun = yield from reader.take(_VALUE)
    if key and (opened, closed, begun).count(None) <= 1:
        return key.strip()
    reader.position = start
    return None


def _value(reader: Reader, schema: Schema, seen: set[str], sink: Sink) -> Reading[bool]:
    """Reads a value's text up to the tag that ends it, and returns whether it is whole. It may show calls itself."""
    opened, shows_call = 0, False  # the values and the call that it has begun
    while tag := (yield from reader.upto((_END_VALUE, END_CALL, KEY, _VALUE, CALL), sink)):
        start = reader.position
        if tag == KEY and (key := (yield from _key(reader))) is not None:
            if not shows_call and key not in seen and (key in schema.parameters or not schema.parameters):
                reader.position = start
                return True
            opened += 1
        elif tag == END_CALL or (tag == _END_VALUE and not opened):
            if (yield from _closes(reader, tag)):
                whole = tag == _END_VALUE or not (yield from reader.at_cut())
                reader.position = start if whole else reader.position
                return whole
        else:
            yield from reader.take(tag)
            opened += (tag == _VALUE) - (tag == _END_VALUE)
            shows_call |= tag == CALL
        sink(reader.since(start))
    return not (yield from reader.at_cut())


def _closes(reader: Reader, tag: str) -> Reading[bool]:
    """Whether a closing tag ends the value. If not, this stops at a later `</arg_value>` that nothing opened."""
    yield from take_all(reader, tag)
    if tag == _END_VALUE and ((yield from reader.comes(KEY)) or (yield from _key(reader))):
        return True
    return (yield from reader.upto((_END_VALUE, _VALUE, CALL), discard)) != _END_VALUE
