"""Where a model's files are: a folder that the user names, or a hub repository's place in the cache."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from warpsmith.errors import ArgumentError, FileError

CONFIG_FILE = "config.json"

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Folder:
    """`path` holds config.json. Other files are certain to be there only once they have been fetched."""

    path: Path
    fetch: Callable[[Iterable[str]], None] = lambda patterns: None


def find_folder(model: str | os.PathLike[str]) -> Folder:
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ArgumentError(f"model is {model!r}, but should be a folder or a hub id such as owner/name")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on an unknown user)
    try:
        if path.is_dir():
            if not (path / CONFIG_FILE).exists():
                raise FileError(f"{path} has no {CONFIG_FILE}, so it is not a model's folder")
            return Folder(path)
        if path.exists():
            raise FileError(f"{path} is a file, but should be a folder with {CONFIG_FILE} and safetensors")
        absent = f"there is no folder {path}{_suggestion(path)}"
    except OSError as error:
        raise FileError(f"cannot open {path}: {error.strerror}") from error
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise FileError(f"{absent}; a model is a folder, or a hub id such as owner/name")

    from warpsmith.checkpoint.hub import Repository  # slow to import, and a local model needs none of it

    try:
        repository = Repository(model)
    except FileError as error:
        raise FileError(f"{absent}, and {error}") from error
    return Folder(repository.path, repository.fetch)


def _suggestion(path: Path) -> str:
    siblings = [sibling.name for sibling in path.parent.glob("*/")] if path.parent.is_dir() else []
    close = get_close_matches(path.name, siblings, n=1, cutoff=0.8)
    return f" (did you mean {path.with_name(close[0])}?)" if close else ""
