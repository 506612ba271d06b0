"""The served model's side of a request: its prompt as tokens, its settings, and the reader of its answer."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import cast

from warpsmith.checkpoint import Checkpoint
from warpsmith.dialects import Chat, Json, Reader, Turn, dialect_of
from warpsmith.engine.request import Options, check_options, check_tokens
from warpsmith.errors import ArgumentError
from warpsmith.server.encoder import ChatEncoder
from warpsmith.server.request import HttpError, Request

# Real text has 3 to 5 characters a token. A text with more than this for each of the context's is not even tokenized.
_CHARACTERS_A_TOKEN = 32
_RESERVED_VARIABLES = {"self", "messages", "tools", "chat_template", "add_generation_prompt"}


@dataclass(frozen=True)
class Plan:
    """A request that has passed every check."""

    tokens: list[int]
    options: Options
    stops: list[str]
    reader: Reader | None = None  # None leaves the text as it is
    lead: str = ""  # what the prompt has of the answer, for the reader
    fresh: bool = False  # the answer starts a text, and does not continue one
    one_call: bool = False


class Model:
    def __init__(self, name: str, checkpoint: Checkpoint, context: int) -> None:
        tokenizer = checkpoint.tokenizer
        assert tokenizer is not None, "the command refuses such a model before loading it"
        self.name, self.tokenizer, self.context = name, tokenizer, context
        self._vocabulary = checkpoint.spec.vocabulary
        self._defaults: Json = {"max_tokens": None, "temperature": 1.0, **checkpoint.sampling}
        self._dialect = dialect_of(tokenizer.template_source)
        self._encoder = ChatEncoder(tokenizer)
        self._marked = functools.cache(replace(tokenizer, shown=frozenset(self._dialect.markers)).spell)
        self.spell = functools.cache(tokenizer.vocabulary.spell)

    def visible(self, token: int, *, markers: bool) -> bytes:
        """What a token adds to an answer. Of the special tokens, only the dialect's markers can add anything."""
        return self._marked(token) if markers else self.spell(token, False)

    def plan(self, request: Request) -> Plan:
        """Slow for a long prompt, and safe to call from any thread."""
        options = cast(Options, self._defaults | request.options)
        check_options(options)
        prompt = request.prompt
        if isinstance(prompt, Chat):
            return self._plan_chat(prompt, options, request.stops)
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(self._bounded(prompt))
        return Plan(self._fitting(prompt), options, request.stops)

    def _plan_chat(self, chat: Chat, options: Options, stops: list[str]) -> Plan:
        self._check(chat)
        turns = _with_results_in_order(_with_one_opening_system_turn(chat.turns))
        messages = self._dialect.messages(replace(chat, turns=turns))
        text = self.tokenizer.render(messages, **self._dialect.variables(chat) | chat.variables)
        suffix, reader, lead = self._dialect.start(text, chat)
        tokens = self._fitting(self._encoder.encode(self._bounded(text + suffix)))
        return Plan(tokens, options, stops, reader, lead, fresh=not suffix, one_call=chat.one_call)

    def _check(self, chat: Chat) -> None:
        if reserved := chat.variables.keys() & _RESERVED_VARIABLES:
            raise ArgumentError(f"chat_template_kwargs has {min(reserved)}, which the server sets itself")
        if chat.tools and not self._dialect.has_tools:
            message = "tools is not supported for this model: its chat template has no known form of tool call"
            raise HttpError(400, message, param="tools")
        offered = [tool.name for tool in chat.tools if chat.named_tool in (None, tool.name)]
        if chat.must_call and not offered:
            message = f"tool_choice asks for {chat.named_tool or 'a tool'}, and tools does not offer it"
            raise HttpError(400, message, param="tool_choice")
        if chat.must_call and chat.begun:
            raise HttpError(400, "tool_choice cannot force a call in an answer that has begun", param="tool_choice")

    def _bounded(self, text: str) -> str:
        if len(text) > self.context * _CHARACTERS_A_TOKEN:
            raise self._too_long(f"{len(text)} characters")
        return text

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        return check_tokens("prompt", tokens, self._vocabulary)

    def _too_long(self, size: str) -> HttpError:
        """Agents look for these first words, or for the code, and then shorten their history."""
        message = f"prompt is too long: it has {size}, and the context holds {self.context} tokens with the answer"
        return HttpError(400, message, code="context_length_exceeded")


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Most templates print no ids, so only its place says which call a result answers."""
    ordered: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run, calls = list(group), ordered[-1].calls if ordered and are_results else []
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        if all(turn.call_id in places for turn in run):
            run.sort(key=lambda turn: places[turn.call_id])
        ordered += run
    return ordered


def _with_one_opening_system_turn(turns: list[Turn]) -> list[Turn]:
    """Agents send several, and many templates read only the first."""
    count = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    if count < 2:
        return turns
    return [replace(turns[0], content="\n\n".join(turn.content for turn in turns[:count])), *turns[count:]]
