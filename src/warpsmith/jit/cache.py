"""Compiled code on disk. The cache only ever saves time: nothing that goes wrong with it is an error."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

SUFFIX = ".bin"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("WARPSMITH_CACHE"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's own raises where there is no home)
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base) / "warpsmith"


def fingerprint(inputs: Iterable[str | bytes]) -> str:
    digest = hashlib.sha256()
    for part in inputs:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()[:32]


def fetch(name: str, inputs: Iterable[str | bytes], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, or returned before for these `inputs`: all that the result depends on."""
    path = folder() / f"{name}-{fingerprint(inputs)}{SUFFIX}"
    with suppress(OSError):
        entry = path.read_bytes()
        content, checksum = entry[:-_CHECKSUM_BYTES], entry[-_CHECKSUM_BYTES:]
        if hashlib.sha256(content).digest() == checksum:
            return content
    content = build()
    with suppress(OSError):
        # The checksum comes last, so that tools such as nvdisasm read an entry as it is.
        write_atomically(path, content + hashlib.sha256(content).digest())
    return content


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the whole file or none of it, however many processes write it at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
