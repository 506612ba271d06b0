"""A checkpoint's text and JSON files, read so that a bad value is reported with its file and key."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from warpsmith.errors import FileError

T = TypeVar("T")

_LARGEST_COUNT = 2**31 - 1


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FileError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def read_text(path: Path) -> str:
    """Read a Unicode file, decoded as `json.loads` decodes bytes."""
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise FileError(f"{path} is not Unicode text (at byte {error.start}); it should be saved as UTF-8") from error


@dataclass(frozen=True)
class Settings:
    """A JSON object. Each getter takes null as absent, and without a default requires its key."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""
    names: Mapping[str, str] = field(default_factory=dict)  # what the file itself calls a key, where that differs

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls(path, {})
        try:
            values = json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise FileError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise FileError(f"{path} holds {_show(values)}, but should hold a JSON object")
        return cls(path, values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        return replace(self, values={**defaults, **self.values})

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Keep only the settings that `names` maps to, under its keys. Errors still use the file's names."""
        return replace(self, values={key: self.values[old] for key, old in names.items() if old in self}, names=names)

    def overlaid(self, other: "Settings", names: Mapping[str, str]) -> Self:
        """Take each key of `names` from its counterpart in `other`, which errors then name."""
        values = {key: other.values.get(theirs) for key, theirs in names.items()}
        places = {self.prefix + key: other.prefix + theirs for key, theirs in names.items()}
        return replace(self, values={**self.values, **values}, names={**self.names, **places})

    def error(self, key: str, expected: str) -> FileError:
        found = _show(self.values[key]) if key in self.values else "missing"
        name = self.names.get(self.prefix + key, self.prefix + key)
        return FileError(f"{self.path}: {name} is {found}, but should be {expected}")

    def integer(self, key: str, default: int | None = None, *, least: int = 1, most: int | None = None) -> int:
        value = self.get(key, default)
        if not _is_whole(value) or value < least:
            raise self.error(key, f"a whole number, at least {least}")
        if value > (most := most or _LARGEST_COUNT):
            raise self.error(key, f"at most {most}")
        return int(value)

    def integers(self, key: str) -> frozenset[int]:
        """Read a setting that is one whole number, a list of them, or absent."""
        value = self.get(key, [])
        items = value if isinstance(value, list) else [value]
        if not all(map(_is_whole, items)):
            raise self.error(key, "a whole number or a list of them")
        return frozenset(map(int, items))

    def number(self, key: str, default: float | None = None, *, zero: bool = False) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max or not (value or zero):
            raise self.error(key, "a number, at least 0" if zero else "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.error(key, "true or false")
        return value

    def text(self, key: str) -> str:
        value = self.get(key)
        if not isinstance(value, str):
            raise self.error(key, "a string")
        return value

    def choice(self, key: str, options: Mapping[str, T], default: str | None = None) -> T:
        value = self.get(key, default)
        if not isinstance(value, str) or value not in options:
            raise self.error(key, f"one that Warpsmith supports: {', '.join(options)}")
        return options[value]

    def section(self, key: str) -> Self:
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.error(key, "a JSON object")
        return replace(self, values=value, prefix=f"{self.prefix}{key}.")

    def spelling(self, *keys: str) -> str:
        """Return the first of a setting's names that this file uses, or else the last."""
        return next((key for key in keys if key in self), keys[-1])


def _is_whole(value: object) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _show(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
