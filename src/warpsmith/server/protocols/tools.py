"""Tools and the choice among them, as OpenAI's two APIs give them."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from warpsmith.chat.formats import Chat, Json, Tool
from warpsmith.chat.formats.base import described
from warpsmith.chat.limits import TOOL_NAME
from warpsmith.server.protocols.fields import Part
from warpsmith.server.protocols.reply import to_json

ToolName = Annotated[str, Field(pattern=TOOL_NAME, max_length=256)]
Mode = Literal["auto", "none", "required"]


class Function(Part):
    name: ToolName
    description: str | None = None
    parameters: Json = Field(default={"type": "object", "properties": {}})
    strict: bool = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


def with_choice(chat: Chat, mode: Mode, *, named: str | None = None, allowed: Iterable[str] | None = None) -> Chat:
    """`named` is the one tool that must be called. Tools that are not `allowed` stay in the prompt, for its cache."""
    return replace(
        chat,
        tools=[] if mode == "none" else chat.tools,
        must_call=mode == "required",
        named_tool=named,
        allowed=None if allowed is None else frozenset(allowed),
        one_call=chat.one_call or named is not None,
    )


def announcement(tool: Tool) -> str:
    """What the model is told of a tool that joins a conversation, in the place where it does."""
    return f"This tool can now be called like the others: {to_json(described(tool))}"
