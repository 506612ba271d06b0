"""Writes a conversation in a chat format. The format's markers become markup, and a client's copies stay text."""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from warpsmith.chat.formats.base import ChatFormat
from warpsmith.chat.formats.conversation import Call, Chat, Json, Tool, Turn
from warpsmith.checkpoint.tokenizer.markup import joined, markup, with_leading_reasoning, with_markers

_SAMPLE = Chat([Turn("assistant", calls=[Call("id", "name", {})])], [Tool("name", None, {})])


class Writer:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        contents = "".join(message["content"] for message in chat_format.messages(_SAMPLE))
        secret = secrets.token_hex(8)
        # Some formats write calls into a turn's content. The client's copies of those markers are aliased meanwhile.
        self._aliases = {
            marker: f"<{secret}{at}>" for at, marker in enumerate(chat_format.markers) if marker in contents
        }

    def messages(self, chat: Chat) -> list[Json]:
        if not self._aliases:
            return self._format.messages(chat)
        hidden = replace(chat, turns=_mapped(self._hide, chat.turns), tools=_mapped(self._hide, chat.tools))
        return [_mapped(self._reveal, message) for message in self._format.messages(hidden)]

    def continued(self, prompt: str, suffix: str, chat: Chat) -> str:
        """The prompt with the start of the answer: what the format writes, then what the client has begun."""
        if not suffix:
            return prompt
        written = with_markers(suffix.removesuffix(chat.begun), self._format.markers)
        return joined([prompt, written, with_leading_reasoning(chat.begun)])

    def _hide(self, text: str) -> str:
        for marker, alias in self._aliases.items():
            text = text.replace(marker, alias)
        return text

    def _reveal(self, text: str, done: int = 0) -> str:
        if done == len(self._aliases):
            return text
        marker, alias = list(self._aliases.items())[done]
        return joined(
            [self._reveal(part.replace(alias, marker), done + 1) for part in text.split(marker)], markup(marker)
        )


def _mapped(change: Callable[[str], str], value: Any) -> Any:
    """A copy of `value` with `change` applied to every string in it."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, list):
        return [_mapped(change, item) for item in value]
    if isinstance(value, dict):
        return {change(key): _mapped(change, item) for key, item in value.items()}
    return replace(value, **_mapped(change, vars(value))) if isinstance(value, Turn | Call | Tool) else value
