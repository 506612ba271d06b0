"""`ChatFormat`: how a family writes reasoning and tool calls, which its chat template alone does not say."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from warpsmith.chat.formats.conversation import Chat, Json, Turn
from warpsmith.chat.formats.prose import Offered
from warpsmith.chat.formats.reader import Reader
from warpsmith.chat.formats.schema import Schema


class Start(NamedTuple):
    """How an answer begins. A call is forced by writing its start for the model."""

    suffix: str  # goes after the template's text
    reader: Reader
    lead: str = ""  # the part of `suffix` that the reader must see before the model's own text


class ChatFormat(ABC):
    has_tools: ClassVar[bool] = False
    thinks: bool = True
    markers: ClassVar[tuple[str, ...]]  # the reader sees these even if they are special tokens

    @abstractmethod
    def start(self, prompt: str, chat: Chat) -> Start:
        """Sets up the answer to `prompt`, which is what the template made of `chat`."""

    def messages(self, chat: Chat) -> list[Json]:
        """The conversation as the template expects it."""
        return [message(turn) for turn in chat.turns]

    def variables(self, chat: Chat) -> Json:
        """The template's variables other than the messages."""
        variables: Json = {}
        if chat.tools:
            functions = [{key: value for key, value in vars(tool).items() if value is not None} for tool in chat.tools]
            variables["tools"] = [{"type": "function", "function": function} for function in functions]
        if chat.effort:
            variables |= {"enable_thinking": chat.effort != "none", "reasoning_effort": chat.effort}
        return variables


def offered_in(chat: Chat) -> Offered:
    """The tools that the answer may call."""
    return {tool.name: Schema(tool.parameters) for tool in chat.tools if chat.named_tool in (None, tool.name)}


def only_choice(offered: Offered) -> str | None:
    """The name that a forced call must have. A model that is left to write it may make one up."""
    return next(iter(offered)) if len(offered) == 1 else None


def with_system_first(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, with all system turns joined into one at the front."""
    system = "\n\n".join(turn.content for turn in turns if turn.role == "system")
    rest = [turn for turn in turns if turn.role != "system"]
    return [Turn("system", system), *rest] if system else rest


def with_object_arguments(turn: Turn) -> Turn:
    """The turn with {} for arguments that are not an object, since some templates go through them key by key."""
    calls = [call if isinstance(call.arguments, dict) else replace(call, arguments={}) for call in turn.calls]
    return replace(turn, calls=calls)


def message(turn: Turn) -> Json:
    """A turn as a message in OpenAI's shape, which most templates expect."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    rest = {"reasoning_content": turn.reasoning, "tool_calls": calls, "tool_call_id": turn.call_id, "name": turn.name}
    return {"role": turn.role, "content": turn.content} | {key: value for key, value in rest.items() if value}
