"""The parts of a message, in all three APIs that have them. A model reads only text, so each part becomes some."""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from warpsmith.server.protocols.fields import Items, Part, with_short_type

_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "computer_screenshot"), "An image"),
    **dict.fromkeys(("audio_url", "input_audio", "tool_audio"), "A recording"),
    **dict.fromkeys(("video_url", "input_video"), "A video"),
    **dict.fromkeys(("document", "file", "input_file", "container_upload"), "A document"),
}
# Claude Code begins its system prompt with this line, which differs from request to request.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class Text(Part):
    type: Literal["text", "input_text", "output_text", "reasoning_text"]
    text: str


class Refusal(Part):
    type: Literal["refusal"]
    text: str = Field(validation_alias="refusal")


class Media(Part):
    type: Literal[tuple(kind for kind in _MEDIA if kind != "document")]  # type: ignore[valid-type]

    @property
    def text(self) -> str:
        return _note(self.type)


def as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


_Simple = Annotated[Text | Media, Field(discriminator="type"), BeforeValidator(with_short_type)]


class _Source(Part):
    type: str = ""
    data: str = ""
    content: Annotated[Items[_Simple], BeforeValidator(as_parts)] = Field(default=[])


class Document(Part):
    """Anthropic's, which may be plain text."""

    type: Literal["document"]
    title: str = ""
    source: _Source = _Source()

    @property
    def text(self) -> str:
        source = self.source
        body = source.data if source.type == "text" else joined(source.content) or _note(self.type)
        return f"{self.title}\n{body}" if self.title else body


class SearchResult(Part):
    type: Literal["search_result"]
    title: str
    source: str
    content: Items[Text]

    @property
    def text(self) -> str:
        return f"{self.title} ({self.source})\n{joined(self.content)}"


Readable = Text | Refusal | Media | Document | SearchResult
Content = Annotated[
    Items[Annotated[Readable, Field(discriminator="type"), BeforeValidator(with_short_type)]], BeforeValidator(as_parts)
]


def joined(parts: Iterable[Readable]) -> str:
    return "\n".join(part.text for part in parts)


def system_text(parts: Iterable[Readable]) -> str:
    return _BILLING_LINE.sub("", joined(parts))


def _note(kind: str) -> str:
    return f"[{_MEDIA[kind]} is attached here. You cannot see it, because you can only read text.]"
