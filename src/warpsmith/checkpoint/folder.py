"""Where a model's files are: a folder or GGUF file that the user names, or their place in the hub's cache."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from urllib.parse import unquote

from warpsmith.checkpoint.gguf.header import MAGIC
from warpsmith.errors import ArgumentError, FileError

CONFIG_FILE = "config.json"

_KINDS = "a folder, a .gguf file, a hub id such as owner/name or owner/name:Q4_K_M, or its address on the hub"
_NAME, _TAG = r"(?P<name>\w[\w.-]*/\w[\w.-]*)", r":(?P<tag>\w[\w.-]*)"
_HUB_ID = re.compile(rf"{_NAME}({_TAG})?", re.ASCII)
_HUB_URL = re.compile(
    rf"(hf://|(https?://)?(www\.)?(huggingface|hf)\.co/){_NAME}"
    rf"({_TAG}|(/(tree|blob|resolve)/(?P<revision>[^/?#]+))?(/(?P<file>[^?#]+\.gguf))?/?([?#].*)?)",
    re.ASCII,
)


@dataclass(frozen=True)
class Folder:
    """A folder with a config.json. Its other files are certain to be there only once they have been fetched."""

    path: Path
    fetch: Callable[[Iterable[str]], None] = lambda patterns: None


def find_model(model: str | os.PathLike[str], with_head: bool = False) -> Folder | Path:
    """Resolve a path, a hub id or a hub URL to a checkpoint's folder, or to a GGUF file."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ArgumentError(f"model is {model!r}, but should be {_KINDS}")
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's raises on an unknown user)
    named_gguf = path.suffix.lower() == ".gguf"
    try:
        if path.is_dir():
            return _folder(path)
        if path.is_file() and (named_gguf or _starts_as_gguf(path)):
            return path
        if path.exists():
            raise FileError(f"{path} is a file, but should be a folder with {CONFIG_FILE} and safetensors, or GGUF")
        absent = f"there is no {'file' if named_gguf else 'folder'} {path}{_suggestion(path, named_gguf)}"
    except OSError as error:
        raise FileError(f"cannot open {path}: {error.strerror}") from error
    if isinstance(model, str) and (url := _HUB_URL.fullmatch(model)):
        if url["revision"] not in (None, "main"):
            raise FileError(
                f"{model} names revision {url['revision']}, but should name main; `hf download` gets others"
            )
        return _from_hub(url["name"], with_head, url["tag"] or unquote(url["file"] or ""))
    match = _HUB_ID.fullmatch(model) if isinstance(model, str) else None
    if match is None or (named_gguf and not match["tag"]):
        raise FileError(f"{absent}; a model is {_KINDS}")
    if match["tag"]:
        return _from_hub(match["name"], with_head, match["tag"])
    try:
        return _from_hub(match["name"], with_head)
    except FileError as error:
        raise FileError(f"{absent}, and {error}") from error


def _from_hub(name: str, with_head: bool, tag: str = "") -> Folder | Path:
    from warpsmith.checkpoint.hub import Repository  # slow to import, and a local model needs none of it

    repository = Repository(name)
    found = repository.fetch_gguf(tag) if tag else repository.default_model()
    if with_head and isinstance(found, Path):
        repository.fetch_head(found)
    return found


def _folder(path: Path) -> Folder:
    if (path / CONFIG_FILE).exists():
        return Folder(path)
    hint = f"; to load a GGUF file, name it, as in {file}" if (file := min(path.glob("*.gguf"), default=None)) else ""
    raise FileError(f"{path} has no {CONFIG_FILE}, so it is not a model's folder{hint}")


def _starts_as_gguf(path: Path) -> bool:
    """Whether a file is GGUF by its magic. Caches keep files under their hashes, with no extension."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _suggestion(path: Path, named_gguf: bool) -> str:
    siblings = path.parent.glob("*.gguf" if named_gguf else "*/") if path.parent.is_dir() else ()
    close = get_close_matches(path.name, [sibling.name for sibling in siblings], n=1, cutoff=0.8)
    return f" (did you mean {path.with_name(close[0])}?)" if close else ""
