"""Families that mark reasoning and calls with tags in ordinary text: Qwen, Granite, and any that has neither."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from warpsmith.server.dialects import json_calls, xml_calls
from warpsmith.server.dialects.base import Dialect, Start
from warpsmith.server.dialects.reader import Reader, Reading
from warpsmith.server.request import Chat, Json, Tool, Turn

_THINK, _END_THINK = "<think>", "</think>"
_CALL, _END_CALL, _GRANITE_CALL = "<tool_call>", "</tool_call>", "<|tool_call|>"


@dataclass(frozen=True)
class Tagged(Dialect):
    """A model that cannot call tools. Those that can add how a call begins."""

    thinks: bool

    markers: ClassVar[tuple[str, ...]] = (_THINK, _END_THINK)
    openers: ClassVar[tuple[str, ...]] = ()

    def start(self, prompt: str, chat: Chat) -> Start:
        thinking = self.thinks and prompt.rstrip().endswith(_THINK)
        if not (chat.must_call or chat.begun):
            return Start("", Reader(lambda reader: self._read(reader, chat.tools, thinking)))
        lead = self.begin_call(chat.named_tool) if chat.must_call else ""
        closing = f"\n{_END_THINK}\n\n" if thinking else ""
        return Start(closing + (lead or chat.begun), Reader(lambda reader: self._read(reader, chat.tools, False)), lead)

    def begin_call(self, name: str | None) -> str:
        """A call up to its name, or with one, up to its arguments."""
        return ""

    def _read(self, reader: Reader, tools: Sequence[Tool], thinking: bool) -> Reading[None]:
        if self.thinks and ((yield from reader.take(_THINK)) or thinking):
            yield from reader.skip_space()
            yield from reader.until((_END_THINK,), reader.sink("reasoning"), trim=True)
            yield from reader.skip_space()
        openers, schemas = self.openers if tools else (), {tool.name: tool.parameters for tool in tools}
        while opener := (yield from reader.until(openers, reader.sink("text"), trim=bool(openers))):
            start = reader.position
            if opener == xml_calls.OPENER or (yield from reader.take(xml_calls.OPENER)):
                called = yield from xml_calls.read_call(reader, schemas)
            else:
                called = yield from json_calls.read_calls(reader)
            if called:
                yield from reader.take(_END_CALL)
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


class Granite(Tagged):
    has_tools = True
    markers = (*Tagged.markers, _GRANITE_CALL)
    openers = (_GRANITE_CALL, _CALL)  # version 3.1 is asked for the first, and often writes the second

    def begin_call(self, name: str | None) -> str:
        return f"{_GRANITE_CALL}[{_begin_json(name)}"

    def messages(self, turns: Sequence[Turn]) -> list[Json]:
        """The template prints a turn's role and content and nothing else, so calls are written into the content."""
        messages = []
        for turn in turns:
            calls = [{"name": call.name, "arguments": call.arguments} for call in turn.calls]
            written = _GRANITE_CALL + json.dumps(calls, ensure_ascii=False) if calls else ""
            [message] = super().messages([replace(turn, content=turn.content + written, calls=[])])
            messages.append(message | {"role": "tool_response"} if turn.role == "tool" else message)
        return messages


def _begin_json(name: str | None) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments":' if name else '{"name": "'
