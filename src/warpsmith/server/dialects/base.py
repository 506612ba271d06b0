"""What the server needs to know of a family, beyond its chat template."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from warpsmith.server.dialects.reader import Reader
from warpsmith.server.request import Chat, Json, Turn


class Start(NamedTuple):
    """How an answer begins. A call is forced by writing its start for the model."""

    suffix: str  # goes after the template's text
    reader: Reader
    lead: str = ""  # the part of `suffix` that the reader must see before the model's own text


class Dialect(ABC):
    has_tools: ClassVar[bool] = False
    markers: ClassVar[tuple[str, ...]]  # the reader sees these even if they are special tokens

    @abstractmethod
    def start(self, prompt: str, chat: Chat) -> Start:
        """`prompt` is what the template made of `chat`."""

    def messages(self, turns: Sequence[Turn]) -> list[Json]:
        """The conversation as the template expects it."""
        return [_message(turn) for turn in turns]

    def variables(self, chat: Chat) -> Json:
        """What else the template is given."""
        variables: Json = {}
        if chat.tools:
            functions = [{key: value for key, value in vars(tool).items() if value is not None} for tool in chat.tools]
            variables["tools"] = [{"type": "function", "function": function} for function in functions]
        if chat.effort:
            variables |= {"enable_thinking": chat.effort != "none", "reasoning_effort": chat.effort}
        return variables


def _message(turn: Turn) -> Json:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    rest = {"reasoning_content": turn.reasoning, "tool_calls": calls, "tool_call_id": turn.call_id, "name": turn.name}
    return {"role": turn.role, "content": turn.content} | {key: value for key, value in rest.items() if value}
