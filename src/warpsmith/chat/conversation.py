"""A conversation from Python, as a prompt."""

import re
from collections.abc import Mapping, Sequence

from warpsmith.chat.formats import format_of
from warpsmith.chat.limits import check_counts
from warpsmith.chat.template import ChatTemplate, Message
from warpsmith.chat.transcript import CLOSING, OPENING, Transcript
from warpsmith.checkpoint import Tokenizer

_REASONING = re.compile(rf"\A{OPENING}.*?({CLOSING}|\Z)", re.DOTALL)


def begin_answer(
    tokenizer: Tokenizer, messages: Sequence[Message], context: int | None = None
) -> tuple[list[int], Transcript]:
    """A conversation's prompt, and how to read the answer to it."""
    dialect = format_of(tokenizer.template_source)
    # A template that knows the tags deals with old reasoning itself.
    if dialect.thinks and "</think>" not in dialect.markers and isinstance(messages, list | tuple):
        check_counts(messages, None)
        messages = [_without_reasoning(message) for message in messages]
    prompt = ChatTemplate(tokenizer.templates, tokenizer.special_tokens).render(messages, {}, context)
    ids = tokenizer.start_chat(tokenizer.encode_rendered(prompt, context))
    return ids, Transcript(tokenizer, dialect, prompt) if dialect.thinks else Transcript(tokenizer)


def _without_reasoning(message: Message) -> Message:
    """So that an answer's text can go back into the conversation. One that is malformed is left for the checks."""
    if isinstance(message, Mapping) and message.get("role") == "assistant" and isinstance(message.get("content"), str):
        return {**message, "content": _REASONING.sub("", message["content"])}
    return message
