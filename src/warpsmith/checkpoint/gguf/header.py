"""One GGUF file's header: its metadata, and where its tensors lie.

The `gguf` package's reader makes several arrays for every string, which takes seconds over a vocabulary.
"""

import mmap
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from warpsmith.checkpoint.settings import Settings, refuse_lfs_pointer
from warpsmith.errors import FileError

MAGIC = b"GGUF"
VERSIONS = (2, 3)  # one layout; the first version had 32-bit counts
DEFAULT_ALIGNMENT = 32

# Far past any real model. A count is checked against these, and against the file's size, before it is used.
MAX_ENTRIES = 2**18  # keys, or tensors
MAX_ITEMS = 2**22  # of an array
MAX_HEADER_BYTES = 2**28
MAX_DIMENSIONS = 4
MAX_NESTING = 4

FIRST_READ_BYTES = 2**23  # of a stream; a vocabulary of 150,000 tokens takes about 6 MB

_STRING, _ARRAY = 8, 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # as PyTorch orders it, with the row last
    type: int
    offset: int  # from the start of the file


class Header(NamedTuple):
    metadata: Settings
    entries: list[Entry]


class File(NamedTuple):
    """A file that is mapped into memory."""

    metadata: Settings
    entries: list[Entry]
    contents: mmap.mmap


class _TruncatedError(FileError):
    """The file ends early. More of a stream may mend that."""


def read_file(path: Path) -> File:
    contents = _map(path)
    return File(*_parse(path, contents), contents)


def read_header(path: Path, stream: BinaryIO) -> Header:
    """Read the start of a stream. Nothing says how long a header is, so each try has twice as much as the last."""
    contents = stream.read(FIRST_READ_BYTES)
    _check_magic(path, contents[:64])
    while True:
        try:
            return _parse(path, contents)
        except _TruncatedError:
            if not (more := stream.read(len(contents))):
                raise
            contents += more


def _parse(path: Path, contents: mmap.mmap | bytes) -> Header:
    cursor = _Cursor(path, contents)
    _check_version(path, cursor.scalar("I"))
    tensors, keys = cursor.count("tensors", MAX_ENTRIES), cursor.count("metadata keys", MAX_ENTRIES)
    values: dict[str, Any] = {}
    for _ in range(keys):
        if (key := cursor.string()) in values:
            raise cursor.damaged(f"the key {key!r:.80} appears twice")
        values[key] = cursor.value(cursor.scalar("I"))
    entries = [cursor.entry() for _ in range(tensors)]

    metadata = Settings(path, values)
    alignment = metadata.integer("general.alignment", DEFAULT_ALIGNMENT)
    for entry in entries:
        if entry.offset % alignment:
            raise cursor.damaged(f"{entry.name!r:.80} does not start on a multiple of {alignment} bytes")
    start = cursor.position + -cursor.position % alignment
    return Header(metadata, [entry._replace(offset=start + entry.offset) for entry in entries])


def truncated(path: Path, size: int, needed: int) -> FileError:
    return _TruncatedError(f"{path} is truncated: {size:,} bytes, but should be at least {needed:,}; download it again")


def _map(path: Path) -> mmap.mmap:
    try:
        with path.open("rb") as file:
            _check_magic(path, file.read(64))
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def _check_magic(path: Path, start: bytes) -> None:
    refuse_lfs_pointer(path, start)
    if MAGIC.startswith(start):
        raise truncated(path, len(start), 24)
    if not start.startswith(MAGIC):
        raise FileError(f"{path} is not a GGUF file: it starts with {start[:12]!r}, but should with {MAGIC!r}")


def _check_version(path: Path, version: int) -> None:
    if int.from_bytes(version.to_bytes(4, "little"), "big") in (1, *VERSIONS):
        raise FileError(f"{path} is big-endian, but should be little-endian; `gguf-convert-endian` rewrites it")
    if version not in VERSIONS:
        raise FileError(f"{path} is GGUF version {version}, but should be {' or '.join(map(str, VERSIONS))}")


class _Cursor:
    def __init__(self, path: Path, contents: mmap.mmap | bytes) -> None:
        self.path, self.contents, self.position = path, contents, len(MAGIC)
        self._end = min(len(contents), MAX_HEADER_BYTES)

    def damaged(self, fault: str) -> FileError:
        return FileError(f"{self.path} has a damaged header: {fault}")

    def scalar(self, code: str) -> Any:
        return self._scalars(code, 1)[0]

    def count(self, things: str, most: int, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > most:
            raise self.damaged(f"it claims {count:,} {things}, but should have at most {most:,}")
        return count

    def string(self) -> str:
        return self._strings(1)[0]

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != _ARRAY:
            return self._values(kind, 1, depth)[0]
        if depth == MAX_NESTING:
            raise self.damaged(f"its arrays nest more than {MAX_NESTING} deep")
        return self._values(self.scalar("I"), self.count("items in an array", MAX_ITEMS), depth + 1)

    def entry(self) -> Entry:
        name = self.string()
        sizes = self._scalars("Q", self.count(f"dimensions for {name!r:.80}", MAX_DIMENSIONS, "I"))
        return Entry(name, sizes[::-1], self.scalar("I"), self.scalar("Q"))

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        if kind in _SCALARS:
            return list(self._scalars(_SCALARS[kind], count))
        if kind == _STRING:
            return self._strings(count)
        if kind == _ARRAY:
            return [self.value(kind, depth) for _ in range(count)]
        raise self.damaged(f"the value before byte {self.position:,} has the unknown type {kind}")

    def _scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout, start = f"<{count}{code}", self.position
        self.position += struct.calcsize(layout)
        if self.position > self._end:
            raise self._overrun(self.position)
        return struct.unpack_from(layout, self.contents, start)

    def _strings(self, count: int) -> list[str]:
        """Read strings, quickly enough for a vocabulary. Bytes that are not UTF-8 are kept, as surrogates."""
        contents, position, end, length_at = self.contents, self.position, self._end, _LENGTH.unpack_from
        if position + 8 * count > end:
            raise self._overrun(position + 8 * count)
        strings = []
        for _ in range(count):
            start = position + 8
            if start > end or (position := start + length_at(contents, position)[0]) > end:
                raise self._overrun(max(start, position))
            strings.append(contents[start:position].decode("utf-8", "surrogateescape"))
        self.position = position
        return strings

    def _overrun(self, needed: int) -> FileError:
        if needed > MAX_HEADER_BYTES:
            return self.damaged(f"it claims to be {needed:,} bytes long, but should be at most {MAX_HEADER_BYTES:,}")
        return truncated(self.path, len(self.contents), needed)
