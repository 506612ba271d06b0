"""A conversation, in no family's and no API's terms."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Json  # a JSON schema


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: Json | str  # text, if what the model wrote is not a JSON object


@dataclass
class Turn:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str | None = None  # the call that a tool's turn answers
    name: str | None = None


@dataclass(frozen=True)
class Chat:
    turns: list[Turn]
    tools: list[Tool] = field(default_factory=list)
    must_call: bool = False
    named_tool: str | None = None  # the one that it must call
    one_call: bool = False  # the answer ends where a second call would begin
    begun: str = ""  # the start of the answer, for the model to continue
    effort: str | None = None  # of reasoning, in OpenAI's words
    variables: Json = field(default_factory=dict)  # for the chat template
