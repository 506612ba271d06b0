"""POST /v1/messages: Anthropic's API."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Tool, Turn
from warpsmith.server.protocols.content import Content, Readable, as_parts, system_text
from warpsmith.server.protocols.errors import THREAD_NOT_FOUND, anthropic_error
from warpsmith.server.protocols.fields import Count, Effort, Items, Part, Settings, Skipped, Stops, skipping
from warpsmith.server.protocols.output import ResponseFormat
from warpsmith.server.protocols.parser import arguments_of
from warpsmith.server.protocols.reply import Block, ConversationBody, Frames, Reply, frame
from warpsmith.server.protocols.tools import Mode, ToolName, announcement, with_choice
from warpsmith.server.request import HttpError, Request

_REASONS = {None: None, "end": "end_turn", "stop_string": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_MODES: dict[str, Mode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_HOSTED_BLOCKS = ("server_tool_use", "mcp_tool_use", "mcp_tool_listing", "browser_state", "fallback")
_REMINDERS = ("<system-reminder>", "Tool loaded.")  # what Claude Code adds to tool results of its own accord


class _Thinking(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _Tool(Part):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False
    defer_loading: bool = False

    def tool(self, *, listed: bool) -> Tool:
        return Tool(self.name, self.description, self.input_schema, self.strict, listed)


def _with_type(tool: object) -> object:
    return tool | {"type": tool.get("type") or "custom"} if isinstance(tool, dict) else tool


_Offered = Annotated[
    _Tool | Skipped,
    Field(discriminator="type"),
    BeforeValidator(skipping(lambda kind: kind != "custom")),
    BeforeValidator(_with_type),
]


class _ToolReference(Part):
    type: Literal["tool_reference"]
    tool_name: str


class _Changed(Part):
    name: str = ""
    definition: _Offered | None = None


class _ToolChange(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: _Changed


class _Toolbox:
    """The tools, as a conversation loads and removes them. None of that changes the start of the prompt."""

    def __init__(self, tools: list[_Tool | Skipped]) -> None:
        self._known = {tool.name: tool for tool in tools if isinstance(tool, _Tool)}
        # Deferred tools may be waiting for the vendor's own search, which is skipped.
        defers = len(self._known) == len(tools)
        self.tools = [tool.tool(listed=True) for tool in self._known.values() if not (defers and tool.defer_loading)]
        self.allowed = {tool.name for tool in self.tools}
        self._shown = set(self.allowed)  # each definition is written once, however often its tool comes back

    def text_of(self, block: "Readable | _ToolReference | _ToolChange") -> str:
        """What the model reads in place of `block`. A tool that it refers to is loaded or removed."""
        if isinstance(block, _ToolReference):
            return self._load(block.tool_name)
        if not isinstance(block, _ToolChange):
            return block.text
        if block.type == "tool_removal":
            self.allowed.discard(block.tool.name)
            return f"The tool {block.tool.name} can no longer be called."
        if isinstance(tool := block.tool.definition, _Tool):
            self._known[tool.name] = tool
            self._shown.discard(tool.name)
        return self._load(tool.name if isinstance(tool, _Tool) else block.tool.name)

    def _load(self, name: str) -> str:
        if name not in self._known:
            return f"The tool {name} is not available."
        self.allowed.add(name)
        if name in self._shown:
            return f"The tool {name} can be called."
        self.tools.append(self._known[name].tool(listed=False))
        self._shown.add(name)
        return announcement(self.tools[-1])


_skip_hosted = BeforeValidator(skipping(lambda kind: kind in _HOSTED_BLOCKS or kind.endswith("_tool_result")))
_Returned = Annotated[Readable | _ToolReference | Skipped, Field(discriminator="type"), _skip_hosted]


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_Returned], BeforeValidator(as_parts)] = Field(default=[])
    is_error: bool = False

    def turn(self, toolbox: _Toolbox) -> Turn:
        """The result as a turn. No template has a flag for a failure, so the text says it."""
        text = "\n".join(toolbox.text_of(block) for block in self.content if not isinstance(block, Skipped))
        return Turn("tool", "Error: " * self.is_error + text, call_id=self.tool_use_id)


_Block = Annotated[
    Readable | _Thinking | _ToolUse | _ToolResult | _ToolChange | Skipped, Field(discriminator="type"), _skip_hosted
]


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(as_parts)]

    def turns(self, toolbox: _Toolbox) -> list[Turn]:
        """The message as turns. This API has tool results inside a user's message, and templates have them apart."""
        results = [block.turn(toolbox) for block in self.content if isinstance(block, _ToolResult)]
        texts = [toolbox.text_of(block) for block in self.content if isinstance(block, Readable | _ToolChange)]
        reasoning = "".join(block.thinking for block in self.content if isinstance(block, _Thinking))
        calls = [Call(block.id, block.name, block.input) for block in self.content if isinstance(block, _ToolUse)]
        if results and all(text.startswith(_REMINDERS) for text in texts):
            # A user's turn would make the template drop the reasoning so far, and with it the cached prefix.
            results[-1].content = "\n\n".join([results[-1].content, *texts])
            return results
        return (
            []
            if self.role == "system" and not texts
            else [*results, Turn(self.role, "\n".join(texts), reasoning, calls)]
        )


