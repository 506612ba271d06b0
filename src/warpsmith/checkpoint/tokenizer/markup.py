"""Strings that know which of their characters a chat template wrote. Only those can make a control token.

A plain `str` is all text, so an operation that is not traced can lose markup but cannot forge it.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

_BLANK = "?"
_SHAPE = frozenset(' \t\r\n"\\')  # what indenting and escaping depend on


class Marked(str):
    """A string that records which of its characters are markup. To a template it is an ordinary string."""

    __slots__ = ("shadow",)
    shadow: str  # the same string, with all but its markup blanked

    def __str__(self) -> str:
        return self


def marked(text: str, shadow: str) -> str:
    result = Marked(plain(text))
    result.shadow = plain(shadow)
    return result


def markup(text: str) -> str:
    return marked(text, text)


def shadow_of(text: str) -> str:
    return text.shadow if isinstance(text, Marked) else _BLANK * len(text)


def plain(text: str) -> str:
    return str.__str__(text)


def is_markup(text: str, word: str, start: int) -> bool:
    return isinstance(text, Marked) and text.shadow.startswith(word, start)


def joined(parts: Iterable[str], separator: str = "") -> str:
    parts = list(parts)
    if len(parts) == 1:
        return parts[0]
    text = separator.join(parts)
    if not isinstance(separator, Marked) and Marked not in map(type, parts):
        return text
    return marked(text, shadow_of(separator).join(map(shadow_of, parts)))


def sliced(text: str, where: slice) -> str:
    if where.indices(len(text)) == (0, len(text), 1):
        return text
    return marked(text[where], text.shadow[where]) if isinstance(text, Marked) else text[where]


def located(text: str, pieces: Sequence[str], gap: int = 0) -> list[str]:
    """`pieces` with the markup that they have in `text`, where they stand in order and at least `gap` apart."""
    found, end = [], -gap
    for piece in pieces:
        start = text.index(piece, end + gap)
        end = start + len(piece)
        found.append(sliced(text, slice(start, end)))
    return found


def traced(result: str, operation: Callable[..., Any], arguments: Sequence[Any]) -> str:
    """`result` is `operation(*arguments)`. Its markup is what comes out the same when their text is blanked."""
    if not any(isinstance(item, Marked) for argument in arguments for item in _items(argument)):
        return result
    try:
        shadow = operation(*map(_blanked, arguments))
    except (LookupError, TypeError, ValueError):  # the text was a format
        return result
    return marked(result, shadow) if len(shadow) == len(result) else result


def with_markers(text: str, markers: Iterable[str]) -> str:
    """The text with every one of `markers` in it as markup."""
    pattern = "|".join(map(re.escape, markers))
    parts = re.split(f"({pattern})", text) if pattern else [text]
    return joined(markup(part) if index % 2 else part for index, part in enumerate(parts))


def with_leading_reasoning(answer: str) -> str:
    """An assistant's turn, with the markers around its leading reasoning as markup."""
    for opening, closing in (("<think>", "</think>"), ("<|channel>", "<channel|>")):
        if answer.lstrip().startswith(opening):
            start = answer.index(opening)
            if is_markup(answer, opening, start):  # whoever wrote it knew where the reasoning ends
                return answer
            end = answer.find(closing)
            end, closing = (len(answer), "") if end < 0 else (end, closing)
            space, thought = answer[:start], answer[start + len(opening) : end]
            return joined(
                [space, markup(opening), thought, markup(closing), sliced(answer, slice(end + len(closing), None))]
            )
    return answer


def _items(value: object) -> Iterable[object]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else (value,)


def _blanked(value: object) -> object:
    if isinstance(value, str):
        return "".join(char if char in _SHAPE else blank for char, blank in zip(value, shadow_of(value), strict=True))
    if isinstance(value, dict):
        return {key: _blanked(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_blanked, value))
    return value
