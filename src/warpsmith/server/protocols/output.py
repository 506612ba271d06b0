"""The fields that ask for JSON or for a match of a regular expression."""

from typing import Literal

from pydantic import Field

from warpsmith.chat.formats import Json, Output
from warpsmith.server.protocols.fields import Part, Settings
from warpsmith.server.request import HttpError


class _Named(Part):
    json_schema: Json | None = Field(None, validation_alias="schema")


class ResponseFormat(_Named):
    """The chat API has the schema one level down, and the other two APIs have it beside the type."""

    type: Literal["text", "json_object", "json_schema"]
    nested: _Named = Field(_Named(json_schema=None), validation_alias="json_schema")

    def output(self) -> Output | None:
        schema = self.json_schema if self.nested.json_schema is None else self.nested.json_schema
        if self.type == "json_schema" and schema is None:
            raise HttpError(400, "the format has the type json_schema, and its schema is missing")
        return None if self.type == "text" else Output({"type": "object"} if schema is None else schema)


class StructuredOutputs(Settings):
    """vLLM's field. No vendor's API has one for a regular expression."""

    aliases = {"json": "json_schema"}  # noqa: RUF012

    json_schema: Json | None = None
    regex: str | None = None

    def output(self) -> Output:
        return Output(self.json_schema, self.regex)
