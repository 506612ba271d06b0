"""From a request to its prompt's tokens, and to the `Answer` that will read the model's."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from warpsmith.chat.answer import Answer
from warpsmith.chat.encoder import ChatEncoder
from warpsmith.chat.formats import Chat, Turn, format_of
from warpsmith.chat.formats.writer import Writer
from warpsmith.chat.limits import check_counts, check_given, check_nesting
from warpsmith.chat.template import ChatTemplate, Message
from warpsmith.checkpoint import ModelSpec, Tokenizer
from warpsmith.engine.request import Options, check_options, new_sequence
from warpsmith.engine.sequence import Sequence
from warpsmith.errors import ArgumentError, PromptTooLongError

# Python's callers get every family's reasoning between these, which are Qwen3's.
THINK_OPEN, THINK_CLOSE = "<think>\n", "\n</think>\n\n"

_REASONING = re.compile(rf"\A{THINK_OPEN}(.*?)(?:{THINK_CLOSE}|\Z)", re.DOTALL)
_RESERVED_VARIABLES = {"self", "messages", "tools", "chat_template", "add_generation_prompt"}
_NO_TURNS = Chat([])


class ChatModel:
    """A model's tokenizer, chat template and chat format. Threads may share it.

    Each method checks a request, tokenizes it and returns its `Answer`, whose `sequence` is ready for `EngineCore.add`.
    That is slow for a long prompt, and needs nothing of the engine.
    """

    def __init__(self, tokenizer: Tokenizer, spec: ModelSpec, context: int) -> None:
        self.tokenizer, self.context = tokenizer, context
        self._spec = spec
        self._format = format_of(tokenizer.template_source)
        self._template = ChatTemplate(tokenizer.templates, tokenizer.special_tokens)
        self._writer = Writer(self._format)
        self._encoder = ChatEncoder(tokenizer)
        self._controls = _marker_tokens(tokenizer, self._format.markers)

    def prepare_text(
        self, prompt: str | list[int], options: Options, stops: Iterable[str] = (), *, continues: bool = True
    ) -> Answer:
        """Continues a text or token ids, with no template and no parsing. `continues` is as for `Answer`."""
        check_options(options)
        tokens = self.tokenizer.encode(prompt, context=self.context) if isinstance(prompt, str) else prompt
        return Answer(self._sequence(tokens, options), self.tokenizer, continues=continues, stops=tuple(stops))

    def prepare_chat(self, chat: Chat, options: Options, stops: Iterable[str] = ()) -> Answer:
        """Answers a conversation from an API, which the chat format first writes in the template's terms."""
        check_options(options)
        self._check(chat)
        turns = _with_results_in_order(_with_one_opening_system_turn(chat.turns))
        return self._prepare(self._writer.messages(replace(chat, turns=turns)), chat, options, stops)

    def prepare_messages(
        self, messages: list[Message], options: Options, stops: Iterable[str] = (), chat: Chat = _NO_TURNS
    ) -> Answer:
        """Answers a conversation that is in the template's terms already. `chat` gives all but the turns."""
        check_options(options)
        self._check(chat)
        # A template that knows the think tags deals with old reasoning itself.
        if self._format.thinks and "</think>" not in self._format.markers and isinstance(messages, list | tuple):
            check_counts(messages, None)
            messages = [_without_reasoning(message) for message in messages]
        return self._prepare(messages, chat, options, stops)

    def _prepare(self, messages: list[Message], chat: Chat, options: Options, stops: Iterable[str]) -> Answer:
        """`chat` gives all but the turns, which are `messages`."""
        text = self._template.render(messages, self._format.variables(chat) | chat.variables, self.context)
        start = self._format.start(text, chat)
        text = self._writer.continued(text, start.suffix, chat)
        tokens = self._encoder.encode(text, self.context, options.get("cache_salt"))
        return Answer(
            self._sequence(tokens, options),
            self.tokenizer,
            continues=bool(start.suffix),
            stops=tuple(stops),
            start=start,
            controls=self._controls,
            one_call=chat.one_call,
        )

    def _sequence(self, tokens: list[int], options: Options) -> Sequence:
        if len(tokens) >= self.context:
            raise PromptTooLongError(f"{len(tokens)} tokens", self.context)
        return new_sequence("prompt", tokens, options, self._spec, self.context)

    def _check(self, chat: Chat) -> None:
        check_counts(chat.turns, chat.tools)
        turns = [[turn.content, turn.reasoning, *(call.arguments for call in turn.calls)] for turn in chat.turns]
        tools = [[tool.description, tool.parameters] for tool in chat.tools]
        check_given(check_nesting("messages", turns) + check_nesting("tools", tools) + len(chat.begun), self.context)
        if reserved := chat.variables.keys() & _RESERVED_VARIABLES:
            message = f"chat_template_kwargs has {min(reserved)}, which Warpsmith sets itself"
            raise ArgumentError(message, "chat_template_kwargs")
        if chat.tools and not self._format.has_tools:
            message = "tools is not supported for this model: its chat template has no known form of tool call"
            raise ArgumentError(message, "tools")
        offered = [tool.name for tool in chat.tools if chat.named_tool in (None, tool.name)]
        if chat.must_call and not offered:
            message = f"tool_choice asks for {chat.named_tool or 'a tool'}, and tools does not offer it"
            raise ArgumentError(message, "tool_choice")
        if chat.must_call and chat.begun:
            raise ArgumentError("tool_choice cannot force a call in an answer that has begun", "tool_choice")


def _marker_tokens(tokenizer: Tokenizer, markers: Iterable[str]) -> dict[int, str]:
    """The markers that the vocabulary has as tokens, by id."""
    return {
        token: marker
        for marker in markers
        for token in tokenizer.encode(marker, special=False)
        if tokenizer.token_bytes(token, True).strip() == marker.encode()
    }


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
