"""A conversation from Python, as a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warpsmith.checkpoint import Tokenizer
from warpsmith.checkpoint.chat import Message
from warpsmith.dialects import dialect_of
from warpsmith.engine.transcript import CLOSING, OPENING, Transcript

_REASONING = re.compile(rf"\A{OPENING}.*?({CLOSING}|\Z)", re.DOTALL)


def begin_answer(
    tokenizer: Tokenizer, messages: Sequence[Message], context: int | None = None
) -> tuple[list[int], Transcript]:
    """A conversation's prompt, and how to read the answer to it."""
    dialect = dialect_of(tokenizer.template_source)
    if not dialect.thinks:
        return tokenizer.encode_chat(tokenizer.render(messages), context), Transcript(tokenizer)
    if "</think>" not in dialect.markers and isinstance(messages, list | tuple):  # else the template deals with them
        messages = [_without_reasoning(message) for message in messages]
    prompt = tokenizer.render(messages)
    marked = replace(tokenizer, shown=frozenset(dialect.markers))
    return tokenizer.encode_chat(prompt, context), Transcript(marked, dialect, prompt)


def _without_reasoning(message: Message) -> Message:
    """So that an answer's text can go back into the conversation. One that is malformed is left for the checks."""
    if isinstance(message, Mapping) and message.get("role") == "assistant" and isinstance(message.get("content"), str):
        return {**message, "content": _REASONING.sub("", message["content"])}
    return message
