"""Gemma 4: reasoning in a "thought" channel, and calls as call:NAME{key:value}, turned into JSON.

Keys are bare, and a string lies between two quote tokens with nothing escaped.
"""

from dataclasses import replace
from functools import partial

from warpsmith.chat.formats.arguments import GemmaValues, Parameters
from warpsmith.chat.formats.base import (
    CallList,
    ChatFormat,
    Reasoning,
    Start,
    message,
    offered_in,
    with_object_arguments,
)
from warpsmith.chat.formats.conversation import Chat, Json
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.literals import QUOTE, read_value
from warpsmith.chat.formats.prose import Calls, Offered, announce, read_reasoning, read_text
from warpsmith.chat.formats.reader import TAG, Reader, Reading

_CHANNEL, _END_CHANNEL, _THOUGHT = "<|channel>", "<channel|>", "thought"
_CALL, _END_CALL = "<|tool_call>", "<tool_call|>"
_RESULT = "<|tool_response>"  # an end token, where the checkpoint says so


class Gemma(ChatFormat):
    has_tools = True
    markers = (_CHANNEL, _END_CHANNEL, _CALL, _END_CALL, QUOTE, _RESULT)
    reasoning = Reasoning(_CHANNEL + _THOUGHT, _END_CHANNEL, (_END_CHANNEL,))  # some templates open it after a result
    call_list = CallList((_CALL,), between=_CALL)

    def start(self, prompt: str, chat: Chat) -> Start:
        offered, thinking = offered_in(chat), self.opens_reasoning(prompt, chat)
        calls = Calls((_CALL,) if offered else (), partial(_call, offered=offered))

        def grammar(reader: Reader) -> Reading[object]:  # past _RESULT, the model would be making a result up
            return reader.within((_RESULT,), _read(reader, calls, thinking, chat.begun))

        return Start(self.begin(prompt, chat), Reader(grammar, self.markers))

    def call(self, lark: Lark, schema: Parameters) -> str:
        arguments = GemmaValues(lark, schema).arguments()
        return f"{lark.literal(f'call:{schema.tool.name}')} {arguments} {lark.literal(_END_CALL)}"

    def messages(self, chat: Chat) -> list[Json]:
        """Calls, their results and the text after them are one message, which every version of the template reads.

        Text that came before the calls would be printed after the results and end the turn, so it joins the reasoning.
        """
        messages: list[Json] = []
        names: dict[str | None, str] = {}  # of the last message's calls, while it can still grow
        for turn in chat.turns:
            if names and turn.role == "tool":
                result = {"name": names.get(turn.call_id) or turn.name or "unknown", "response": turn.content}
                messages[-1].setdefault("tool_responses", []).append(result)
                continue
            if turn.calls:
                reasoning = "\n\n".join(filter(None, (turn.reasoning, turn.content)))
                messages.append(message(replace(with_object_arguments(turn), content="", reasoning=reasoning)))
            elif names and turn.role == "assistant":
                messages[-1]["content"] = turn.content
            else:
                messages.append(message(turn))
            names = {call.id: call.name for call in turn.calls}
        return messages


def _read(reader: Reader, calls: Calls, thinking: bool, begun: str) -> Reading[None]:
    if thinking:
        yield from read_reasoning(reader, calls, _END_CHANNEL)
    while marker := (yield from read_text(reader, calls, (_CHANNEL, _END_CHANNEL), begun)):
        yield from reader.take(marker)
        begun = ""
        if marker == _CHANNEL:
            yield from reader.take(_THOUGHT)
            yield from read_reasoning(reader, calls, _END_CHANNEL)
        yield from reader.skip_space()


def _call(reader: Reader, offered: Offered) -> Reading[bool]:
    """Reads a call from its opener. Returns whether there was one; if not, nothing has been emitted."""
    yield from reader.take(_CALL)
    if not (yield from reader.take("call:")):
        return False
    written, _ = yield from reader.gather(("{", "(", "\n", TAG))
    name = _without_namespace(written.strip(), offered)
    if (yield from reader.comes("({")):
        yield from reader.take("(")
    if (yield from reader.comes("{", "(")):
        yield from read_value(reader, announce(reader, name, offered), (_END_CALL, _CALL), keyed=True)
    elif (yield from reader.comes(_END_CALL)):
        announce(reader, name, offered)("{}")
    else:
        return False
    while (yield from reader.take("}", ")", _END_CALL)):
        pass
    return name in offered


def _without_namespace(written: str, offered: Offered) -> str:
    if written in offered:
        return written
    names = [name for name in offered if written.endswith((f":{name}", f".{name}"))]
    return max(names, key=len, default=written)
