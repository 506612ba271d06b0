"""What a tool's JSON schema says of the types of its parameters."""

from functools import cached_property
from urllib.parse import unquote

from warpsmith.chat.formats.conversation import Json

Types = frozenset[str]

ANY: Types = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
WRITTEN_AS_JSON: Types = frozenset()  # in their place, for a value that a grammar holds to JSON

_NAMES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_DEPTH = 64  # of references and combinations, one inside another


def type_of(value: object) -> str:
    return _NAMES.get(type(value), "string")


class Schema:
    """A tool's schema. A part that is malformed or refers to itself allows every type."""

    def __init__(self, root: Json) -> None:
        self.root = root
        self._known: dict[int, Types] = {}  # by the identity of each part

    @cached_property
    def parameters(self) -> dict[str, Types]:
        found: dict[str, Types] = {}
        parts: list[object] = [self.root]
        seen = set()
        while parts:
            if isinstance(part := parts.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                parts += [self.target(part), *_list(part, "allOf"), *_list(part, "anyOf"), *_list(part, "oneOf")]
                properties = part.get("properties")
                for name, each in properties.items() if isinstance(properties, dict) else ():
                    before, types = found.get(name, ANY), self._types(each)
                    found[name] = before & types if ANY in (before, types) else before | types
        return found

    def types(self, parameter: str) -> Types:
        return self.parameters.get(parameter) or self._types(self.root.get("additionalProperties"))

    def _types(self, part: object, depth: int = 0) -> Types:
        if not isinstance(part, dict) or depth > _MAX_DEPTH:
            return ANY
        if id(part) not in self._known:
            self._known[id(part)] = ANY
            names = {name for name in _list(part, "type") or [part.get("type")] if isinstance(name, str)}
            limits: list[set[str] | Types] = [names | {"integer"} if "number" in names else names & ANY]
            limits.append(set(map(type_of, [part["const"]] if "const" in part else _list(part, "enum"))))
            limits += [self._types(each, depth + 1) for each in (self.target(part), *_list(part, "allOf"))]
            for key in ("anyOf", "oneOf"):
                limits.append({name for each in _list(part, key) for name in self._types(each, depth + 1)})
            types = ANY.intersection(*filter(None, limits)) or ANY
            self._known[id(part)] = types | {"null"} if part.get("nullable") is True else types
        return self._known[id(part)]

    def target(self, part: Json) -> object:
        """What its $ref points at, if that is in this schema."""
        reference = part.get("$ref")
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            return None
        target: object = self.root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = target[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(target) else None
            else:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def _list(part: Json, key: str) -> list[object]:
    value = part.get(key)
    return value if isinstance(value, list) else []
