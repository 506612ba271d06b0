"""POST /v1/responses. Nothing is stored, so each request brings its whole conversation."""

import re
from collections import defaultdict
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from warpsmith.chat.answer import Answer, TokenLogprob
from warpsmith.chat.formats import Call, Chat, Json, Turn
from warpsmith.server.protocols.content import Content, joined
from warpsmith.server.protocols.fields import (
    Alternatives,
    Arguments,
    Effort,
    Items,
    Limit,
    Part,
    Settings,
    Skipped,
    skipping,
)
from warpsmith.server.protocols.output import ResponseFormat
from warpsmith.server.protocols.reply import Block, ConversationBody, Frames, Reply, frame, logprobs_of
from warpsmith.server.protocols.response_tools import INPUT, Address, Offered, Toolbox, custom_input
from warpsmith.server.protocols.tools import Mode, announcement, with_choice
from warpsmith.server.request import HttpError, Request

_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "call": "fc_"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_HOSTED_ITEMS = re.compile(
    r"(web_search|file_search|code_interpreter|image_generation|tool_search|clock)_call(_output)?|mcp_\w+"
)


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
    namespace: str | None = None
    arguments: Arguments


class _CustomCall(Part):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {INPUT: self.input}


class _Result(Part):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class _MoreTools(Part):
    type: Literal["additional_tools", "tool_search_output"]
    tools: Items[Offered]


def _as_items(value: object) -> object:
    """A string is one user's message, and an item with no type is a message."""
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


class _Named(Part):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Allowed(Part):
    type: Literal["allowed_tools"]
    mode: Mode
    tools: Items[Json]


class _ReasoningSettings(Settings):
    harmless = ("summary", "generate_summary", "mode")

    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class _TextSettings(Settings):
    harmless = ("verbosity",)

    format: ResponseFormat | None = None


_Item = Annotated[
    _Message | _Reasoning | _Call | _CustomCall | _Result | _MoreTools | Skipped,
    Field(discriminator="type"),
    BeforeValidator(skipping(_HOSTED_ITEMS.fullmatch)),
]


class ResponsesBody(ConversationBody):
    harmless = (
        *ConversationBody.harmless,
        *("access_programs", "client_metadata", "stream_options"),
        "max_tool_calls",  # it counts only hosted tools
        *("context_management", "truncation"),  # a prompt that is too long is refused, and never cut
    )
    neutral: ClassVar[Json] = {**ConversationBody.neutral, "background": False}

    input: Annotated[Items[_Item], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Limit = None
    include: Items[str] = Field(default=[])
    top_logprobs: Alternatives = 0
    tools: Items[Offered] = Field(default=[])
    tool_choice: Mode | _Named | _Allowed = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningSettings = _ReasoningSettings()
    text: _TextSettings = _TextSettings()

    def request(self) -> Request:
        turns, toolbox = self._conversation
        keeps = bool(toolbox.tools) if self.reasoning.context == "auto" else self.reasoning.context == "all_turns"
        chat = Chat(
            turns,
            toolbox.tools,
            one_call=not self.parallel_tool_calls,
            effort=self.reasoning.effort,
            keeps_reasoning=keeps,
        )
        match self.tool_choice:
            case _Named(namespace=namespace, name=name):
                chat = with_choice(chat, "required", named=toolbox.name_of(namespace, name))
            case _Allowed(mode=mode, tools=tools):
                names = {str(tool.get("name")) for tool in tools}  # of tools, or of whole namespaces
                allowed = (
                    name for name, address in toolbox.addresses.items() if {address.name, address.namespace} & names
                )
                chat = with_choice(chat, mode, allowed=allowed)
            case mode:
                chat = with_choice(chat, mode)
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = self.options(self.max_output_tokens, self.top_logprobs if scored else None)
        return Request(self.completed(chat, self.text.format), options)

    def replies(self, answers: list[Answer], model_name: str) -> list[Reply]:
        fields = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "top_p"}
        echoed = self.model_dump(include=fields)
        echoed["tools"] = [tool.model_dump() for tool in self.tools if tool.type == "function"]
        return [_ResponsesReply(answer, model_name, echoed, self._conversation[1].addresses) for answer in answers]

    @cached_property
    def _conversation(self) -> tuple[list[Turn], Toolbox]:
        """The assistant's reasoning, text and calls come as separate items, and make one turn."""
        turns, toolbox = [Turn("system", self.instructions)] if self.instructions else [], Toolbox()
        toolbox.add(self.tools)
        has_answered = False
        thoughts, texts = defaultdict[int, list[str]](list), defaultdict[int, list[str]](list)  # by their turn's index

        def assistant() -> int:
            nonlocal has_answered
            if not turns or turns[-1].role != "assistant":
                turns.append(Turn("assistant"))
                has_answered = True
            return len(turns) - 1

        for item in self.input:
            match item:
                case _Reasoning():
                    thoughts[assistant()].append(joined(item.content))
                case _Call() | _CustomCall():
                    turns[assistant()].calls.append(
                        Call(item.call_id, toolbox.name_of(item.namespace, item.name), item.arguments)
                    )
                case _Result():
                    turns.append(Turn("tool", joined(item.output), call_id=item.call_id))
                case _MoreTools():  # listing them after an answer would change the start of a prompt that is cached
                    if (added := toolbox.add(item.tools, listed=not has_answered)) and has_answered:
                        turns.append(Turn("system", "\n".join(map(announcement, added))))
                case _Message(role="assistant"):
                    texts[assistant()].append(joined(item.content))
                case _Message():
                    turns.append(Turn("user" if item.role == "user" else "system", joined(item.content)))
        for index in thoughts.keys() | texts.keys():
            turns[index].reasoning = "".join(thoughts[index])
            turns[index].content = "\n".join(filter(None, texts[index]))
        return turns, toolbox


class _ResponsesReply(Reply):
    def __init__(self, answer: Answer, model_name: str, echoed: Json, addresses: dict[str, Address]) -> None:
        super().__init__(answer, model_name)
        self._echoed, self._addresses = echoed, addresses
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
        if not self._is_custom(block):
            yield self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=text, **_scored(block, scores))

    def closed(self, block: Block) -> Frames:
        done = f"{_EVENTS[block.kind]}.done"
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **_place(block), delta=custom_input(block.text))
            yield self._event("custom_tool_call_input.done", **_place(block), input=custom_input(block.text))
        elif block.kind == "call":
            yield self._event(done, **_place(block), name=self._addresses[block.name].name, arguments=block.text)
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

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._addresses[block.name].is_custom

    def _item(self, block: Block) -> Json:
        cut = self.answer.ending == "length" and block is self.blocks[-1]
        item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": "incomplete" if cut else "completed"}
        if block.kind == "call":
            namespace, name, is_custom = self._addresses[block.name]
            item |= {"call_id": f"call_{block.id}", "name": name} | ({"namespace": namespace} if namespace else {})
            if is_custom:
                return {"type": "custom_tool_call", **item, "input": custom_input(block.text)}
            return {"type": "function_call", **item, "arguments": block.text}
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
