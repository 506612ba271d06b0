"""From a request to its prompt's tokens, and to the `Answer` that will read the model's."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from warpsmith.chat.answer import Answer
from warpsmith.chat.encoder import ChatEncoder
from warpsmith.chat.formats import Chat, Output, Turn, format_of
from warpsmith.chat.formats.lark import Lark
from warpsmith.chat.formats.writer import Writer
from warpsmith.chat.grammar import Grammars
from warpsmith.chat.limits import check_counts, check_given, check_nesting
from warpsmith.chat.quirks import THINK_CLOSE, THINK_OPEN, Quirks
from warpsmith.chat.template import ChatTemplate, Message
from warpsmith.chat.thinking import ThinkingBudget
from warpsmith.checkpoint import ModelSpec, Tokenizer
from warpsmith.engine.request import Options, check_options, new_sequence
from warpsmith.engine.sequence import Sequence
from warpsmith.errors import ArgumentError, PromptTooLongError

_REASONING = re.compile(rf"\A{THINK_OPEN}(.*?)(?:{THINK_CLOSE}|\Z)", re.DOTALL)
_RESERVED_VARIABLES = {"self", "messages", "tools", "chat_template", "add_generation_prompt"}
_NO_TURNS = Chat([])


class _Prompt(NamedTuple):
    text: str  # as the template wrote it
    tokens: list[int]  # with what the client has begun of the answer


class ChatModel:
    """A model's tokenizer, chat template and chat format. Threads may share it.

    Each method checks a request, tokenizes it and returns its `Answer`, whose `sequence` is ready for `EngineCore.add`.
    That is slow for a long prompt, and needs nothing of the engine.
    """

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, context: int) -> None:
        self.tokenizer, self.spec, self.context = tokenizer, spec, context
        self._format = format_of(tokenizer.template_source)
        self._template = ChatTemplate(tokenizer.templates, tokenizer.special_tokens)
        self._writer = Writer(self._format)
        self._encoder = ChatEncoder(tokenizer)
        self._controls = tokenizer.single_tokens(self._format.markers)
        self._grammars = Grammars(tokenizer, spec, self._controls)
        self._quirks = Quirks(self._render_sample)

    def warm_up(self) -> None:
        """Indexes the vocabulary for grammars, which holds the interpreter's lock and would pause every stream."""
        if self.spec.end_tokens:
            self._grammars.vocabulary()

    def prepare_text(
        self,
        prompt: str | list[int],
        options: Options,
        stops: Iterable[str] = (),
        *,
        continues: bool = True,
        output: Output | None = None,
    ) -> Answer:
        """Continues a text or token ids, with no template and no parsing. `continues` is as for `Answer`."""
        check_options(options)
        tokens = self.tokenizer.encode(prompt, context=self.context) if isinstance(prompt, str) else prompt
        sequence = self._sequence(tokens, options)
        if output:
            self.constrain(sequence, output)
        return Answer(sequence, self.tokenizer, continues=continues or bool(output), stops=tuple(stops))

    def prepare_chat(self, chat: Chat, options: Options, stops: Iterable[str] = ()) -> Answer:
        """Answers a conversation from an API, which the chat format first writes in the template's terms."""
        return next(self.prepare_choices(chat, [options], stops))

    def prepare_choices(self, chat: Chat, options: list[Options], stops: Iterable[str] = ()) -> Iterator[Answer]:
        """As `prepare_chat`, with an answer for each of `options`. The conversation is rendered once."""
        check_options(options[0])
        prompt = self._prompt(self._written(chat), chat, options[0].get("cache_salt"), self.context)
        return (self._answer(prompt, chat, each, stops) for each in options)

    def prepare_messages(
        self, messages: list[Message], options: Options, stops: Iterable[str] = (), chat: Chat = _NO_TURNS
    ) -> Answer:
        """Answers a conversation that is in the template's terms already. `chat` gives all but the turns."""
        check_options(options)
        prompt = self._prompt(self._as_given(messages, chat), chat, options.get("cache_salt"), self.context)
        return self._answer(prompt, chat, options, stops)

    def tokenize_chat(self, chat: Chat, salt: str | None, limit: int) -> list[int]:
        """The prompt that `prepare_chat` makes. It may pass the context, but not by much more than `limit` tokens."""
        return self._prompt(self._written(chat, limit), chat, salt, limit).tokens

    def tokenize_messages(self, messages: list[Message], chat: Chat, salt: str | None, limit: int) -> list[int]:
        """The same for `prepare_messages`."""
        return self._prompt(self._as_given(messages, chat), chat, salt, limit).tokens

    def constrain(self, sequence: Sequence, output: Output) -> None:
        """Holds all of an answer to `output`, from its first token."""
        _check_output(output)
        self._constrain(sequence, output, lambda lark: lark.output(output))

    def _written(self, chat: Chat, limit: int | None = None) -> list[Message]:
        self._check(chat, limit)
        turns = _with_results_in_order(_with_one_opening_system_turn(chat.turns))
        if chat.variables.get("preserve_thinking", chat.keeps_reasoning):
            turns = self._quirks.with_old_reasoning(turns)
        return self._writer.messages(replace(chat, turns=turns))

    def _as_given(self, messages: list[Message], chat: Chat) -> list[Message]:
        self._check(chat)
        # A template that knows the think tags deals with old reasoning itself.
        if self._format.thinks and "</think>" not in self._format.markers and isinstance(messages, list | tuple):
            check_counts(messages, None)
            return [_without_reasoning(message) for message in messages]
        return messages

    def _prompt(self, messages: list[Message], chat: Chat, salt: str | None, limit: int) -> _Prompt:
        """`messages` are the turns of `chat`, as the template takes them."""
        variables = self._format.variables(chat)
        if chat.effort:
            variables["reasoning_effort"] = self._quirks.nearest_effort(variables["reasoning_effort"])
        text = self._template.render(messages, variables | chat.variables, limit)
        continued = self._writer.continued(text, self._format.start(text, chat).suffix, chat)
        return _Prompt(text, self._encoder.encode(continued, limit, salt))

    def _answer(self, prompt: _Prompt, chat: Chat, options: Options, stops: Iterable[str]) -> Answer:
        text, tokens = prompt
        start, in_reasoning = self._format.start(text, chat), self._format.opens_reasoning(text, chat)
        sequence, budget = self._sequence(tokens, options), chat.thinking_budget
        # A budget is no constraint if it leaves no room for the closing marker and one token of the answer.
        if budget is not None and self._format.thinks and not chat.begun and len(tokens) + budget + 1 < sequence.limit:
            limited = ThinkingBudget(budget, self._format.reasoning, in_reasoning, self.tokenizer, self._controls)
            sequence.constraints.insert(0, limited)
        if chat.is_constrained:
            key = chat.offered, chat.must_call, chat.one_call, chat.output, bool(chat.begun), in_reasoning
            self._constrain(sequence, key, lambda lark: self._format.grammar(lark, chat, in_reasoning=in_reasoning))
        return Answer(
            sequence,
            self.tokenizer,
            continues=bool(start.suffix or chat.output),
            stops=tuple(stops),
            start=start,
            controls=self._controls,
            one_call=chat.one_call,
        )

    def _constrain(self, sequence: Sequence, key: object, write: Callable[[Lark], str]) -> None:
        if not (self.spec.end_tokens and self.spec.end_tokens <= sequence.end_tokens):
            message = "a constrained answer needs an end token, so the model must have one and ignore_eos must be off"
            raise ArgumentError(message, "ignore_eos")

        def source() -> str:
            lark = Lark(self._format.markers, self._controls)
            return lark.source(write(lark))

        sequence.constraints.insert(0, self._grammars.compile((sequence.salt, key), source))

    def _render_sample(self, chat: Chat) -> str:
        return self._template.render(self._writer.messages(chat), self._format.variables(chat) | chat.variables)

    def _sequence(self, tokens: list[int], options: Options) -> Sequence:
        if len(tokens) >= self.context:
            raise PromptTooLongError(f"{len(tokens)} tokens", self.context)
        return new_sequence("prompt", tokens, options, self.spec, self.context)

    def _check(self, chat: Chat, limit: int | None = None) -> None:
        check_counts(chat.turns, chat.tools)
        turns = [[turn.content, turn.reasoning, *(call.arguments for call in turn.calls)] for turn in chat.turns]
        tools = [[tool.description, tool.parameters] for tool in chat.tools]
        characters = check_nesting("messages", turns) + check_nesting("tools", tools) + len(chat.begun)
        check_given(characters, limit or self.context)
        check_reserved(chat.variables)
        if chat.tools and not self._format.has_tools:
            message = "tools is not supported for this model: its chat template has no known form of tool call"
            raise ArgumentError(message, "tools")
        if chat.must_call and not chat.offered:
            message = f"tool_choice asks for {chat.named_tool or 'a tool'}, and tools does not offer it"
            raise ArgumentError(message, "tool_choice")
        if chat.must_call and chat.begun:
            raise ArgumentError("tool_choice cannot force a call in an answer that has begun", "tool_choice")
        if chat.output:
            _check_output(chat.output)
            if chat.begun:
                raise ArgumentError("a schema or regex cannot hold an answer that has begun")


