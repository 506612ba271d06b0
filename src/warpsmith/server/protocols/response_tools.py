"""The tools of the Responses API. A model knows only functions, so namespaces and custom tools are made into those."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from warpsmith.chat.formats import Json, Tool
from warpsmith.server.protocols.fields import Items, Part, Skipped, skipping
from warpsmith.server.protocols.parser import arguments_of
from warpsmith.server.protocols.tools import Function, ToolName

INPUT = "input"  # the one parameter of the function that stands for a custom tool


class _Function(Function):
    type: Literal["function"]


class _Format(Part):
    syntax: str = ""
    definition: str = ""


class _Custom(Part):
    """A tool that takes free text. The model is shown its grammar, and is not held to it."""

    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: _Format = _Format()

    def tool(self) -> Tool:
        grammar = self.format.definition and f" It follows this {self.format.syntax} grammar:\n{self.format.definition}"
        text = {"type": "string", "description": f"The tool's raw input.{grammar}"}
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT], "additionalProperties": False}
        return Tool(self.name, self.description, parameters)


_skip_hosted = BeforeValidator(skipping(lambda kind: kind not in ("function", "custom", "namespace")))


class _Namespace(Part):
    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[Annotated[_Function | _Custom | Skipped, Field(discriminator="type"), _skip_hosted]]


Offered = Annotated[_Function | _Custom | _Namespace | Skipped, Field(discriminator="type"), _skip_hosted]


class Address(NamedTuple):
    """A tool as the client knows it."""

    namespace: str | None
    name: str
    is_custom: bool = False


class Toolbox:
    """Gives each tool the name that the model sees: its own, or with its namespace if an earlier tool has that."""

    def __init__(self) -> None:
        self.tools: list[Tool] = []
        self.addresses: dict[str, Address] = {}
        self._names: dict[tuple[str | None, str], str] = {}

    def add(self, offered: Iterable[Offered], *, listed: bool = True) -> list[Tool]:
        """Returns the tools that it made."""
        start = len(self.tools)
        for each in offered:
            if isinstance(each, _Namespace):
                members = (tool for tool in each.tools if not isinstance(tool, Skipped))
                for index, member in enumerate(members):
                    self._add(member, each.name, "" if index else each.description, listed)
            elif not isinstance(each, Skipped):
                self._add(each, None, "", listed)
        return self.tools[start:]

    def name_of(self, namespace: str | None, name: str) -> str:
        return self._names.get((namespace, name), name)

    def _add(self, offered: _Function | _Custom, namespace: str | None, preamble: str, listed: bool) -> None:
        tool = offered.tool()
        if (key := (namespace, tool.name)) not in self._names:
            self._names[key] = f"{namespace or 'functions'}__{tool.name}" if tool.name in self.addresses else tool.name
        name = self._names[key]
        description = tool.description
        if namespace not in (None, "functions"):  # which is the default
            description = "\n".join(filter(None, (f"In the namespace {namespace}. {preamble}".strip(), description)))
        self.addresses[name] = Address(namespace, tool.name, isinstance(offered, _Custom))
        self.tools.append(replace(tool, name=name, description=description, listed=listed))


def custom_input(arguments: str) -> str:
    """The text for a custom tool, from the call that the model wrote. It may have misnamed the parameter."""
    parsed: Json | str = arguments_of(arguments)
    if isinstance(parsed, str):
        return ""  # the call is not finished
    return next((value for value in (parsed.get(INPUT), *parsed.values()) if isinstance(value, str)), "")
