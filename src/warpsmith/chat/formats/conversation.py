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
    listed: bool = True  # if not, the conversation's own text describes it, and the start of the prompt stays the same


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
    allowed: frozenset[str] | None = None  # the only ones that it may call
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
        tools = (tool for tool in self.tools if self.allowed is None or tool.name in self.allowed)
        return list({tool.name: tool for tool in tools if self.named_tool in (None, tool.name)}.values())

    @property
    def listed(self) -> list[Tool]:
        """The tools for the template. It says how to write a call only if it has some."""
        return [tool for tool in self.tools if tool.listed] or self.tools

    @property
    def is_constrained(self) -> bool:
        """Whether a grammar holds the answer."""
        return self.must_call or self.output is not None or any(tool.strict for tool in self.offered)
