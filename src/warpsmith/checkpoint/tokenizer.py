"""Text to token ids and back, whichever file the vocabulary came from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from warpsmith.checkpoint.chat import ChatTemplate, Message
from warpsmith.errors import ArgumentError

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTERS_A_TOKEN = 32  # real text has 3 to 5


class TextStream:
    """Decodes token by token, holding back a character until all its bytes have come."""

    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        # A token's text depends on what precedes it (a leading space is dropped at the start),
        # so the window keeps the tokens of the last piece in front of the new ones.
        self._window: list[int] = []
        self._old_tokens = 0
        self._sent = 0  # characters of the window's text

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        piece = text.rstrip(_INCOMPLETE)[self._sent :]
        self._sent += len(piece)
        if piece and self._sent == len(text):
            del self._window[: self._old_tokens]
            self._old_tokens = len(self._window)
            self._sent = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        """Whatever is still held back, as replacement characters. This ends the text."""
        rest = self._decode(self._window)[self._sent :]
        self._window, self._old_tokens, self._sent = [], 0, 0
        return rest


class Vocabulary(Protocol):
    def encode(self, text: str, special: bool) -> list[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def spell(self, token: int, special: bool) -> bytes:
        """What a token adds in the middle of a text. A special token adds nothing, unless `special`."""


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]  # by the names that templates use, such as bos_token
    templates: Mapping[str, ChatTemplate]
    end_tokens: frozenset[int]
    chat_start: tuple[int, ...] = ()  # begins a conversation even if the template leaves it out
    shown: frozenset[str] = frozenset()  # the special tokens that decoded text keeps

    @property
    def has_chat_template(self) -> bool:
        return bool(self.templates)

    @property
    def template_source(self) -> str:
        """Of all its chat templates together."""
        return "".join(template.source for template in self.templates.values())

    def encode(self, text: str, *, special: bool = True, context: int | None = None) -> list[int]:
        """With `special`, adds what the model expects around a text, such as its start token."""
        if not isinstance(text, str):
            raise ArgumentError(f"text is {text!r:.60}, but should be a string")
        if context is not None and len(text) > context * _CHARACTERS_A_TOKEN:
            raise ArgumentError(f"prompt is too long: it has {len(text)} characters, and the context holds {context}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ArgumentError(
                f"text has {text[error.start]!r} at index {error.start}, but should be valid Unicode"
            ) from error
        return self.vocabulary.encode(text, special)

    def decode(self, ids: Sequence[int]) -> str:
        """The text. An id in the padding past the vocabulary has none."""
        if self.shown:
            return b"".join(map(self.spell, ids)).decode("utf-8", "replace")
        return self.vocabulary.decode(ids)

    def spell(self, token: int) -> bytes:
        """What a token adds in the middle of decoded text."""
        if plain := self.vocabulary.spell(token, False):
            return plain
        special = self.vocabulary.spell(token, True)
        return special if special.decode("utf-8", "replace") in self.shown else b""

    def stream(self) -> TextStream:
        return TextStream(self.decode)

    def chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """The ids of a conversation, up to where the assistant's answer begins."""
        return self.encode_chat(self.render(messages, **variables))

    def encode_chat(self, rendered: str, context: int | None = None) -> list[int]:
        return self.start_chat(self.encode(rendered, special=False, context=context))

    def start_chat(self, ids: list[int]) -> list[int]:
        return ids if tuple(ids[: len(self.chat_start)]) == self.chat_start else [*self.chat_start, *ids]

    def render(self, messages: Sequence[Message], *, chat_template: str | None = None, **variables: Any) -> str:
        """The same as text. `chat_template` picks one of several by name; the rest go to the template."""
        if not self.templates:
            raise ArgumentError("this model has no chat template, so give it a plain prompt instead of messages")
        for_tools = variables.get("tools") is not None and "tool_use" in self.templates
        name = chat_template or ("tool_use" if for_tools else "default")
        if name not in self.templates:
            raise ArgumentError(f"chat_template is {name!r:.60}, but should be one of {', '.join(self.templates)}")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self.special_tokens}
        return self.templates[name].render(messages, defaults | variables)
