"""DeepSeek's calls: a name and a JSON object between special tokens. Before V3.1 the object is in a code fence."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from warpsmith.chat.formats.arguments import Parameters
from warpsmith.chat.formats.base import CallList, message, without_late_system
from warpsmith.chat.formats.conversation import Call, Chat, Json, Tool, Turn
from warpsmith.chat.formats.json_calls import read_body
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.prose import FENCE, Offered
from warpsmith.chat.formats.reader import TAG, Reader, Reading
from warpsmith.chat.formats.tagged import END_THINK, Tagged


def _token(words: str) -> str:
    """With full-width bars, and SentencePiece's mark for a space."""
    return f"<\uff5c{words}\uff5c>".replace(" ", "\u2581")


CALLS, _END_CALLS = _token("tool calls begin"), _token("tool calls end")
_CALL, _SEPARATOR, _END_CALL = _token("tool call begin"), _token("tool sep"), _token("tool call end")


@dataclass(frozen=True)
class DeepSeekV31(Tagged):
    lists_tools: bool = False  # whether the template does. The published ones leave that to the system turn

    has_tools = True
    markers = (*Tagged.markers, CALLS, _CALL, _SEPARATOR, _END_CALL, _END_CALLS)
    reasoning = Tagged.reasoning._replace(endings=(END_THINK,))
    call_list = CallList((CALLS,), end=_END_CALLS, weak=(_CALL,))
    # How one call is written. Either version's form is read.
    before_name: ClassVar[str] = _CALL
    after_name: ClassVar[str] = _SEPARATOR
    after_arguments: ClassVar[str] = _END_CALL

    def call(self, lark: Lark, schema: Parameters) -> str:
        head = self.before_name + schema.tool.name + self.after_name
        return f"{lark.literal(head)} {schema.json(lark)} {lark.literal(self.after_arguments)}"

    def read_calls(self, reader: Reader, offered: Offered) -> Reading[bool]:
        yield from reader.take(CALLS)
        if not (yield from reader.take(_CALL)):
            return False
        name, _ = yield from reader.gather((TAG, "\n"))
        if not (yield from reader.take(_SEPARATOR)):
            return False
        if name == "function" and not (yield from reader.comes("{", TAG)):  # the call's type, or else a tool's name
            name, end = yield from reader.gather((TAG, "\n", "{", FENCE))
            if end is None:
                return False
        called = yield from read_body(reader, name.strip(), offered, (_END_CALL, _END_CALLS, _CALL))
        while (yield from reader.take(f"{FENCE}{_END_CALL}", _END_CALL, _END_CALLS)):
            pass
        return called

    def messages(self, chat: Chat) -> list[Json]:
        """Calls are written into the content. The templates differ in how they want them, and some garble them."""
        turns = without_late_system(chat.turns)
        if chat.tools and not self.lists_tools:
            system = [turns.pop(0).content] if turns and turns[0].role == "system" else []
            turns.insert(0, Turn("system", "\n\n".join([*system, self._offer(chat.listed)])))
        return [message(replace(turn, content=turn.content + self._write(turn.calls), calls=[])) for turn in turns]

    def variables(self, chat: Chat) -> Json:
        return super().variables(chat) | ({"thinking": chat.effort != "none"} if chat.effort else {})

    def _write(self, calls: Sequence[Call]) -> str:
        each = [self.before_name + call.name + self.after_name + _text(call) + self.after_arguments for call in calls]
        return CALLS + self.call_list.between.join(each) + _END_CALLS if calls else ""

    def _offer(self, tools: Sequence[Tool]) -> str:
        """The tools as a part of the system turn, laid out as in V3.1's model card."""
        entries = [
            f"### {tool.name}\nDescription: {tool.description or ''}\n\n"
            f"Parameters: {json.dumps(tool.parameters, ensure_ascii=False)}"
            for tool in tools
        ]
        rule = (
            f"Write a call in exactly this form:\n{self._write([Call('', 'NAME', 'ARGUMENTS')])}\n\n"
            "NAME is one of the tools above, and ARGUMENTS is a JSON object that fits its parameters. "
            f"Several calls go one after another, before the one {_END_CALLS}."
        )
        return "\n\n".join(["## Tools\nYou can call these tools:", *entries, rule])


class DeepSeekV3(DeepSeekV31):
    """The format of DeepSeek V3, R1 and V2.5, whose arguments are in a code fence."""

    reasoning = Tagged.reasoning
    call_list = DeepSeekV31.call_list._replace(between="\n")
    before_name = f"{_CALL}function{_SEPARATOR}"
    after_name = f"\n{FENCE}json\n"
    after_arguments = f"\n{FENCE}{_END_CALL}"


def _text(call: Call) -> str:
    """The templates drop all of a turn before a closing think tag, so its slash is escaped."""
    text = call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments, ensure_ascii=False)
    return text.replace(END_THINK, END_THINK.replace("/", "\\/"))
