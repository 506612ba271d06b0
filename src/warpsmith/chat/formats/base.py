"""`ChatFormat`: how a family writes reasoning and tool calls, which its chat template alone does not say."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple

from warpsmith.chat.formats.arguments import Parameters
from warpsmith.chat.formats.conversation import Chat, Json, Tool, Turn
from warpsmith.chat.formats.lark import SPACE, Lark, one_of
from warpsmith.chat.formats.prose import Offered
from warpsmith.chat.formats.reader import Reader
from warpsmith.chat.formats.schema import Schema
from warpsmith.checkpoint.tokenizer.markup import joined


class Start(NamedTuple):
    """How an answer begins."""

    suffix: str  # goes after the template's text
    reader: Reader
    lead: str = ""  # the part of `suffix` that the reader must see before the model's own text


class Reasoning(NamedTuple):
    opener: str
    closer: str
    endings: tuple[str, ...]  # what the model is made to write, one or another, when its budget is spent


class CallList(NamedTuple):
    """What stands around the calls of an answer."""

    openers: tuple[str, ...] = ()  # any one comes first
    between: str = ""
    end: str = ""
    weak: tuple[str, ...] = ()  # the reader takes these for the start of a call too, so a grammar keeps them out


class ChatFormat(ABC):
    has_tools: ClassVar[bool] = False
    thinks: bool = True
    markers: ClassVar[tuple[str, ...]]  # the reader sees these even if they are special tokens
    reasoning: ClassVar[Reasoning]
    call_list: ClassVar[CallList] = CallList()

    @abstractmethod
    def start(self, prompt: str, chat: Chat) -> Start:
        """Sets up the answer to `prompt`, which is what the template made of `chat`."""

    def opens_reasoning(self, prompt: str, chat: Chat) -> bool:
        """Whether the answer's first token is reasoning already."""
        return self.thinks and not chat.begun and prompt.rstrip().endswith(self.reasoning.opener)

    def begin(self, prompt: str, chat: Chat) -> str:
        """What the client has begun of the answer, after the end of any reasoning that the prompt has opened."""
        is_open = self.thinks and prompt.rstrip().endswith(self.reasoning.opener)
        return (self.reasoning.endings[0] if is_open and chat.begun else "") + chat.begun

    def grammar(self, lark: Lark, chat: Chat, *, in_reasoning: bool) -> str:
        """An answer to a constrained `chat`. Its reasoning is free, but must be closed."""
        openers, between, end, weak = self.call_list
        choices = []
        if chat.offered:
            call = lark.rule(one_of(self.call(lark, Parameters(tool)) for tool in chat.offered))
            more = "" if chat.one_call else f"({lark.literal(between)} {call})*"
            calls = lark.rule(f"{call} {more} {lark.literal(end)}")
        if chat.must_call or chat.output:
            choices += [f"{lark.literal(opener)} {calls}" for opener in openers if chat.offered]
            choices += [lark.output(chat.output)] if chat.output and not chat.must_call else []
            space = SPACE
        else:
            choices += [f"{lark.text(opener, without=weak)} {calls}" for opener in openers]
            choices += [lark.text(without=weak)]
            space = ""
        if not self.thinks or chat.begun:
            return one_of(choices)
        thought = f"{lark.text(self.reasoning.closer)} {space}"
        if not in_reasoning:
            thought = f"({lark.literal(self.reasoning.opener)} {thought})?"
        return f"{thought} {one_of(choices)}"

    def call(self, lark: Lark, schema: Parameters) -> str:
        """The grammar of one call, less what `call_list` puts around it."""
        raise NotImplementedError

    def messages(self, chat: Chat) -> list[Json]:
        """The conversation as the template expects it."""
        return [message(turn) for turn in chat.turns]

    def variables(self, chat: Chat) -> Json:
        """The template's variables other than the messages."""
        variables: Json = {}
        if chat.tools:
            variables["tools"] = [{"type": "function", "function": described(tool)} for tool in chat.listed]
        if chat.effort:
            variables |= {"enable_thinking": chat.effort != "none", "reasoning_effort": chat.effort}
        if chat.keeps_reasoning:
            variables |= {"preserve_thinking": True, "clear_thinking": False}  # Qwen's word and GLM's
        return variables


def described(tool: Tool) -> Json:
    description = {} if tool.description is None else {"description": tool.description}
    return {"name": tool.name, **description, "parameters": tool.parameters}


def offered_in(chat: Chat) -> Offered:
    """How to read the arguments of each tool that the answer may call."""
    return {tool.name: Parameters(tool) if chat.is_constrained else Schema(tool.parameters) for tool in chat.offered}


def without_late_system(turns: Sequence[Turn]) -> list[Turn]:
    """The turns, for a template that has a system turn only at the front. Later ones join a neighbouring turn.

    At the front, one would change the start of the prompt. As a user's turn, it would make the template drop all the
    reasoning before it. Either way, an agent would lose its cached prefix.
    """
    kept: list[tuple[Turn, list[str]]] = []  # each with the parts of its new content
    notes: list[str] = []
    for index, turn in enumerate(turns):
        if turn.role == "system" and index:
            notes.append(f"<system>\n{turn.content}\n</system>")
        else:
            if notes and turn.role == "assistant" and kept[-1][0].role == "assistant":
                kept.append((Turn("user"), notes))
                notes = []
            kept.append((turn, [turn.content]))
        if notes and kept[-1][0].role != "assistant":
            kept[-1][1].extend(notes)
            notes = []
    kept += [(Turn("user"), notes)] if notes else []
    return [replace(turn, content=joined(parts, "\n\n")) for turn, parts in kept]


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
