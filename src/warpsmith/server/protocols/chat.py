"""POST /v1/chat/completions."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Turn
from warpsmith.server.protocols.choices import ChoiceReply, Choices, ChoicesBody
from warpsmith.server.protocols.content import Content, joined, system_text
from warpsmith.server.protocols.fields import Alternatives, Arguments, Effort, Items, Limit, Part, Skipped, skipping
from warpsmith.server.protocols.reply import Block, ConversationBody, Frames, Reply, logprobs_of
from warpsmith.server.protocols.tools import Function, Mode, with_choice
from warpsmith.server.request import HttpError, Request


class _Called(Part):
    name: str
    arguments: Arguments = Field(default={})


class _ToolCall(Part):
    type: Literal["function"] = "function"
    id: str = ""
    function: _Called


class _Message(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[_ToolCall] = Field(default=[])
    tool_call_id: str | None = None
    name: str | None = None

    def turn(self, index: int) -> Turn:
        if self.content is None and self.role != "assistant":
            raise HttpError(400, f"messages[{index}].content is missing", param=f"messages[{index}].content")
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        text = (system_text if role == "system" else joined)(self.content or [])
        return Turn(role, text, self.reasoning, calls, self.tool_call_id, self.name)


class _Tool(Part):
    type: Literal["function"]
    function: Function


class _Allowed(Part):
    mode: Mode
    tools: Items[_Tool]


class _AllowedChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


_Offered = Annotated[
    _Tool | Skipped,
    Field(discriminator="type"),
    BeforeValidator(skipping(lambda kind: kind not in ("function", "custom"))),
]


class ChatBody(ChoicesBody, ConversationBody):
    harmless = (*ChoicesBody.harmless, "prediction", "verbosity", "web_search_options", "reasoning_format")
    neutral: ClassVar[Json] = {**ChoicesBody.neutral, "modalities": ["text"], "add_generation_prompt": True}
    aliases: ClassVar[dict[str, str]] = ChoicesBody.aliases | ConversationBody.aliases

    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_tokens: Limit = None
    max_completion_tokens: Limit = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[_Offered] = Field(default=[])
    tool_choice: Mode | _Tool | _AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        chat = Chat(
            [message.turn(index) for index, message in enumerate(self.messages)],
            [tool.function.tool() for tool in self.tools if isinstance(tool, _Tool)],
            one_call=not self.parallel_tool_calls,
            effort=self.reasoning_effort,
        )
        match self.tool_choice:
            case _Tool(function=function):
                chat = with_choice(chat, "required", named=function.name)
            case _AllowedChoice(allowed_tools=some):
                chat = with_choice(chat, some.mode, allowed=(tool.function.name for tool in some.tools))
            case mode:
                chat = with_choice(chat, mode)
        logprobs = self.top_logprobs if self.logprobs else None
        options = self.options(self.max_completion_tokens or self.max_tokens, logprobs)
        return Request(self.completed(chat, self.response_format), options, self.stop, self.n)

    def replies(self, answers: list[Answer], model_name: str) -> list[Reply]:
        choices = Choices(answers, self.n, self.stream_options.include_usage)
        return [_ChatReply(answer, model_name, choices) for answer in answers]


class _ChatReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    _call_index = -1

    def whole_choice(self) -> Json:
        calls = [_call(block) for block in self.blocks if block.kind == "call"]
        message: Json = {"role": "assistant", "content": self.text_of("text") or (None if calls else "")}
        if reasoning := self.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return {"message": message, "logprobs": self._logprobs(self.answer.scores or [])}

    def started(self) -> Frames:
        yield self.chunk({"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def opened(self, block: Block) -> Frames:
        if block.kind == "call":
            self._call_index += 1
            yield self.chunk({"delta": {"tool_calls": [{"index": self._call_index, **_call(block)}]}, "logprobs": None})

    def grew(self, block: Block, text: str, scores: list[TokenLogprob]) -> Frames:
        delta: Json
        if block.kind == "call":
            delta = {"tool_calls": [{"index": self._call_index, "function": {"arguments": text}}]}
        else:
            delta = {"content" if block.kind == "text" else "reasoning_content": text}
        yield self.chunk({"delta": delta, "logprobs": self._logprobs(scores)})

    def last_choice(self) -> Json:
        return {"delta": {}, "logprobs": self._logprobs(self.new_scores())}

    def _logprobs(self, scores: list[TokenLogprob]) -> Json | None:
        return None if self.answer.scores is None else {"content": logprobs_of(scores), "refusal": None}


def _call(block: Block) -> Json:
    return {"id": f"call_{block.id}", "type": "function", "function": {"name": block.name, "arguments": block.text}}
