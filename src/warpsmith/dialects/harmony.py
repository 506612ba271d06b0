"""gpt-oss's Harmony: an answer is a run of messages, and each one's header says whom it is for."""

import re
from dataclasses import replace

from warpsmith.dialects.base import Dialect, Start, message, with_system_first
from warpsmith.dialects.conversation import Chat, Json, Turn
from warpsmith.dialects.reader import Kind, Reader, Reading

_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")  # before the channel or after it
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it knows low, medium and high


class Harmony(Dialect):
    has_tools = True
    markers = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)

    def start(self, prompt: str, chat: Chat) -> Start:
        if chat.must_call:
            rest = f".{chat.named_tool} <|constrain|>json<|message|>" if chat.named_tool else ""
            lead = f"<|channel|>commentary to=functions{rest}"
            return Start(lead, Reader(_read), lead)
        lead = "<|channel|>final<|message|>" if chat.begun else ""
        return Start(lead + chat.begun, Reader(_read), lead)

    def messages(self, chat: Chat) -> list[Json]:
        """The template drops system turns after the first, and calls after a turn's first.

        It credits a result to the latest call, so each call gets a turn of its own, followed by its result.
        """
        messages: list[Json] = []
        results: dict[str | None, Turn] = {}
        for turn in reversed(with_system_first(chat.turns)):  # backwards, since some clients use an id again later
            if turn.role == "tool":
                results[turn.call_id] = turn
            else:
                messages[:0] = self._exchanges(turn, results)
        return messages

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
        tools = [replace(tool, description=tool.description or "") for tool in chat.tools]  # the template needs one
        return super().variables(replace(chat, tools=tools, effort=_EFFORTS.get(chat.effort or "", chat.effort)))


def _read(reader: Reader) -> Reading[None]:
    while True:
        header, marker = yield from reader.gather(("<|message|>",))
        if marker is None:
            return
        kind: Kind = "reasoning" if "<|channel|>analysis" in header else "text"
        if recipient := _RECIPIENT.search(header):
            reader.emit("call", recipient[1])
            kind = "arguments"
        yield from reader.until(_ENDS, reader.sink(kind))
