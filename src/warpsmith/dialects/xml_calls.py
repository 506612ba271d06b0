"""Qwen's other form: <function=NAME> <parameter=KEY> value </parameter> </function>, turned into JSON.

Values carry no quotes, so only the tool's schema says whether 12 is a number or a string.
"""

import json
from collections.abc import Mapping, Sequence

from pydantic_core import from_json

from warpsmith.dialects.conversation import Json
from warpsmith.dialects.reader import Reader, Reading

OPENER = "<function="

# The template sets each value between two line breaks. A model sometimes forgets to close the last one.
_VALUE_ENDS = ("\n</parameter>", "</parameter>", "\n</function>")
# The template writes scalars as Python does.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


def read_call(reader: Reader, schemas: Mapping[str, Json]) -> Reading[bool]:
    """From just after the opener. Returns whether there was a call; if there was none, nothing has been emitted."""
    name, end = yield from reader.gather((">", "\n"))
    if end != ">" or not name:
        return False
    reader.emit("call", name)
    reader.emit("arguments", "{")
    properties, separator = schemas.get(name, {}).get("properties"), ""
    while (yield from reader.take("<parameter=")):
        key, end = yield from reader.gather((">",))
        reader.emit("arguments", f"{separator}{to_json(key)}: ")
        separator = ", "
        if (yield from reader.peek()) == "\n":
            reader.position += 1
        end = yield from _value(reader, _types(properties.get(key) if isinstance(properties, dict) else None))
        if end is None:
            return True  # the object stays open, so that no client takes half a value for the whole
        if end == "\n</function>":
            reader.position -= len(end)
    if (yield from reader.take("</function>")) or (yield from reader.take("</tool_call>")):
        reader.emit("arguments", "}")
    return True


def _value(reader: Reader, types: set[str]) -> Reading[str | None]:
    if types == {"string"}:
        return (yield from read_string(reader, _VALUE_ENDS))
    text, end = yield from reader.gather(_VALUE_ENDS)
    reader.emit("arguments", typed(text, types))
    return end


def read_string(reader: Reader, ends: Sequence[str]) -> Reading[str | None]:
    """Stream the text up to one of `ends` as a JSON string, which stays open if none comes."""
    reader.emit("arguments", '"')
    end = yield from reader.until(ends, lambda text: reader.emit("arguments", to_json(text)[1:-1]))
    reader.emit("arguments", '"' if end else "")
    return end


def typed(text: str, types: set[str]) -> str:
    """An unquoted value as JSON. It is a string if it can be nothing else that `types` allows."""
    written = _PYTHON.get(text.strip(), text.strip())
    try:
        value = from_json(written, allow_inf_nan=False)
    except ValueError:
        return to_json(text)
    return written if "string" not in types or types & _TYPE_NAMES.get(type(value), set()) else to_json(text)


def _types(schema: object) -> set[str]:
    """The types that a schema, or a list of alternatives, allows. Empty if it does not say."""
    if isinstance(schema, dict):
        schema = [schema.get(key) for key in ("type", "anyOf", "oneOf")]
    if isinstance(schema, list):
        return {name for alternative in schema for name in _types(alternative)}
    return {schema} if isinstance(schema, str) else set()


def to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
