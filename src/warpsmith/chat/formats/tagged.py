"""Families that mark reasoning and calls with tags in ordinary text: Qwen, Granite, DeepSeek, and any with neither."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

from warpsmith.chat.formats import json_calls, xml_calls
from warpsmith.chat.formats.base import (
    ChatFormat,
    Start,
    message,
    offered_in,
    only_choice,
    with_object_arguments,
    with_system_first,
)
from warpsmith.chat.formats.conversation import Chat, Json, Turn
from warpsmith.chat.formats.prose import Calls, Offered, read_reasoning, read_text
from warpsmith.chat.formats.reader import Reader, Reading
from warpsmith.chat.formats.xml_calls import CALL, END_CALL, FUNCTION

THINK, END_THINK = "<think>", "</think>"
_GRANITE_CALL = "<|tool_call|>"
_LOOK_BACK = 32  # characters: an opening tag, and the space after it


@dataclass(frozen=True)
class Tagged(ChatFormat):
    """A model that cannot call tools. Those that can add how a call begins."""

    thinks: bool = True

    markers: ClassVar[tuple[str, ...]] = (THINK, END_THINK)
    openers: ClassVar[tuple[str, ...]] = ()
    closing: ClassVar[str] = f"\n{END_THINK}\n\n"  # of reasoning

    def start(self, prompt: str, chat: Chat) -> Start:
        thinking = self.thinks and prompt.rstrip().endswith(THINK)
        offered = offered_in(chat)
        lead = self.begin_call(only_choice(offered)) if chat.must_call else ""
        written = lead or chat.begun
        calls = Calls(self.openers if offered else (), partial(self.read_calls, offered=offered), weak=(FUNCTION,))
        reader = Reader(lambda reader: self._read(reader, calls, thinking and not written, chat.begun), self.markers)
        return Start((self.closing if thinking and written else "") + written, reader, lead)

    def begin_call(self, name: str | None) -> str:
        """The text that begins a forced call: up to its name, or up to its arguments if `name` is given."""
        return ""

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
    openers: ClassVar[tuple[str, ...]] = (CALL,)

    def begin_call(self, name: str | None) -> str:
        return f"{CALL}\n{_begin_json(name)}"


class QwenXml(QwenJson):
    openers = (CALL, FUNCTION)  # these models sometimes leave out the outer tag

    def begin_call(self, name: str | None) -> str:
        return f"{CALL}\n{FUNCTION}{f'{name}>' if name else ''}"

    def messages(self, chat: Chat) -> list[Json]:
        """Qwen3.5's template rejects a system turn that is not the first, and a conversation with no user turn."""
        turns = with_system_first(chat.turns) if self.thinks else chat.turns
        if self.thinks and not any(turn.role == "user" for turn in turns):
            turns.insert(sum(turn.role == "system" for turn in turns), Turn("user"))
        return [message(with_object_arguments(turn)) for turn in turns]


class Granite(Tagged):
    has_tools = True
    markers = (*QwenJson.markers, _GRANITE_CALL)
    openers = (_GRANITE_CALL, CALL)  # version 3.1 is asked for the first, and often writes the second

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
