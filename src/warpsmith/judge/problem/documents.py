"""Reading text and JSON files, with errors that name the file, the line and the field."""

import json
import re
import reprlib
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from warpsmith.errors import FileError
from warpsmith.judge.problem.limits import MAX_FILE_BYTES, readable
from warpsmith.validation import field_name, requirement

Location = Sequence[str | int]

_SPACE = re.compile(r"[ \t\n]*")
_PUNCTUATION = re.compile(r"[ \t\n,:]*")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")
_MAX_DEPTH = 64


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


def _refuse_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


NOT_BOOLEAN = BeforeValidator(_refuse_boolean)
_SchemaT = TypeVar("_SchemaT", bound=Schema)


def read_text(path: Path) -> str:
    """Read a Unicode file, decoded as `json.loads` decodes bytes. Every line ending becomes a line feed."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise FileError(f"{path} should be a file")
        if status.st_size > MAX_FILE_BYTES:
            raise FileError(f"{path} takes {readable(status.st_size)}; a file may take {readable(MAX_FILE_BYTES)}")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise FileError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not Unicode text (at byte {error.start}); it should be saved as UTF-8") from None
    if "\0" in text:
        raise FileError(f"{path} is not text; it should be saved as UTF-8")
    if text.startswith("version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@dataclass(frozen=True)
class Document:
    """One JSON value, and where in its file it starts."""

    path: Path
    text: str
    start: int
    value: Any

    @property
    def line(self) -> int:
        return _line(self.text, self.start)

    def member(self, key: str) -> "Document":
        """The value of one of an object's keys."""
        if not isinstance(self.value, dict) or key not in self.value:
            raise self.error((key,), "is missing")
        start = next(start for name, start in _members(self.text, self.start) if name == key)
        return Document(self.path, self.text, start, self.value[key])

    def parse(self, schema: type[_SchemaT]) -> _SchemaT:
        try:
            return schema.model_validate(self.value)
        except ValidationError as invalid:
            first = invalid.errors()[0]
        location, found = self._existing(first["loc"]), first["input"]
        if first["type"] == "missing":
            raise self.error((*location, first["loc"][-1]), "is missing")
        if first["type"] == "union_tag_not_found" and isinstance(found, dict):
            raise self.error((*location, "type"), "is missing")
        if first["type"] == "union_tag_invalid":
            location, found = (*location, "type"), found["type"]
        raise self.error(location, f"is {reprlib.repr(found)}; {requirement(first)}")

    def error(self, location: Location, complaint: str) -> FileError:
        position = self.start
        for step in location:
            position = next((start for key, start in _members(self.text, position) if key == step), position)
        field = field_name(location)
        return FileError(f"{self.path}, line {_line(self.text, position)}: {field or 'the value'} {complaint}")

    def _existing(self, location: Location) -> Location:
        """Pydantic's path to a value, without the steps that are not in the file, such as the tag of a union."""
        steps, value = [], self.value
        for step in location:
            if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
                steps.append(step)
                value = value[step]  # type: ignore[index]
        return steps


def read_documents(path: Path) -> list[Document]:
    """Every JSON value in a file, of which there is at least one: a line each, over several lines, or in a list."""
    first, *others = _read_values(path)
    if others or not isinstance(first.value, list) or not first.value:
        return [first, *others]
    items = zip(_members(first.text, first.start), first.value, strict=True)
    return [Document(path, first.text, start, value) for (_, start), value in items]


def read_document(path: Path) -> Document:
    first, *others = _read_values(path)
    if others:
        raise others[0].error((), "follows the end of the first; the file should hold one JSON object")
    return first


def _read_values(path: Path) -> list[Document]:
    text = read_text(path)
    documents = []
    start = _skip(_SPACE, text, 0)
    while start < len(text):
        value, end = _decode(path, text, start)
        documents.append(Document(path, text, start, value))
        start = _skip(_SPACE, text, end)
    if not documents:
        raise FileError(f"{path} is empty")
    return documents


def _decode(path: Path, text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = json.JSONDecoder(object_pairs_hook=_Pairs).raw_decode(text, start)
        return _plain(value, Document(path, text, start, None), ()), end
    except json.JSONDecodeError as error:
        first = _line(text, start)
        within = f", in the value that starts on line {first}" if 1 < first < error.lineno else ""
        fault = _fault(error) + within
        raise FileError(f"{path}, line {error.lineno}, column {error.colno}: not valid JSON: {fault}") from None
    except (RecursionError, ValueError):
        raise FileError(f"{path}, line {_line(text, start)}: a value is too deep or a number too long") from None


def _fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#", "```")):
        return "it has a comment or a Markdown fence"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "a comma follows the last item"
    return error.msg.removesuffix(" at").removesuffix(" starting")


class _Pairs(list[tuple[str, Any]]):
    """An object as it was written, with any repeated keys."""


def _plain(value: Any, document: Document, location: Location) -> Any:
    """Refuses what JSON's grammar allows, but has no single meaning or cannot be written out again."""
    if len(location) > _MAX_DEPTH:
        raise RecursionError
    if isinstance(value, _Pairs):
        members = {}
        for key, member in value:
            if _plain(key, document, location) in members:
                raise document.error((*location, key), "is given twice")
            members[key] = _plain(member, document, (*location, key))
        return members
    if isinstance(value, list):
        return [_plain(item, document, (*location, index)) for index, item in enumerate(value)]
    if isinstance(value, str) and _LONE_SURROGATE.search(value):
        raise document.error(location, "holds half of a Unicode character")
    return value


def _members(text: str, start: int) -> Iterator[tuple[str | int, int]]:
    """The keys or indices of the valid JSON value at `start`, each with the position of its own value."""
    if text[start] not in "{[":
        return
    decode = json.JSONDecoder().raw_decode
    position, index = _skip(_SPACE, text, start + 1), 0
    while text[position] not in "}]":
        key, position = decode(text, position) if text[start] == "{" else (index, position)
        position = _skip(_PUNCTUATION, text, position)
        yield key, position
        position, index = _skip(_PUNCTUATION, text, decode(text, position)[1]), index + 1


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
