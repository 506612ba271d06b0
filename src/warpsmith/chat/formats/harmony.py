"""gpt-oss's Harmony: an answer is a run of messages, and each one's header says whom it is for."""

import json
import re
from dataclasses import replace

from warpsmith.chat.formats.arguments import Parameters
from warpsmith.chat.formats.base import ChatFormat, Reasoning, Start, message, offered_in, without_late_system
from warpsmith.chat.formats.conversation import Chat, Json, Tool, Turn
from warpsmith.chat.formats.json_calls import read_body
from warpsmith.chat.formats.lark import Lark, one_of
from warpsmith.chat.formats.prose import Offered
from warpsmith.chat.formats.reader import Kind, Reader, Reading, discard

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_ENDS = (_END, _CALL, _RETURN, _START)
_NEXT = f"{_END}{_START}assistant"
_FINAL, _COMMENTARY = f"{_CHANNEL}final", f"{_CHANNEL}commentary"
_FUNCTIONS = "functions."
_RECIPIENT = re.compile(r"\bto=([^\s<{]*)")  # before the channel or after it
_FIELDS = re.compile(r"<\|channel\|>\s*(analysis|commentary|final|\w*)|<\|constrain\|>\w*|\bto=[^\s<{]*|\A\w+")
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows low, medium and high


class Harmony(ChatFormat):
    has_tools = True
    markers = (_CHANNEL, _CONSTRAIN, _MESSAGE, *_ENDS)
    reasoning = Reasoning(f"{_CHANNEL}analysis{_MESSAGE}", _END, (_NEXT + _FINAL, _NEXT + _COMMENTARY))

    def start(self, prompt: str, chat: Chat) -> Start:
        offered = offered_in(chat)
        reader = Reader(lambda reader: _read(reader, offered), self.markers)
        lead = _FINAL + _MESSAGE if chat.begun else ""
        return Start(lead + chat.begun, reader, lead)

    def grammar(self, lark: Lark, chat: Chat, *, in_reasoning: bool) -> str:
        """A call ends the answer, so there is at most one."""
        if chat.begun:
            return lark.text()
        choices = [self.call(lark, Parameters(tool)) for tool in chat.offered]
        messages = [self.reasoning.opener]
        if chat.output and not chat.must_call:
            headers = one_of(lark.literal(_FINAL + kind + _MESSAGE) for kind in ("", f" {_CONSTRAIN}json"))
            choices.append(f"{headers} {lark.output(chat.output)}")
        elif not chat.must_call:
            choices.append(f"{lark.literal(_FINAL + _MESSAGE)} {lark.text()}")
            messages.append(_COMMENTARY + _MESSAGE)
        return " ".join([*(f"({lark.literal(header)} {lark.text(_NEXT)})?" for header in messages), one_of(choices)])

    def call(self, lark: Lark, schema: Parameters) -> str:
        to = f" to={_FUNCTIONS}{schema.tool.name}"
        headers = f"{_COMMENTARY}{to} {_CONSTRAIN}json", f"{_COMMENTARY}{to}{_CONSTRAIN}json", f"{to}{_COMMENTARY} json"
        return f"{one_of(lark.literal(header + _MESSAGE) for header in headers)} {schema.json(lark)}"

    def messages(self, chat: Chat) -> list[Json]:
        """The template drops system turns after the first, and calls after a turn's first.

        It credits a result to the latest call, so each call gets a turn of its own, followed by its result.
        """
        messages: list[Json] = []
        results: dict[str | None, Turn] = {}
        for turn in reversed(without_late_system(chat.turns)):  # backwards, since some clients use an id again later
            if turn.role == "tool":
                results[turn.call_id] = turn
            else:
                messages += reversed(self._exchanges(turn, results))
        return messages[::-1]

    def _exchanges(self, turn: Turn, results: dict[str | None, Turn]) -> list[Json]:
        if not turn.calls:
            return [message(turn)]
        turns = []
        for call in turn.calls:
            turns.append(Turn("assistant", calls=[call]))
            if call.id in results:
                turns.append(results.pop(call.id))
        first, *rest = map(message, turns)
        return [first | {"thinking": "\n\n".join(filter(None, (turn.reasoning, turn.content)))}, *rest]

    def variables(self, chat: Chat) -> Json:
        tools = [_printable(tool) for tool in chat.tools]
        return super().variables(replace(chat, tools=tools, effort=_EFFORTS.get(chat.effort or "", chat.effort)))


def _printable(tool: Tool) -> Tool:
    """The tool with its description and its enums' defaults as strings, which the template concatenates."""
    parameters = tool.parameters
    if isinstance(properties := parameters.get("properties"), dict):
        parameters = parameters | {"properties": {key: _with_text_default(each) for key, each in properties.items()}}
    return replace(tool, description=tool.description or "", parameters=parameters)


def _with_text_default(schema: object) -> object:
    if not isinstance(schema, dict) or isinstance(schema.get("default", ""), str):
        return schema
    is_choice = schema.get("enum") or schema.get("oneOf")
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)} if is_choice else schema


def _read(reader: Reader, offered: Offered) -> Reading[None]:
    while not (yield from reader.at_end()):
        other_role = (yield from reader.take(_START)) and not (yield from reader.take("assistant"))
        if other_role or (yield from reader.comes(_CHANNEL, _CONSTRAIN, _MESSAGE, "to=", f"assistant{_CHANNEL}")):
            yield from _message(reader, offered)
        else:  # it has no header
            yield from reader.upto((_CHANNEL, _MESSAGE, *_ENDS), reader.sink("text"))
        yield from reader.take(_END, _CALL, _RETURN)


def _message(reader: Reader, offered: Offered) -> Reading[None]:
    start = reader.position
    header, end = yield from reader.gather((_MESSAGE, *_ENDS))
    recipients = _RECIPIENT.findall(header)
    name = next((name for each in recipients if (name := _tool(each, offered))), None)
    kind = _kind(header, recipients)
    if end == _MESSAGE:
        yield from reader.take(_MESSAGE)
        if name:
            yield from reader.within(_ENDS, _call(reader, name, offered, kind))
        else:
            yield from reader.upto((_CHANNEL, *_ENDS), reader.sink(kind))
    elif end is None and (yield from reader.at_cut()):
        return
    elif name and ("{" in header or end in (None, _CALL)):  # all that the model wrote is in the header
        reader.position = start
        yield from reader.upto(("{", *_ENDS), discard)
        yield from reader.within(_ENDS, _call(reader, name, offered, kind))
    else:
        reader.emit("text" if _FINAL in header else "reasoning", _FIELDS.sub("", header).strip())


def _call(reader: Reader, name: str, offered: Offered, kind: Kind) -> Reading[None]:
    """Reads a message to a tool. If its body is not an object, it is read as any other message."""
    start = reader.position
    if not (yield from read_body(reader, name, offered, ())):
        reader.position = start
        yield from reader.upto((), reader.sink(kind))


def _tool(recipient: str, offered: Offered) -> str | None:
    """The offered tool that a header names. The model sometimes omits the space before "json"."""
    name = recipient.removeprefix(_FUNCTIONS)
    return next((each for each in (name, name.removesuffix("json")) if each in offered), None)


def _kind(header: str, recipients: list[str]) -> Kind:
    """The kind of a message that is no call. One to a built-in tool, such as python, is not meant for the user."""
    if _FINAL in header:
        return "text"
    built_in = any(not recipient.startswith(_FUNCTIONS) for recipient in recipients)
    return "reasoning" if built_in or f"{_CHANNEL}analysis" in header else "text"
