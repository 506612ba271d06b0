"""POST /v1/messages: Anthropic's API."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Tool, Turn
from warpsmith.server.protocols.errors import anthropic_error
from warpsmith.server.protocols.fields import (
    Content,
    Count,
    Effort,
    Items,
    Part,
    Settings,
    Stops,
    Text,
    ToolName,
    as_parts,
    joined,
    with_short_type,
)
from warpsmith.server.protocols.parser import arguments_of
from warpsmith.server.protocols.reply import Block, Body, Frames, Reply, frame
from warpsmith.server.request import HttpError, Request

_REASONS = {None: None, "end": "end_turn", "stop_string": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class _Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Content = Field(default=[])
    is_error: bool = False

    def turn(self) -> Turn:
        """The result as a turn. No template has a flag for a failure, so the text says it."""
        return Turn("tool", "Error: " * self.is_error + joined(self.content), call_id=self.tool_use_id)


_Block = Annotated[
    Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type"), BeforeValidator(with_short_type)
]


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(as_parts)]

    def turns(self) -> list[Turn]:
        """The message as turns. This API has tool results inside a user's message, and templates have them apart."""
        results = [block.turn() for block in self.content if isinstance(block, _ToolResult)]
        texts = [block for block in self.content if isinstance(block, Text)]
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, _Thinking))
        calls = [Call(block.id, block.name, block.input) for block in self.content if isinstance(block, _ToolUse)]
        return results if results and not texts else [*results, Turn(self.role, joined(texts), reasoning, calls)]


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: Literal[False] = False


class _ToolChoice(Settings):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(Settings):
    harmless = ("display",)

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None  # a target, for which no template has a place


class _OutputSettings(Settings):
    effort: Effort | None = None


class MessagesBody(Body):
    harmless = ("cache_control", "diagnostics", "inference_geo", "metadata", "service_tier", "speed")
    neutral: ClassVar[Json] = {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}

    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_tokens: Count
    system: Content = Field(default=[])
    stop_sequences: Stops = Field(default=[])
    tools: Items[_Tool] = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSettings | None = None
    output_config: _OutputSettings = _OutputSettings()
    chat_template_kwargs: Json = Field(default={})

    def request(self) -> Request:
        choice = self.tool_choice
        if choice.type == "tool" and not choice.name:
            raise HttpError(400, "tool_choice.name is missing", param="tool_choice.name")
        turns = [Turn("system", joined(self.system))] if self.system else []
        turns += [turn for message in self.messages for turn in message.turns()]
        begun = turns.pop().content if turns[-1].role == "assistant" and not turns[-1].calls else ""
        tools = [Tool(tool.name, tool.description, tool.input_schema) for tool in self.tools]
        chat = Chat(
            turns,
            tools=[] if choice.type == "none" else tools,
            must_call=choice.type in ("any", "tool"),
            named_tool=choice.name if choice.type == "tool" else None,
            one_call=choice.disable_parallel_tool_use or choice.type == "tool",
            begun=begun,
            effort=self._effort(),
            variables=self.chat_template_kwargs,
        )
        return Request(chat, self.options(self.max_tokens), self.stop_sequences)

    def reply(self, answer: Answer, model_name: str) -> Reply:
        return _MessagesReply(answer, model_name)

    def _effort(self) -> str | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"


class _MessagesReply(Reply):
    def whole(self) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [_content(block) for block in self.blocks],
            **self._stop(),
            "usage": self._usage(),
        }

    def started(self) -> Frames:
        yield _event("message_start", message=self.whole())

    def opened(self, block: Block) -> Frames:
        yield _event("content_block_start", index=block.index, content_block=_content(block))

    def grew(self, block: Block, text: str, scores: list[TokenLogprob]) -> Frames:
        kind, key = _DELTAS[block.kind]
        yield _event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def closed(self, block: Block) -> Frames:
        yield _event("content_block_stop", index=block.index)

    def ended(self) -> Frames:
        yield _event("message_delta", delta=self._stop(), usage=self._usage())
        yield _event("message_stop")

    def failed(self, error: HttpError) -> Frames:
        yield frame(anthropic_error(error), "error")

    def _stop(self) -> Json:
        answer = self.answer
        found = answer.stops.found if answer.ending == "stop_string" else None
        return {"stop_reason": _REASONS[answer.ending], "stop_sequence": found}

    def _usage(self) -> Json:
        """The token counts. Unlike OpenAI's, the input tokens leave out the cached ones."""
        answer = self.answer
        return {
            "input_tokens": answer.prompt_tokens - answer.cached_tokens,
            "cache_read_input_tokens": answer.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": answer.tokens,
        }


def _event(kind: str, **fields: object) -> str:
    return frame({"type": kind, **fields}, kind)


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = arguments_of(block.text)
    whole = arguments if isinstance(arguments, dict) else {}  # a call that was cut short has none
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": whole}
