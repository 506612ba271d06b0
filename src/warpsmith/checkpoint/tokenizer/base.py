"""Text to token ids and back, whichever file the vocabulary came from."""

import codecs
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple, Protocol

from warpsmith.checkpoint.tokenizer.markup import sliced
from warpsmith.errors import ArgumentError, PromptTooLongError, shown

Encoder = Callable[[str], list[int]]

MAX_CHARACTERS_PER_TOKEN = 32  # real text has 3 to 5

_ROLE_TOKENS = frozenset(f"<|{role}|>" for role in ("system", "developer", "user", "assistant", "tool"))
_STRETCH = 2**16  # characters that are counted at a time. Tokenizing takes hundreds of bytes for each
_SEAM = 2**10  # characters before a cut that are encoded again with those after it


class TemplateSource(NamedTuple):
    """A chat template's Jinja, and the file that it came from."""

    text: str
    origin: str


class Vocabulary(Protocol):
    def encode(self, text: str, special: bool) -> list[int]: ...

    def chat_encoder(self, is_written: Callable[[str], bool]) -> Encoder:
        """An encoder in which only markup makes a special token, or an added token that `is_written`."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def token_bytes(self, token: int, special: bool) -> bytes:
        """The bytes that a token adds in the middle of a text. A special token adds nothing, unless `special`."""


class TextStream:
    """An incremental decoder, which holds back a character until all its bytes have come."""

    def __init__(self, tokenizer: "Tokenizer", continues: bool) -> None:
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._begun = continues

    def push(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token, False)
        if data and not self._begun:
            self._begun = True
            if not self._tokenizer.decode([token]).startswith(data.decode("utf-8", "replace")):
                data = data.removeprefix(b" ")  # SentencePiece puts one in front of every text
        return self._decoder.decode(data)

    def flush(self) -> str:
        """Returns whatever is still held back, as replacement characters."""
        self._begun = True
        return self._decoder.decode(b"", True)


@dataclass(frozen=True)
class Tokenizer:
    """A vocabulary and its chat templates. Threads may share one. Given a `context`, it refuses long texts early."""

    vocabulary: Vocabulary
    special_tokens: Mapping[str, str]  # by the names that templates use, such as bos_token
    templates: Mapping[str, TemplateSource]
    end_tokens: frozenset[int]
    chat_start: tuple[int, ...] = ()  # begins a conversation even if the template leaves it out

    @property
    def has_chat_template(self) -> bool:
        return bool(self.templates)

    @property
    def template_source(self) -> str:
        """The source of all its chat templates together."""
        return "".join(template.text for template in self.templates.values())

    def encode(self, text: str, *, special: bool = True, context: int | None = None) -> list[int]:
        """The ids of a text. `special` adds what the model expects around it, such as its start token."""
        _check(text, context, lambda part: self.vocabulary.encode(part, False))
        return self.vocabulary.encode(text, special)

    def decode(self, ids: Sequence[int]) -> str:
        """The text. An id in the padding past the vocabulary has none."""
        return self.vocabulary.decode(ids)

    def single_tokens(self, texts: Iterable[str]) -> dict[int, str]:
        """Those of `texts` that the vocabulary has as tokens, by id."""
        return {
            token: text
            for text in texts
            for token in self.encode(text, special=False)
            if self.token_bytes(token, True).strip() == text.encode()
        }

    def spell(self, ids: Sequence[int]) -> str:
        """The text, with its special tokens."""
        spelled = b"".join(self.token_bytes(token, True) for token in ids).decode("utf-8", "replace")
        is_prefixed = bool(ids) and self.token_bytes(ids[0], False) == b" " + self.decode(ids[:1]).encode()
        return spelled[is_prefixed:]  # SentencePiece puts a space in front of every text

    def stream(self, *, continues: bool = False) -> TextStream:
        """With `continues`, the tokens go on with an earlier text, so that a space at their start is kept."""
        return TextStream(self, continues)

    @cached_property
    def token_bytes(self) -> Callable[[int, bool], bytes]:
        """`Vocabulary.token_bytes`, with a cache."""
        return cache(self.vocabulary.token_bytes)

    def encode_rendered(self, text: str, context: int | None = None) -> list[int]:
        """The ids of a rendered conversation, or of a part of one. Only its markup makes control tokens."""
        _check(text, context, self._chat_encoder)
        return self._chat_encoder(text)

    def start_chat(self, ids: list[int]) -> list[int]:
        return ids if tuple(ids[: len(self.chat_start)]) == self.chat_start else [*self.chat_start, *ids]

    @cached_property
    def _chat_encoder(self) -> Encoder:
        source, named = self.template_source, _ROLE_TOKENS | {*self.special_tokens.values()}
        # Some vocabularies have runs of white space as added tokens. Those say nothing.
        return self.vocabulary.chat_encoder(lambda token: token in named or (token in source and not token.isspace()))


def _check(text: str, context: int | None, encode: Encoder) -> None:
    if not isinstance(text, str):
        raise ArgumentError(f"text is {shown(text)}, but should be a string")
    if context is not None and len(text) > context * MAX_CHARACTERS_PER_TOKEN:
        raise PromptTooLongError(f"{len(text)} characters", context)
    try:
        size = len(text.encode())
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"text has {text[error.start]!r} at index {error.start}, but should be valid Unicode"
        ) from error
    if context is None or len(text) <= _STRETCH or size < context:
        return
    if (count := _count_in_stretches(text, context, encode)) >= context:
        raise PromptTooLongError(f"{count} tokens or more", context)


def _count_in_stretches(text: str, limit: int, encode: Encoder) -> int:
    """The tokens of `text`, or of a start that has `limit`. What each cut adds is found by encoding across it."""

    def count(start: int, stop: int) -> int:
        return len(encode(sliced(text, slice(start, stop))))

    total = count(0, _STRETCH)
    for cut in range(_STRETCH, len(text), _STRETCH):
        if total >= limit + _SEAM:
            return total - _SEAM
        total += count(cut - _SEAM, cut + _STRETCH) - count(cut - _SEAM, cut)
    return total
