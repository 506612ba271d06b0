"""POST /v1/chat/completions."""

from typing import Annotated, ClassVar, Literal

from pydantic import AliasChoices, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Turn
from warpsmith.server.protocols.choices import HARMLESS, ChoiceReply, StreamOptions
from warpsmith.server.protocols.fields import (
    Alternatives,
    Arguments,
    Content,
    Count,
    Effort,
    Function,
    Items,
    Part,
    Stops,
    joined,
)
from warpsmith.server.protocols.reply import Block, Body, Frames, Reply, logprobs_of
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
        return Turn(role, joined(self.content or []), self.reasoning, calls, self.tool_call_id, self.name)


class _Tool(Part):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    harmless = (*HARMLESS, "prediction")
    neutral: ClassVar[Json] = {
        "n": 1,
        "logit_bias": {},
        "modalities": ["text"],
        "response_format": {"type": "text"},
        "verbosity": "medium",
    }

    messages: Annotated[Items[_Message], Field(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    stop: Stops = Field(default=[])
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Items[_Tool] = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Json = Field(default={})
    stream_options: StreamOptions = StreamOptions()

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise HttpError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        choice = self.tool_choice
        chat = Chat(
            [message.turn(index) for index, message in enumerate(self.messages)],
            tools=[] if choice == "none" else [tool.function.tool() for tool in self.tools],
            must_call=choice not in ("auto", "none"),
            named_tool=choice.function.name if isinstance(choice, _Tool) else None,
            one_call=not self.parallel_tool_calls or isinstance(choice, _Tool),
            effort=self.reasoning_effort,
            variables=self.chat_template_kwargs,
        )
        logprobs = self.top_logprobs if self.logprobs else None
        return Request(chat, self.options(self.max_completion_tokens or self.max_tokens, logprobs), self.stop)

    def reply(self, answer: Answer, model_name: str) -> Reply:
        return _ChatReply(answer, model_name, self.stream_options)


class _ChatReply(ChoiceReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    _call_index = -1

    def whole(self) -> Json:
        calls = [_call(block) for block in self.blocks if block.kind == "call"]
        message: Json = {"role": "assistant", "content": self.text_of("text") or (None if calls else "")}
        if reasoning := self.text_of("reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = calls
        return self.complete({"message": message, "logprobs": self._logprobs(self.answer.scores or [])})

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
