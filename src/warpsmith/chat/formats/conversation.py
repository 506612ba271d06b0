"""A conversation, in no family's and no API's terms."""

from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None
    parameters: Json  # a JSON schema
    strict: bool = False  # whether every call is held to it, and not only a forced one


@dataclass(frozen=True)
class Output:
    """What an answer's text must match: one of the two."""

    schema: Json | None = None
    regex: str | None = None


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
    output: Output | None = None
    thinking_budget: int | None = None  # the tokens after which reasoning is closed
    keeps_reasoning: bool = False  # whether the template is asked to print that of earlier answers

    @property
    def offered(self) -> list[Tool]:
        """The tools that the answer may call. Of two with one name, the later counts."""
        return list({tool.name: tool for tool in self.tools if self.named_tool in (None, tool.name)}.values())

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar holds the answer."""
        return self.must_call or self.output is not None or any(tool.strict for tool in self.tools)
