"""Gemma 4: reasoning in a "thought" channel, and calls as call:NAME{key:value}, turned into JSON.

Keys are bare, and a string lies between two quote tokens with nothing escaped.
"""

from dataclasses import replace

from warpsmith.dialects.base import Dialect, Start, message, with_object_arguments
from warpsmith.dialects.conversation import Chat, Json
from warpsmith.dialects.json_calls import read_value
from warpsmith.dialects.reader import Reader, Reading
from warpsmith.dialects.xml_calls import read_string, to_json, typed

_CHANNEL, _END_CHANNEL, _THOUGHT = "<|channel>", "<channel|>", "thought"
_CALL, _END_CALL, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_RESULT = "<|tool_response>"  # an end token, where the checkpoint says so
_CLOSERS = {"{": "}", "[": "]"}


class Gemma(Dialect):
    has_tools = True
    markers = (_CHANNEL, _END_CHANNEL, _CALL, _END_CALL, _QUOTE, _RESULT)

    def start(self, prompt: str, chat: Chat) -> Start:
        thinking = prompt.rstrip().endswith(_CHANNEL + _THOUGHT)  # some templates open it after a tool's result
        has_tools = bool(chat.tools)
        if not (chat.must_call or chat.begun):
            return Start("", Reader(lambda reader: _read(reader, has_tools, thinking)))
        lead = f"{_CALL}call:{chat.named_tool + '{' if chat.named_tool else ''}" if chat.must_call else ""
        closing = _END_CHANNEL if thinking else ""
        return Start(closing + (lead or chat.begun), Reader(lambda reader: _read(reader, has_tools, False)), lead)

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


def _read(reader: Reader, has_tools: bool, thinking: bool) -> Reading[None]:
    markers = (_CHANNEL, _END_CHANNEL, _RESULT, *[_CALL] * has_tools)
    while True:
        if thinking:
            yield from reader.skip_space()
        marker = yield from reader.until(markers, reader.sink("reasoning" if thinking else "text"), trim=thinking)
        if marker in (None, _RESULT):  # past that, the model would be making a result up
            return
        start = reader.position
        if marker != _CALL:
            thinking = marker == _CHANNEL
            yield from reader.take(_THOUGHT) if thinking else reader.skip_space()
        elif (yield from _call(reader)):
            thinking = False  # a call may come with the channel still open
            yield from reader.skip_space()
        else:
            reader.position = start
            reader.emit("reasoning" if thinking else "text", _CALL)


def _call(reader: Reader) -> Reading[bool]:
    """From just after the opener. Returns whether there was a call; if there was none, nothing has been emitted."""
    if not (yield from reader.take("call:")):
        return False
    name, end = yield from reader.gather(("{", _END_CALL, "\n"))
    if end != "{" or not name.strip():
        return False
    reader.emit("call", name.strip())
    if (yield from _arguments(reader)):
        yield from reader.take(_END_CALL)
    else:
        yield from reader.until((_END_CALL,), lambda _: None)
    return True


def _arguments(reader: Reader) -> Reading[bool]:
    """From just after the brace. Returns whether they close. If not they stay open, or a part would pass for all."""
    reader.emit("arguments", "{")
    closers, separator = ["}"], ""
    while closers:
        yield from reader.take(",")
        if (yield from reader.take(closers[-1])):
            reader.emit("arguments", closers.pop())
            separator = ", "
            continue
        if closers[-1] == "}":
            if (key := (yield from _key(reader))) is None:
                return False
            separator += f"{to_json(key)}: "
        reader.emit("arguments", separator)
        yield from reader.skip_space()
        if (opener := (yield from reader.peek())) in _CLOSERS:
            reader.position += 1
            reader.emit("arguments", opener)
            closers.append(_CLOSERS[opener])
            separator = ""
        elif (yield from _scalar(reader)):
            separator = ", "
        else:
            return False
    return True


def _key(reader: Reader) -> Reading[str | None]:
    if (yield from reader.take(_QUOTE)):
        key, _ = yield from reader.gather((_QUOTE,))
        return key if (yield from reader.take(":")) else None
    key = yield from _bare(reader, ":")
    return key.strip('"') if (yield from reader.take(":")) else None


def _scalar(reader: Reader) -> Reading[bool]:
    """Whether a whole one came."""
    if (yield from reader.take(_QUOTE)):
        return (yield from read_string(reader, (_QUOTE,))) is not None
    if (yield from reader.peek()) == '"':  # the model has slipped into JSON
        yield from read_value(reader, reader.sink("arguments"))
        return True
    text = yield from _bare(reader, ",}]")
    reader.emit("arguments", text and typed(text, set()))
    return bool(text)


def _bare(reader: Reader, ends: str) -> Reading[str]:
    """The text in front of one of these characters, which is left to be read. Empty if the call ends first."""
    text, end = yield from reader.gather((*ends, _END_CALL))
    reader.position -= len(end or "")
    return "" if end in (None, _END_CALL) else text.strip()
