"""Check a JSON body, and name the field that is wrong."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails

from warpsmith.chat.formats import Json
from warpsmith.chat.limits import MAX_STOP_LENGTH, MAX_STOPS
from warpsmith.errors import shown
from warpsmith.server.protocols.parser import Parser
from warpsmith.server.request import HttpError
from warpsmith.validation import requirement

_Item = TypeVar("_Item")
Items = Annotated[list[_Item], Field(fail_fast=True)]  # each error takes a kilobyte, and only one is reported


class Part(BaseModel):
    """An object in a conversation. Clients send answers back whole, so unknown fields pass. A null is an absence."""

    model_config = ConfigDict(strict=True, extra="ignore")

    harmless: ClassVar[Sequence[str]] = ()  # fields that cannot change the answer
    neutral: ClassVar[Json] = {}  # fields that we lack, each with the value at which it does nothing
    aliases: ClassVar[Mapping[str, str]] = {}  # other servers' names for our fields

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        kept = {key: value for key, value in fields.items() if value is not None}
        for key in cls.harmless:
            kept.pop(key, None)
        for key, value in cls.neutral.items():
            if kept.get(key) == value:
                del kept[key]
        for alias, name in cls.aliases.items():
            if alias in kept:
                kept.setdefault(name, kept.pop(alias))
        return cls._to_check(kept)

    @classmethod
    def _to_check(cls, fields: Json) -> Json:
        return fields


class Settings(Part):
    """An object of options. One that is unknown might change the answer, so it is refused."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def _to_check(cls, fields: Json) -> Json:
        """One unknown field is enough for the error."""
        known = cls.model_fields
        unknown = next((key for key in fields if key not in known), None)
        return {key: value for key, value in fields.items() if key in known or key == unknown}

    @classmethod
    def parse(cls, body: bytes) -> Self:
        parser = Parser()
        fields = parser.body(body)
        try:
            return cls.model_validate(fields, context=parser)
        except ValidationError as error:
            raise _explain(error.errors(include_url=False)[0], fields) from None


class Skipped(Part):
    """A tool that the vendor would run, or a record of one. The model is told nothing of it."""

    type: Literal["skipped"]


def skipping(is_skipped: Callable[[str], object]) -> Callable[[object], object]:
    """A validator for a union with `Skipped` in it, which takes the types that `is_skipped`."""

    def validate(part: object) -> object:
        kind = part.get("type") if isinstance(part, dict) else None
        return {"type": "skipped"} if isinstance(kind, str) and is_skipped(kind) else with_short_type(part)

    return validate


def _as_stops(value: object) -> object:
    """An empty string is how some clients say that there is none."""
    stops = [value] if isinstance(value, str) else value
    return [stop for stop in stops if stop != ""] if isinstance(stops, list) and len(stops) <= MAX_STOPS else stops


def with_short_type(part: object) -> object:
    """Pydantic's error for a union's unknown type holds several copies of it, however long."""
    if not isinstance(part, dict) or (isinstance(kind := part.get("type", ""), str) and len(kind) <= 100):
        return part
    return part | {"type": shown(kind)}


def _parse_arguments(text: object, info: ValidationInfo) -> object:
    if not isinstance(text, str):
        raise ValueError("it should be a string of JSON")
    assert isinstance(info.context, Parser)
    return info.context.arguments(text)


Arguments = Annotated[Json | str, PlainValidator(_parse_arguments)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
Stops = Annotated[Items[Stop], Field(max_length=MAX_STOPS), BeforeValidator(_as_stops)]
Count = Annotated[int, Field(ge=1)]
Limit = Annotated[Count | None, BeforeValidator(lambda value: None if value == -1 else value)]  # llama.cpp's -1
Alternatives = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _explain(error: ErrorDetails, fields: object) -> HttpError:
    name, kind, context = _name(error, fields), error["type"], error.get("ctx", {})
    value = shown(error["input"])
    match kind:
        case "missing":
            value, fault = "", "missing"
        case "extra_forbidden":
            fault = ", which this server does not support"
        case "literal_error":
            fault = f"; this server supports only {context['expected']}"
        case "union_tag_invalid":
            tags = context["expected_tags"].replace(", 'skipped'", "")
            value, fault = f"of the type {context['tag']!r:.60}", f"; this server supports {tags:.200}"
        case _:
            fault = f"; {requirement(error)}"
    subject, code = name or "the body", "unsupported_parameter" if kind == "extra_forbidden" else None
    reason = f"{subject} is {value if kind == 'union_tag_invalid' or not value else '...'}{fault}"
    return HttpError(400, f"{subject} is {value}{fault}", param=name or None, code=code, reason=reason)


def _name(error: ErrorDetails, fields: Any) -> str:
    """Like messages[0].content. Pydantic's path also has the members of unions, which are not in the body."""
    name, path = "", error["loc"]
    for index, step in enumerate(path):
        if isinstance(fields, list) and isinstance(step, int) and step < len(fields):
            name, fields = f"{name}[{step}]", fields[step]
        elif isinstance(fields, dict):
            last = all(isinstance(later, int) for later in path[index + 1 :])  # a lone value may have become a list
            if isinstance(fields.get(step), dict | list) or (last and (step in fields or error["type"] == "missing")):
                name, fields = f"{name}.{step!s:.100}", fields.get(step)
    return name.removeprefix(".")
