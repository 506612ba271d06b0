"""The multi-token prediction (MTP) head of a GGUF model: the block after its last, or that of an `mtp-` file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import SequenceMatcher
from pathlib import Path

from warpsmith.checkpoint.codecs import Codec
from warpsmith.checkpoint.file_weights import FileWeights
from warpsmith.checkpoint.gguf.header import File, read_file
from warpsmith.checkpoint.gguf.tensors import PART, map_tensors, with_scales
from warpsmith.checkpoint.settings import Settings

_PROJECTION = "nextn.eh_proj.weight"
_COPIES = "nextn.embed_tokens.", "nextn.shared_head_head."  # of the model's own


def find_head(model: FileWeights, tensors: Mapping[str, Codec], metadata: Settings, layers: int) -> FileWeights | None:
    """`tensors` are all those of the model's file."""
    prefix = f"blk.{layers}."
    if prefix + _PROJECTION not in tensors:
        if (found := _file_beside(model.origin, metadata, prefix + _PROJECTION)) is None:
            return None
        model, tensors = replace(model, origin=found.metadata.path, mappings=[found.contents]), map_tensors(found)
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    own = {name: tensor for name, tensor in own.items() if not name.removeprefix(prefix).startswith(_COPIES)}
    return replace(model, tensors=with_scales(model.origin, own, ()), layer_prefix=prefix, root=prefix[:-1])


def head_files(model: str, files: Iterable[str]) -> list[str]:
    """The `mtp-` files among these paths, starting with the one whose name is most like the model's."""

    def likeness(file: str) -> float:
        return SequenceMatcher(a=Path(model).name.lower(), b=Path(file).name.lower()).ratio()

    named = (file for file in files if file.endswith(".gguf") and Path(file).name.lower().startswith("mtp-"))
    return sorted(sorted(file for file in named if not PART.search(file)), key=likeness, reverse=True)


def _file_beside(path: Path, metadata: Settings, wanted: str) -> File | None:
    """A folder may hold several models. One may lie in a folder that is named for its type, below the head's."""
    folders = [path.parent, path.parent.parent] if path.parent.name and path.parent.name in path.name else [path.parent]
    files = (file for folder in folders for pattern in ("*", "[Mm][Tt][Pp]/*") for file in folder.glob(pattern))
    architecture = metadata.text("general.architecture")
    keys = "general.architecture", f"{architecture}.embedding_length", f"{architecture}.expert_count"
    for file in map(Path, head_files(path.name, map(str, files))):
        other = read_file(file)
        is_alike = all(other.metadata.get(key) == metadata.get(key) for key in keys)
        if is_alike and any(entry.name == wanted for entry in other.entries):
            return other
    return None
