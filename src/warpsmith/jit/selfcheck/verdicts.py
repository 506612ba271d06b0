"""The verdicts of trials, in the kernel cache. A file that is missing or damaged only costs another trial."""

import functools
import json
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from warpsmith.errors import FileError
from warpsmith.jit import cache, tables
from warpsmith.jit.gpu import Gpu
from warpsmith.jit.tuning import chip
from warpsmith.jit.variant import PACKAGE

# The folders with the kernels, and with the Python that chooses their macros and launches them.
_FOLDERS = "jit", "formats", "offload", "ops"
_SUFFIXES = ".cu", ".cuh", ".py", ".json"


class Verdict(NamedTuple):
    kernel: str
    chip: str
    case: str  # what the kernel was compiled for
    error: float  # as a share of its bound
    fault: str = ""  # why it could not be compiled or launched

    @property
    def passed(self) -> bool:
        return self.error <= 1

    def __str__(self) -> str:
        return f"{self.kernel} on {self.chip}: {self.fault or f'its error is {self.error:.2g} times the bound'}"


def recall(gpu: Gpu, key: Hashable) -> Verdict | None:
    return _read(_path(gpu, key))


def remember(gpu: Gpu, key: Hashable, verdict: Verdict) -> None:
    with suppress(OSError):
        cache.write_atomically(_path(gpu, key), json.dumps(verdict._asdict()).encode())


def remembered_failures(gpu: Gpu) -> list[Verdict]:
    verdicts = map(_read, sorted(_folder(gpu).glob("*.json")))
    return [verdict for verdict in verdicts if verdict and not verdict.passed]


def _read(path: Path) -> Verdict | None:
    try:
        verdict = Verdict(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    return verdict if isinstance(verdict.error, float) else None


def _path(gpu: Gpu, key: Hashable) -> Path:
    facts = chip(gpu), gpu.shared_bytes, gpu.l2_bytes, gpu.hopper, gpu.has_tensor_cores
    return _folder(gpu) / f"{cache.fingerprint([repr(facts), repr(key)])}.json"


def _folder(gpu: Gpu) -> Path:
    return cache.folder() / "checks" / cache.fingerprint([gpu.name, gpu.compiler, _sources()])


@functools.cache
def _sources() -> str:
    """A fingerprint of all that decides which code a key runs, the user's tuning table included."""
    paths = sorted(path for name in _FOLDERS for path in (PACKAGE / name).rglob("*") if path.suffix in _SUFFIXES)
    texts: list[str | bytes] = [path.read_bytes() for path in paths]
    with suppress(FileError):
        texts.append(repr(tables.read(tables.users_path())))
    return cache.fingerprint(texts)
