"""The served model's side of a request: its prompt as tokens, its settings, and the reader of its answer."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import cast

from warpsmith.chat.formats import Chat, Json, Reader, Turn, format_of
from warpsmith.chat.limits import check_counts, check_given, check_nesting
from warpsmith.chat.template import ChatTemplate
from warpsmith.checkpoint import Checkpoint
from warpsmith.engine.request import Options, check_options, check_tokens
from warpsmith.errors import ArgumentError, PromptTooLongError
from warpsmith.server.encoder import ChatEncoder
from warpsmith.server.request import HttpError, Request
from warpsmith.server.writer import Writer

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
        self._format = format_of(tokenizer.template_source)
        self._template = ChatTemplate(tokenizer.templates, tokenizer.special_tokens)
        self._encoder = ChatEncoder(tokenizer)
        self._writer = Writer(self._format)
        self.token_bytes = functools.cache(tokenizer.vocabulary.token_bytes)

    def plan(self, request: Request) -> Plan:
        """Slow for a long prompt, and safe to call from any thread."""
        options = cast(Options, self._defaults | request.options)
        check_options(options)
        prompt = request.prompt
        try:
            if isinstance(prompt, Chat):
                return self._plan_chat(prompt, options, request.stops)
            if isinstance(prompt, str):
                prompt = self.tokenizer.encode(prompt, context=self.context)
            return Plan(self._fitting(prompt), options, request.stops)
        except PromptTooLongError as error:
            raise HttpError(400, str(error), code="context_length_exceeded") from None

    def _plan_chat(self, chat: Chat, options: Options, stops: list[str]) -> Plan:
        self._check(chat)
        turns = _with_results_in_order(_with_one_opening_system_turn(chat.turns))
        messages = self._writer.messages(replace(chat, turns=turns))
        text = self._template.render(messages, self._format.variables(chat) | chat.variables, self.context)
        suffix, reader, lead = self._format.start(text, chat)
        text = self._writer.continued(text, suffix, chat)
        tokens = self._fitting(self._encoder.encode(text, self.context, options.get("cache_salt")))
        return Plan(tokens, options, stops, reader, lead, fresh=not suffix, one_call=chat.one_call)

    def _check(self, chat: Chat) -> None:
        check_counts(chat.turns, chat.tools)
        turns = [[turn.content, turn.reasoning, *(call.arguments for call in turn.calls)] for turn in chat.turns]
        tools = [[tool.description, tool.parameters] for tool in chat.tools]
        check_given(check_nesting("messages", turns) + check_nesting("tools", tools) + len(chat.begun), self.context)
        if reserved := chat.variables.keys() & _RESERVED_VARIABLES:
            raise ArgumentError(f"chat_template_kwargs has {min(reserved)}, which the server sets itself")
        if chat.tools and not self._format.has_tools:
            message = "tools is not supported for this model: its chat template has no known form of tool call"
            raise HttpError(400, message, param="tools")
        offered = [tool.name for tool in chat.tools if chat.named_tool in (None, tool.name)]
        if chat.must_call and not offered:
            message = f"tool_choice asks for {chat.named_tool or 'a tool'}, and tools does not offer it"
            raise HttpError(400, message, param="tool_choice")
        if chat.must_call and chat.begun:
            raise HttpError(400, "tool_choice cannot force a call in an answer that has begun", param="tool_choice")

    def _fitting(self, tokens: list[int]) -> list[int]:
        if len(tokens) >= self.context:
            raise PromptTooLongError(f"{len(tokens)} tokens", self.context)
        return check_tokens("prompt", tokens, self._vocabulary)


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