class _ToolChoice(Settings):
    type: Literal["auto", "none", "any", "tool"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingSettings(Settings):
    harmless = ("block_binding", "display")

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = None


class _OutputSettings(Settings):
    harmless = ("task_budget",)

    effort: Effort | None = None
    format: ResponseFormat | None = None


class _Edit(Part):
    type: str = ""
    keep: object = None


class _ContextManagement(Part):
    """Edits that would save the client tokens. None is made, but one says whether to keep old reasoning."""

    edits: Items[_Edit] = Field(default=[])

    def keeps_reasoning(self, *, by_default: bool) -> bool:
        kept = (edit.keep in ("all", {"type": "all"}) for edit in self.edits if edit.type.startswith("clear_thinking"))
        return next(kept, by_default)


class MessagesBody(ConversationBody):
    harmless = (
        *ConversationBody.harmless,
        *("billing_policy", "cache_control", "diagnostics", "fallbacks", "inference_geo", "speed"),
        *("container", "mcp_servers"),  # for hosted tools
        "safeguards",  # Claude Code sees that no verdict comes back, and checks the calls itself
    )

    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_tokens: Count
    system: Content = Field(default=[])
    stop_sequences: Stops = Field(default=[])
    tools: Items[_Offered] = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingSettings | None = None
    output_config: _OutputSettings = _OutputSettings()
    output_format: ResponseFormat | None = None  # where the format stood while it was in beta
    context_management: _ContextManagement = _ContextManagement()

    @classmethod
    def _to_check(cls, fields: Json) -> Json:
        """A thread is created as asked and is forgotten at once, since nothing is stored."""
        if isinstance(thread := fields.get("thread"), dict) and thread.get("type") == "continue":
            message = "this server stores no threads; send the whole conversation"
            raise HttpError(404, message, param="thread", code=THREAD_NOT_FOUND)
        return super()._to_check({key: value for key, value in fields.items() if key != "thread"})

    def request(self) -> Request:
        choice, toolbox = self.tool_choice, _Toolbox(self.tools)
        if choice.type == "tool" and not choice.name:
            raise HttpError(400, "tool_choice.name is missing", param="tool_choice.name")
        turns = [Turn("system", system)] if (system := system_text(self.system)) else []
        turns += [turn for message in self.messages for turn in message.turns(toolbox)]
        chat = Chat(
            turns,
            toolbox.tools,
            one_call=choice.disable_parallel_tool_use,
            effort=self._effort(),
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
            keeps_reasoning=self.context_management.keeps_reasoning(by_default=bool(toolbox.tools)),
        )
        if turns and turns[-1].role == "assistant" and not turns[-1].calls:
            chat = replace(chat, turns=turns[:-1], begun=turns[-1].content)
        named = choice.name if choice.type == "tool" else None
        chat = with_choice(chat, _MODES[choice.type], named=named, allowed=toolbox.allowed)
        chat = self.completed(chat, self.output_config.format or self.output_format)
        return Request(chat, self.options(self.max_tokens), self.stop_sequences)

    def replies(self, answers: list[Answer], model_name: str) -> list[Reply]:
        return [_MessagesReply(answer, model_name) for answer in answers]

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
