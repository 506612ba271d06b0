"""The two JSON Lines files of `warpsmith batch`. The output is also the record of what is done, so a job resumes."""

import codecs
import fcntl
import hashlib
import os
import shutil
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from pydantic_core import from_json, to_json

from warpsmith.chat.formats import Json
from warpsmith.errors import FileError

_SAMPLES, _SAMPLE_BYTES = 64, 2**12  # of each file of weights
_RECORD_START = b'{"line":'
# JSON may hold these as they are, but some readers would end a line there.
_LINE_BREAKS = {character.encode(): f"\\u{ord(character):04x}".encode() for character in "\x85\u2028\u2029"}


def read_rows(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number."""
    with _blaming(path), path.open("rb") as file:
        if not path.is_file():
            raise FileError(f"{path} is not a regular file; it should be one, since it is read twice")
        for line, text in enumerate(file, 1):
            if line == 1 and text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                raise FileError(f"{path} is in UTF-16; save it as UTF-8")
            if row := _stripped(text):
                yield line, row


def weights_hash(model: str) -> str:
    """Tells apart checkpoints of one name, wherever they are moved. A hub id has no files here, and is its own name."""
    path, digest = Path(model).expanduser(), hashlib.sha256()
    with _blaming(path):
        files = sorted([*path.glob("*.safetensors"), *path.glob("*.gguf")]) if path.is_dir() else [path]
        for weights in filter(Path.is_file, files):
            with weights.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
                for sample in range(_SAMPLES):
                    file.seek(size * sample // _SAMPLES)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


class Results:
    """The output. A record is appended whole as its row ends, and knows that row by a hash, so rows may be moved."""

    def __init__(self, path: Path, rows: Path, model: str, model_hash: str) -> None:
        self.path, self._rows, self._model, self._model_hash = path, rows, model, model_hash
        self._hashes = {line: _hash(row) for line, row in read_rows(rows)}
        self._offsets: dict[int, int] = {}  # of each line's record
        self._files = ExitStack()  # all that `path` has named stay open, and so locked
        if not self._hashes:
            raise FileError(f"{rows} is empty; it should have a JSON object on each line")
        if path.exists() and (not path.is_file() or path.samefile(rows)):
            raise FileError(f"--out is {path}; it should be a regular file, and not the input")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Keeps the answers of earlier runs and drops their errors. In the end, records have the order of the rows."""
        with self._files:
            with _blaming(self.path):
                self._file = self._locked(self.path)
                self._find_answers()
                self._rewrite()
            yield
            with _blaming(self.path):
                self._rewrite()

    @property
    def total(self) -> int:
        return len(self._hashes)

    @property
    def done(self) -> int:
        return len(self._offsets)

    def rows_left(self) -> Iterator[tuple[int, bytes]]:
        for line, row in read_rows(self._rows):
            if self._hashes.get(line) != _hash(row):
                raise FileError(f"{self._rows} has changed at line {line} since the job began; run the job again")
            if line not in self._offsets:
                yield line, row

    def add(self, line: int, fields: Json) -> None:
        origin = {"model": self._model, "model_hash": self._model_hash, "row_hash": self._hashes[line]}
        with _blaming(self.path):
            self._offsets[line] = self._file.seek(0, os.SEEK_END)
            self._file.write(_encoded({"line": line, **fields, **origin}))
            self._file.flush()

    def _locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        self._files.callback(_close, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError(f"{self.path} is in use by another job; wait, or choose another --out") from None
        return file

    def _find_answers(self) -> None:
        lines: defaultdict[str, deque[int]] = defaultdict(deque)  # rows may repeat
        for line, row_hash in self._hashes.items():
            lines[row_hash].append(line)
        end = self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            start, end = end, end + len(text)
            if (record := self._read_record(number, text)) is None or "error" in record:
                continue
            if record.get("model") != self._model:
                raise self._foreign(number, f"is an answer of {record.get('model')}, and not of {self._model}")
            if record.get("model_hash") != self._model_hash:
                raise self._foreign(number, f"is an answer of another {self._model}, whose weights differ")
            if not lines[record["row_hash"]]:
                raise self._foreign(number, f"answers a row that {self._rows} does not have")
            self._offsets[lines[record["row_hash"]].popleft()] = start

    def _read_record(self, number: int, text: bytes) -> Json | None:
        """None for a blank line, and for the last if a kill cut it."""
        text, is_whole = _stripped(text), text.endswith(b"\n")
        try:
            record = from_json(text)
        except ValueError:
            if not text or (not is_whole and _RECORD_START.startswith(text[: len(_RECORD_START)])):
                return None
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("row_hash"), str):
            raise self._foreign(number, "was not written by `warpsmith batch`")
        return record

    def _foreign(self, number: int, problem: str) -> FileError:
        return FileError(f"line {number} of {self.path} {problem}; remove that line, or choose another --out")

    def _rewrite(self) -> None:
        """Writes the records in order to a new file, which takes the old one's place only when it is whole."""
        path = self.path.resolve()
        draft = path.with_name(f".{path.name}.tmp")
        draft.unlink(missing_ok=True)
        file, offsets = self._locked(draft), {}
        shutil.copymode(path, draft)
        for line, offset in sorted(self._offsets.items()):
            self._file.seek(offset)
            offsets[line] = file.tell()
            file.write(_encoded(from_json(_stripped(self._file.readline())) | {"line": line}))
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)
        self._file, self._offsets = file, offsets


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # every write was flushed, so a full disk has been reported already
        file.close()


def _stripped(line: bytes) -> bytes:
    """A crash of the machine may leave zeros at the end of a file."""
    return line.removeprefix(codecs.BOM_UTF8).strip(b"\0 \t\r\n")


def _hash(row: bytes) -> str:
    return hashlib.sha256(row).hexdigest()[:16]


def _encoded(record: Json) -> bytes:
    text = to_json(record, inf_nan_mode="null")
    for character, escape in _LINE_BREAKS.items():
        text = text.replace(character, escape)
    return text + b"\n"


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FileError(f"{path}: {error.strerror}") from error
