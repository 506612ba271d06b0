"""Grammars for a call's arguments in the families that do not write them as JSON.

The usual shapes of a schema get the family's own form. Any other part is written as JSON, which llguidance holds to
the schema and which these families' readers also take.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from warpsmith.chat.formats.conversation import Json, Tool
from warpsmith.chat.formats.lark import ANY_TEXT, CHARACTER, Lark, one_of, quoted
from warpsmith.chat.formats.literals import QUOTE
from warpsmith.chat.formats.schema import ANY, WRITTEN_AS_JSON, Schema, Types, type_of

_KEYWORDS = re.compile(  # those that can make a value invalid
    r"type|enum|const|format|pattern|multipleOf|required|not|if|(all|any|one)Of|\$(dynamicR|recursiveR|r)ef|"
    r"(min|max|exclusiveM|depend|unevaluated|additional).*|(prefixI|uniqueI|i)tems|contains|propert.*|patternProperties"
)
_KEY = re.compile(r"[\w.$@-]+")
_LOCAL_REFERENCE = re.compile(r'"\$ref": "#(?=["/])')
_OBJECT: Json = {"type": "object"}
_NULL: Json = {"const": None}
_MAX_MEMBERS = _MAX_BRANCHES = 256
_MAX_DEPTH = 16


class Member(NamedTuple):
    key: str
    part: Json
    required: bool


class Parameters(Schema):
    """A tool's schema, when a grammar holds the model to it."""

    def __init__(self, tool: Tool) -> None:
        super().__init__(tool.parameters)
        self.tool = tool

    @cached_property
    def _member_parts(self) -> dict[str, Json]:
        return {member.key: member.part for member in self.members(self.root) or ()}

    def types(self, parameter: str) -> Types:
        """The types that a value's bare text may stand for, if it is bare."""
        part = self._member_parts.get(parameter, {})
        if not _keywords(self.resolved(part)):
            return ANY
        if self.bare(part) is None:
            return WRITTEN_AS_JSON
        return frozenset({"string", "null"} if _NULL in self.branches(part) else {"string"})

    def json(self, lark: Lark, part: Json | None = None) -> str:
        """The arguments as JSON, or one `part` of them. A tool that is not strict is held to as much as can be."""
        if part is None:
            schema, loosest = self.root | _OBJECT, _OBJECT
        else:
            schema, loosest = self._standing_alone(part), {}
        subject = f"the schema of the tool {self.tool.name}"
        return lark.json(schema, subject, param="tools", otherwise=None if self.tool.strict else loosest)

    def resolved(self, part: Json) -> Json:
        for _ in range(_MAX_DEPTH):
            if _keywords(part) != {"$ref"} or not isinstance(target := self.target(part), dict):
                break
            part = target
        return part

    def members(self, part: Json) -> list[Member] | None:
        """Those of an object that only lists its properties. They are all that a call may then have."""
        is_root, part = part is self.root, self.resolved(part)
        properties, required = part.get("properties"), part.get("required", [])
        if not (
            _keywords(part) <= {"type", "properties", "required", "additionalProperties"}
            and (is_root or part.get("type") == "object")
            and isinstance(properties, dict)
            and len(properties) <= _MAX_MEMBERS
            and (properties or not part.get("additionalProperties"))
            and all(_KEY.fullmatch(key) and isinstance(each, dict) for key, each in properties.items())
            and isinstance(required, list)
            and all(isinstance(key, str) and key in properties for key in required)
        ):
            return None
        needed = set(required)
        return [Member(key, each, key in needed) for key, each in properties.items()]

    def branches(self, part: Json) -> list[Json]:
        """Schemas that together allow what `part` does, as far as possible with one type or value each."""
        part = self.resolved(part)
        listed = part["anyOf"] if _keywords(part) == {"anyOf"} else None
        if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
            listed = [part]
        found = list(islice((one for each in listed for one in _split(self.resolved(each))), _MAX_BRANCHES + 1))
        return found if 0 < len(found) <= _MAX_BRANCHES else [part]

    def bare(self, part: Json) -> str | None:
        """The pattern of a value with no quotes: of one that may be anything, or else only a plain string or null."""
        if not _keywords(self.resolved(part)):
            return ANY_TEXT
        patterns = ['"null"' if branch == _NULL else _string(branch) for branch in self.branches(part)]
        return None if None in patterns else one_of(filter(None, patterns))

    def _standing_alone(self, part: Json) -> Json:
        """`part`, with all that it may refer to."""
        if '"$ref"' not in json.dumps(part):
            return part
        root = {key: value for key, value in self.root.items() if key not in ("$schema", "$id", "id")}
        moved, root = json.loads(_LOCAL_REFERENCE.sub(r"\g<0>/$defs/tool", json.dumps([part, root])))
        return {**moved, "$defs": {"tool": root}}


