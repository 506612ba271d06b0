"""Families that mark reasoning and calls with tags in ordinary text: Qwen, Granite, DeepSeek, and any with neither."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from warpsmith.dialects import json_calls, xml_calls
from warpsmith.dialects.base import Dialect, Start, message, with_object_arguments, with_system_first
from warpsmith.dialects.conversation import Chat, Json, Tool
from warpsmith.dialects.reader import Reader, Reading

THINK, END_THINK = "<think>", "</think>"
_CALL, _END_CALL, _GRANITE_CALL = "<tool_call>", "</tool_call>", "<|tool_call|>"


@dataclass(frozen=True)
class Tagged(Dialect):
    """A model that cannot call tools. Those that can add how a call begins."""

    thinks: bool = True

    markers: ClassVar[tuple[str, ...]] = (THINK, END_THINK)
    openers: ClassVar[tuple[str, ...]] = ()
    closing: ClassVar[str] = f"\n{END_THINK}\n\n"  # of reasoning

    def start(self, prompt: str, chat: Chat) -> Start:
        thinking = self.thinks and prompt.rstrip().endswith(THINK)
        if not (chat.must_call or chat.begun):
            return Start("", Reader(lambda reader: self._read(reader, chat.tools, thinking)))
        lead = self.begin_call(chat.named_tool) if chat.must_call else ""
        closing = self.closing if thinking else ""
        return Start(closing + (lead or chat.begun), Reader(lambda reader: self._read(reader, chat.tools, False)), lead)

    def begin_call(self, name: str | None) -> str:
        """A call up to its name, or with one, up to its arguments."""
        return ""

    def read_calls(self, reader: Reader, opener: str, tools: Sequence[Tool]) -> Reading[bool]:
        """From just after `opener`. Returns whether there was a call; if there was none, nothing has been emitted."""
        if opener == xml_calls.OPENER or (yield from reader.take(xml_calls.OPENER)):
            called = yield from xml_calls.read_call(reader, {tool.name: tool.parameters for tool in tools})
        else:
            called = yield from json_calls.read_calls(reader)
        if called:
            yield from reader.take(_END_CALL)
        return called

    def _read(self, reader: Reader, tools: Sequence[Tool], thinking: bool) -> Reading[None]:
        if self.thinks and ((yield from reader.take(THINK)) or thinking):
            yield from reader.skip_space()
            yield from reader.until((END_THINK,), reader.sink("reasoning"), trim=True)
            yield from reader.skip_space()
        openers = self.openers if tools else ()
        while opener := (yield from reader.until(openers, reader.sink("text"), trim=bool(openers))):
            start = reader.position
            if (yield from self.read_calls(reader, opener, tools)):
                yield from reader.skip_space()
            else:  # it only looked like a call, so it is part of the answer
                reader.position = start
                reader.emit("text", opener)


class QwenJson(Tagged):
    has_tools = True
    markers = (*Tagged.markers, _CALL, _END_CALL)
    openers: ClassVar[tuple[str, ...]] = (_CALL,)

    def begin_call(self, name: str | None) -> str:
        return f"{_CALL}\n{_begin_json(name)}"


class QwenXml(QwenJson):
    openers = (_CALL, xml_calls.OPENER)  # these models sometimes leave out the outer tag

    def begin_call(self, name: str | None) -> str:
        return f"{_CALL}\n{xml_calls.OPENER}{f'{name}>' if name else ''}"

    def messages(self, chat: Chat) -> list[Json]:
        """Qwen3.5's template rejects a system turn that is not the first, and agents send such turns."""
        turns = with_system_first(chat.turns) if self.thinks else chat.turns
        return [message(with_object_arguments(turn)) for turn in turns]


class Granite(Tagged):
    has_tools = True
    markers = (*Tagged.markers, _GRANITE_CALL)
    openers = (_GRANITE_CALL, _CALL)  # version 3.1 is asked for the first, and often writes the second

    def begin_call(self, name: str | None) -> str:
        return f"{_GRANITE_CALL}[{_begin_json(name)}"

    def messages(self, chat: Chat) -> list[Json]:
        """The template prints a turn's role and content and nothing else, so calls are written into the content."""
        messages = []
        for turn in chat.turns:
            calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
            written = _GRANITE_CALL + json.dumps(calls, ensure_ascii=False) if calls else ""
            plain = message(replace(turn, content=turn.content + written, calls=[]))
            messages.append(plain | {"role": "tool_response"} if turn.role == "tool" else plain)
        return messages


def _begin_json(name: str | None) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments":' if name else '{"name": "'
