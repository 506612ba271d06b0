"""A tuning table on disk. docs/guide/tuning.md has the format."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from warpsmith.errors import FileError
from warpsmith.jit import tuning_v1
from warpsmith.jit.cache import write_atomically

VERSION = 2
SHIPPED = Path(__file__).with_name("tuning.json")

Entry = Mapping[str, Any]  # values for some fields of a kernel's config
Entries = Mapping[tuple[str, str], Entry]  # by kernel and key
Table = Mapping[str, Entries]  # by chip

_DEPTH = 4  # objects within objects: chips, a chip's kernels, a kernel's keys, an entry


def users_path() -> Path:
    """Where the user's table is. It takes hours to make, so it is not in the cache, which may be deleted."""
    if chosen := os.environ.get("WARPSMITH_TUNING"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's own raises where there is no home)
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(base) / "warpsmith" / "tuning.json"


def read(path: Path) -> Table:
    """The table in the file, which is empty if there is no such file."""
    return {
        chip: {(kernel, key): entry for kernel, keys in kernels.items() for key, entry in keys.items()}
        for chip, kernels in _document(path)["chips"].items()
    }


def add(path: Path, chip: str, entries: Entries) -> None:
    """Writes these entries into the table. All else in it stays, including what another job adds at the same time."""
    import fcntl  # which Windows lacks

    path = Path(os.path.realpath(path))  # so that a link stays one
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_name(f".{path.name}.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            document = _document(path)
            for (kernel, key), entry in entries.items():
                document["chips"].setdefault(chip, {}).setdefault(kernel, {})[key] = dict(entry)
            if entries:
                write_atomically(path, json.dumps(document, indent=2).encode() + b"\n")
    except OSError as error:
        raise FileError(
            f"the tuning table {path} cannot be written ({error.strerror}); set WARPSMITH_TUNING to a file that can"
        ) from None


def _document(path: Path) -> dict[str, Any]:
    """The file's contents, migrated to the current version."""

    def damaged(how: str) -> FileError:
        return FileError(f"the tuning table {path} is damaged ({how}); mend it, or delete it and tune again")

    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return {"version": VERSION, "chips": {}}
    except OSError as error:
        raise FileError(f"the tuning table {path} cannot be read ({error.strerror}); mend that") from None
    except (ValueError, RecursionError) as error:
        raise damaged(f"not JSON: {error}") from None
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged("its version should be a whole number from 1")
    if version > VERSION:
        raise FileError(
            f"the tuning table {path} has version {version}, and this Warpsmith reads up to version {VERSION}; "
            "upgrade Warpsmith, or set WARPSMITH_TUNING to another file"
        )
    if not _is_nested(document.get("chips"), _DEPTH):
        raise damaged("chips should be like {CHIP: {KERNEL: {KEY: {FIELD: VALUE}}}}")
    if version == 1:
        return {**document, "version": VERSION, "chips": tuning_v1.migrate(document["chips"])}
    return dict(document)


def _is_nested(value: object, depth: int) -> bool:
    return not depth or (isinstance(value, dict) and all(_is_nested(inner, depth - 1) for inner in value.values()))