def check_reserved(variables: Mapping[str, object]) -> None:
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        message = f"chat_template_kwargs has {min(reserved)}, which Warpsmith sets itself"
        raise ArgumentError(message, "chat_template_kwargs")


def _check_output(output: Output) -> None:
    if (output.schema is None) == (output.regex is None):
        raise ArgumentError("an answer should have either a schema or a regex, and not both")
    check_nesting("schema", output.schema)
    try:
        json.dumps(vars(output), ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"the schema or regex should hold only what JSON can: {error}") from error


def split_reasoning(answer: str) -> tuple[str, str]:
    """What an answer has between its opening think tags, and the rest of it."""
    found = _REASONING.match(answer)
    return (found[1], answer[found.end() :]) if found else ("", answer)


def _without_reasoning(message: Message) -> Message:
    """Drops the think tags and what they hold from an earlier answer. The template refuses a malformed message."""
    if isinstance(message, Mapping) and message.get("role") == "assistant" and isinstance(message.get("content"), str):
        return {**message, "content": split_reasoning(message["content"])[1]}
    return message


def _with_results_in_order(turns: list[Turn]) -> list[Turn]:
    """Sorts tool results into the order of their calls, since most templates print no ids."""
    ordered: list[Turn] = []
    for are_results, group in itertools.groupby(turns, lambda turn: turn.role == "tool"):
        run, calls = list(group), ordered[-1].calls if ordered and are_results else []
        places: dict[str | None, int] = {call.id: place for place, call in enumerate(calls)}
        if all(turn.call_id in places for turn in run):
            run.sort(key=lambda turn: places[turn.call_id])
        ordered += run
    return ordered


def _with_one_opening_system_turn(turns: list[Turn]) -> list[Turn]:
    """Joins the leading system turns. Agents send several, and many templates read only the first."""
    count = next((index for index, turn in enumerate(turns) if turn.role != "system"), len(turns))
    if count < 2:
        return turns
    return [replace(turns[0], content="\n\n".join(turn.content for turn in turns[:count])), *turns[count:]]