def tagged(lark: Lark, schema: Parameters, before: str, after: str, tags: tuple[str, ...] = ()) -> str | None:
    """Each value between two tags, as Qwen's XML and GLM have it. `before` has {} for the key.

    Nothing can be escaped there, so a bare string holds none of `tags`. It is None if only JSON will do.
    """
    if (members := schema.members(schema.root)) is None:
        return None
    written = []
    for key, part, required in members:
        if (pattern := schema.bare(part)) is None:
            value = f"{schema.json(lark, part)} {lark.literal(after)}"
        else:
            value = lark.text(after, pattern=pattern, without=tags)
        written.append(f"({lark.literal(before.format(key))} {value}){'' if required else '?'}")
    return " ".join(written)


class GemmaValues:
    """Gemma's form: bare keys in alphabetical order, and strings between quote tokens."""

    def __init__(self, lark: Lark, schema: Parameters) -> None:
        self._lark, self._schema = lark, schema
        self._rules: dict[int, str] = {}  # by the identity of each part, which may refer to itself

    def arguments(self) -> str:
        members = self._schema.members(self._schema.root)
        return self._schema.json(self._lark) if members is None else self._object(members, 0)

    def _value(self, part: Json, depth: int) -> str:
        part = self._schema.resolved(part)
        if depth > _MAX_DEPTH:
            return self._schema.json(self._lark, part)
        if id(part) not in self._rules:
            name = self._rules[id(part)] = self._lark.rule()
            branches = self._schema.branches(part) if _keywords(part) else [{"type": "string"}, part]
            self._lark.define(name, one_of(self._branch(branch, depth + 1) for branch in branches))
        return self._rules[id(part)]

    def _branch(self, part: Json, depth: int) -> str:
        lark = self._lark
        if (pattern := _string(part)) is not None:
            return f"{lark.literal(QUOTE)} {lark.text(QUOTE, pattern=pattern)}"
        if (members := self._schema.members(part)) is not None:
            return self._object(members, depth)
        if (counts := _counts(part, "array", "Items", "items")) and isinstance(part.get("items"), dict):
            item, (least, most) = self._value(part["items"], depth), counts
            more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
            return f'"[" ({item} {more}){"" if least else "?"} "]"'
        return self._schema.json(lark, part)

    def _object(self, members: list[Member], depth: int) -> str:
        first = rest = ""  # the members from one on, where none has come yet and where some have
        for key, part, required in sorted(members, key=lambda member: member.key.lower(), reverse=True):
            pair = f"{quoted(f'{key}:')} {self._value(part, depth)}"
            first = self._lark.rule(f"{pair} {rest}" if required else f"{pair} {rest} | {first}")
            rest = self._lark.rule(f'("," {pair}){"" if required else "?"} {rest}')
        return f'"{{" {first} "}}"'


def _keywords(part: Json) -> set[str]:
    return set(filter(_KEYWORDS.fullmatch, part))


def _split(part: Json) -> Iterator[Json]:
    kinds = part.get("type", sorted(ANY))
    kinds = kinds if isinstance(kinds, list) else [kinds]
    listed = _keywords(part) - {"type"}
    values = [part["const"]] if listed == {"const"} else part["enum"] if listed == {"enum"} else None
    if isinstance(values, list) and all(type_of(value) in kinds for value in values):
        yield from ({"const": value} for value in values)
    elif "type" in part and not listed & {"const", "enum", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}:
        yield from (_NULL if kind == "null" else part | {"type": kind} for kind in kinds)
    else:
        yield part


def _string(part: Json) -> str | None:
    """The pattern of a string that is constant, or is limited only in its length."""
    if _keywords(part) == {"const"} and isinstance(text := part["const"], str) and text and "<" not in text:
        return quoted(text)
    counts = _counts(part, "string", "Length")
    return counts and f"/{CHARACTER}{{{counts[0]},{counts[1] or ''}}}/"


def _counts(part: Json, kind: str, unit: str, *others: str) -> tuple[int, int | None] | None:
    """The least and the greatest length of a `kind` of value, if no keywords but those and `others` limit it."""
    least, most = part.get(f"min{unit}", 0), part.get(f"max{unit}")
    if part.get("type") != kind or not _keywords(part) <= {"type", f"min{unit}", f"max{unit}", *others}:
        return None
    sound = type(least) is int and 0 <= least < 2**31 and (most is None or type(most) is int)
    return (least, most) if sound and (most is None or max(least, 1) <= most < 2**31) else None
