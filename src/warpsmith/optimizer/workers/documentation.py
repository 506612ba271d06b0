"""The passages of a plan's documentation that bear most on a task, for a model that cannot open files."""

import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge.problem.documents import read_text

_SUFFIXES = {".md", ".rst", ".txt", ".py", ".cu", ".cuh", ".cpp", ".h", ".hpp", ".ptx"}
_MAX_FILES = 2048
_PASSAGE = re.compile(r".{1,2000}\Z|.{1000,2000}\n\n|.{1000,2000}\n|.{2000}", re.DOTALL)  # ends at the widest break


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    words: frozenset[str]


def relevant(folders: Sequence[Path], question: str, count: int) -> list[Passage]:
    """Returns the passages that share the most words with the question. Rare words count most."""
    passages = []
    for path in islice(_files(folders), _MAX_FILES):
        with suppress(FileError, OSError):
            passages += _passages(path, path.stat().st_mtime_ns)
    wanted = _words(question)
    holders = Counter(word for passage in passages for word in passage.words & wanted)
    weights = {word: math.log(1 + len(passages) / held) for word, held in holders.items()}
    return sorted(passages, key=lambda passage: -sum(weights[word] for word in passage.words & wanted))[:count]


def _files(folders: Sequence[Path]) -> Iterator[Path]:
    for folder in folders:
        if folder.is_file():
            yield folder
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SUFFIXES and not any(part.startswith(".") for part in path.relative_to(folder).parts):
                yield path


@functools.lru_cache(_MAX_FILES)
def _passages(path: Path, modified: int) -> list[Passage]:
    return [Passage(path.name, text, _words(f"{path.stem} {text}")) for text in _PASSAGE.findall(read_text(path))]


def _words(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z][a-z0-9]{2,}", text.lower()))
