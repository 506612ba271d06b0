"""Parse JSON at a bounded cost. A value of a few bytes can take a thousand once it is parsed and checked."""

from pydantic_core import from_json

from warpsmith.chat.formats import Json
from warpsmith.server.request import HttpError

MAX_VALUES = 1_200_000  # a prompt may be a million token ids
MAX_STRINGS = 150_000  # keys too; they are the slowest to parse, and parsing holds the interpreter's lock
MAX_CONTAINERS = 50_000

_NOT_MARKUP = bytes(set(range(256)) - set(b'"{[,'))


class Parser:
    """The JSON parser of one request. Its body and the JSON inside the body's strings share the limits."""

    def __init__(self) -> None:
        self._values = self._strings = self._containers = 0

    def body(self, text: bytes) -> object:
        self._count(text)
        try:
            return from_json(text, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise HttpError(400, f"the body is not valid JSON: {error}") from None

    def arguments(self, text: str) -> Json | str:
        self._count(text.encode())
        return arguments_of(text)

    def _count(self, text: bytes) -> None:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")  # each quote that is left begins or ends a string
        self._strings += text.count(b'"') // 2
        _check(self._strings, MAX_STRINGS, "strings and keys")
        markup = b"".join(text.translate(None, _NOT_MARKUP).split(b'"')[::2])
        containers = markup.count(b"{") + markup.count(b"[")
        self._containers += containers
        _check(self._containers, MAX_CONTAINERS, "objects and arrays")
        self._values += containers + markup.count(b",")
        _check(self._values, MAX_VALUES, "values")


def arguments_of(text: str) -> Json | str:
    """A call's arguments as an object, or as the text if the model wrote something else."""
    try:
        value = from_json(text or "{}", allow_inf_nan=False)
    except (ValueError, TypeError):
        return text
    return value if isinstance(value, dict) else text


def _check(count: int, limit: int, kind: str) -> None:
    if count > limit:
        raise HttpError(400, f"the body should have at most {limit:,} JSON {kind}, with those in calls' arguments")
