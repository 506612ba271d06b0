"""POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Turn
from warpsmith.server.protocols.choices import HARMLESS
from warpsmith.server.protocols.fields import (
    Alternatives,
    Arguments,
    Content,
    Count,
    Effort,
    Function,
    Items,
    Part,
    Settings,
    joined,
    with_short_type,
)
from warpsmith.server.protocols.reply import Block, Body, Frames, Reply, frame, logprobs_of
from warpsmith.server.request import HttpError, Request

_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class _Message(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class _Reasoning(Part):
    type: Literal["reasoning"]
    content: Content = Field(default=[])


class _Call(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class _Result(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _as_items(value: object) -> object:
    """A string is one user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


class _Typed(Part):
    type: Literal["function"]


class _Tool(Function, _Typed):
    """A tool. Its type is checked first, so that a hosted tool is refused for its type and not for lacking a name."""


class _ReasoningSettings(Settings):
    harmless = ("summary", "generate_summary")
    neutral: ClassVar[Json] = {"context": "auto", "mode": "standard"}

    effort: Effort | None = None


class _TextSettings(Settings):
    neutral: ClassVar[Json] = {"format": {"type": "text"}, "verbosity": "medium"}


_Item = Annotated[
    _Message | _Reasoning | _Call | _Result, Field(discriminator="type"), BeforeValidator(with_short_type)
]


class ResponsesBody(Body):
    harmless = (*HARMLESS, "client_metadata", "stream_options", "max_tool_calls")  # the last counts hosted tools only
    neutral: ClassVar[Json] = {"background": False, "truncation": "disabled", "context_management": []}

    input: Annotated[Items[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    include: Items[str] = Field(default=[])
    top_logprobs: Alternatives = 0
    tools: Items[_Tool] = Field(default=[])
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningSettings = _ReasoningSettings()
    text: _TextSettings = _TextSettings()
    chat_template_kwargs: Json = Field(default={})

    def request(self) -> Request:
        choice = self.tool_choice
        chat = Chat(
            self._turns(),
            tools=[] if choice == "none" else [tool.tool() for tool in self.tools],
            must_call=choice not in ("auto", "none"),
            named_tool=choice.name if isinstance(choice, _Tool) else None,
            one_call=not self.parallel_tool_calls or isinstance(choice, _Tool),
            effort=self.reasoning.effort,
            variables=self.chat_template_kwargs,
        )
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        return Request(chat, self.options(self.max_output_tokens, self.top_logprobs if scored else None))

    def reply(self, answer: Answer, model_name: str) -> Reply:
        choice = self.tool_choice
        echoed = self.model_dump(
            include={"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tools", "top_p"}
        )
        echoed["tool_choice"] = {"type": "function", "name": choice.name} if isinstance(choice, _Tool) else choice
        return _ResponsesReply(answer, model_name, echoed)

    def _turns(self) -> list[Turn]:
        """The assistant's reasoning, text and calls come as separate items, and make one turn."""
        turns = [Turn("system", self.instructions)] if self.instructions else []

        def assistant() -> Turn:
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant"))
            return turns[-1]

        for item in self.input:
            if isinstance(item, _Reasoning):
                assistant().reasoning += joined(item.content)
            elif isinstance(item, _Call):
                assistant().calls.append(Call(item.call_id, item.name, item.arguments))
            elif isinstance(item, _Result):
                turns.append(Turn("tool", joined(item.output), call_id=item.call_id))
            elif item.role == "assistant":
                turn = assistant()
                turn.content = "\n".join(filter(None, (turn.content, joined(item.content))))
            else:
                turns.append(Turn("user" if item.role == "user" else "system", joined(item.content)))
        return turns


class _ResponsesReply(Reply):
    def __init__(self, answer: Answer, model_name: str, echoed: Json) -> None:
        super().__init__(answer, model_name)
        self._echoed = echoed
        self._sequence_number = -1

    def whole(self) -> Json:
        answer, cut = self.answer, self.answer.ending == "length"
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.tokens,
        }
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": "incomplete" if cut else "completed" if answer.ending else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": usage if answer.ending else None,
            "store": False,
            **self._echoed,
        }

    def started(self) -> Frames:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def opened(self, block: Block) -> Frames:
        empty: Json = {"status": "in_progress"} if block.kind == "call" else {"status": "in_progress", "content": []}
        yield self._event("output_item.added", output_index=block.index, item=self._item(block) | empty)
        if block.kind != "call":
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def grew(self, block: Block, text: str, scores: list[TokenLogprob]) -> Frames:
        yield self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=text, **_scored(block, scores))

    def closed(self, block: Block) -> Frames:
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, **_place(block), name=block.name, arguments=block.text)
        else:
            yield self._event(done, **_place(block), text=block.text, **_scored(block, block.scores))
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def ended(self) -> Frames:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failed(self, error: HttpError) -> Frames:
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        response: Json = self.whole() | failure
        if self.blocks:
            response["output"][-1]["status"] = "incomplete"
        yield self._event("failed", response=response)

    def _event(self, name: str, /, **fields: object) -> str:
        self._sequence_number += 1
        kind = f"response.{name}"
        return frame({"type": kind, "sequence_number": self._sequence_number, **fields}, kind)

    def _item(self, block: Block) -> Json:
        cut = self.answer.ending == "length" and block is self.blocks[-1]
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _place(block: Block) -> Json:
    place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], **_scored(block, block.scores)}


def _scored(block: Block, scores: list[TokenLogprob]) -> Json:
    return {"logprobs": logprobs_of(scores)} if block.kind == "text" else {}
