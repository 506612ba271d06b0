"""Families that mark reasoning and calls with tags in ordinary text: Qwen, Granite, DeepSeek, and any with neither."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from warpsmith.chat.formats import json_calls, xml_calls
from warpsmith.chat.formats.arguments import Parameters
from warpsmith.chat.formats.base import (
    CallList,
    ChatFormat,
    Reasoning,
    Start,
    message,
    offered_in,
    with_object_arguments,
    without_late_system,
)
from warpsmith.chat.formats.conversation import Chat, Json, Turn
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.literals import to_json
from warpsmith.chat.formats.prose import Calls, Offered, read_reasoning, read_text
from warpsmith.chat.formats.reader import Reader, Reading
from warpsmith.chat.formats.xml_calls import CALL, END_CALL, FUNCTION

THINK, END_THINK = "<think>", "</think>"
_GRANITE_CALL = "<|tool_call|>"
_LOOK_BACK = 32  # characters: an opening tag, and the space after it


@dataclass(frozen=True)
class Tagged(ChatFormat):
    """A model that cannot call tools. Those that can add the form of a call."""

    thinks: bool = True

    markers: ClassVar[tuple[str, ...]] = (THINK, END_THINK)
    reasoning: ClassVar[Reasoning] = Reasoning(THINK, END_THINK, (f"\n{END_THINK}\n\n",))

    @property
    def openers(self) -> tuple[str, ...]:
        return self.call_list.openers + self.call_list.weak

    def start(self, prompt: str, chat: Chat) -> Start:
        offered, thinking = offered_in(chat), self.opens_reasoning(prompt, chat)
        calls = Calls(self.openers if offered else (), partial(self.read_calls, offered=offered), weak=(FUNCTION,))
        reader = Reader(lambda reader: self._read(reader, calls, thinking, chat.begun), self.markers)
        return Start(self.begin(prompt, chat), reader)

    def read_calls(self, reader: Reader, offered: Offered) -> Reading[bool]:
        """Reads calls from an opener. Returns whether there was one; if not, nothing has been emitted."""
        yield from reader.skip_space()
        spelled = reader.since(max(0, reader.position - _LOOK_BACK)).rstrip().endswith(CALL)
        wrapped = bool((yield from reader.take(CALL, _GRANITE_CALL)))
        if spelled and not wrapped:  # the outer tag was text, and so is what it holds
            offered = {}
        if (yield from reader.comes(FUNCTION)):
            called = yield from xml_calls.read_call(reader, offered, wrapped=wrapped)
        else:
            called = yield from json_calls.read_calls(reader, offered, (END_CALL, *self.openers))
        while (yield from reader.take(END_CALL)):
            pass
        return called

    def _read(self, reader: Reader, calls: Calls, thinking: bool, begun: str) -> Reading[None]:
        if self.thinks and ((yield from reader.take(THINK)) or thinking):
            yield from read_reasoning(reader, calls, END_THINK)
        yield from read_text(reader, calls, begun=begun)


class QwenJson(Tagged):
    has_tools = True
    markers = (*Tagged.markers, CALL, END_CALL)
    call_list = CallList((CALL,), between=f"\n{CALL}")

    def call(self, lark: Lark, schema: Parameters) -> str:
        return _json_call(lark, schema, "\n", f"\n{END_CALL}")


class QwenXml(QwenJson):
    call_list = QwenJson.call_list._replace(weak=(FUNCTION,))  # these models sometimes leave out the outer tag

    def call(self, lark: Lark, schema: Parameters) -> str:
        return xml_calls.grammar(lark, schema)

    def messages(self, chat: Chat) -> list[Json]:
        """Qwen3.5's template rejects a system turn that is not the first, and a conversation with no user turn."""
        turns = without_late_system(chat.turns) if self.thinks else chat.turns
        if self.thinks and not any(turn.role == "user" for turn in turns):
            turns.insert(sum(turn.role == "system" for turn in turns), Turn("user"))
        return [message(with_object_arguments(turn)) for turn in turns]


class Granite(Tagged):
    has_tools = True
    markers = (*QwenJson.markers, _GRANITE_CALL)
    # Version 3.1 is asked for the first opener, and often writes the second.
    call_list = CallList((f"{_GRANITE_CALL}[", f"{CALL}["), between=", ", end="]")
    openers = (_GRANITE_CALL, CALL)

    def call(self, lark: Lark, schema: Parameters) -> str:
        return _json_call(lark, schema)

    def messages(self, chat: Chat) -> list[Json]:
        """The template prints a turn's role and content and nothing else, so calls are written into the content."""
        messages = []
        for turn in chat.turns:
            calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
            written = _GRANITE_CALL + json.dumps(calls, ensure_ascii=False) if calls else ""
            plain = message(replace(turn, content=turn.content + written, calls=[]))
            messages.append(plain | {"role": "tool_response"} if turn.role == "tool" else plain)
        return messages


def _json_call(lark: Lark, schema: Parameters, before: str = "", after: str = "") -> str:
    head = f'{before}{{"name": {to_json(schema.tool.name)}, "arguments": '
    return f"{lark.literal(head)} {schema.json(lark)} {lark.literal('}' + after)}"
