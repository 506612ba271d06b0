"""The safetensors files of a folder, mapped into memory as one set of named tensors."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from warpsmith.checkpoint.settings import Settings, refuse_lfs_pointer
from warpsmith.checkpoint.unfinished import refuse_zero_tail
from warpsmith.errors import FileError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LENGTH_BYTES = 8  # a file opens with its header's length, then the header in JSON, then the data
_LONGEST_HEADER = 100_000_000  # the format's own limit


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    places = Settings.read(folder / INDEX_FILE).section("weight_map")
    for tensor in places.values:
        name = places.text(tensor)
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise places.error(tensor, "the name of a .safetensors file in the same folder")
    return sorted(set(places.values.values()))


def map_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Every tensor in every shard. They are views of the files, so nothing is read until it is used."""
    names = shard_names(folder)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise FileError(_explain_missing(folder, missing))
    tensors: dict[str, torch.Tensor] = {}
    for name in names:
        shard = _map_file(folder / name)
        refuse_zero_tail(folder / name, shard)
        if repeated := shard.keys() & tensors.keys():
            raise FileError(f"{folder / name} holds {min(repeated)}, but so does an earlier shard")
        tensors |= shard
    return tensors


def _map_file(path: Path) -> dict[str, torch.Tensor]:
    try:
        try:
            with safe_open(path, framework="pt") as file:
                return {name: file.get_tensor(name) for name in file.offset_keys()}
        except (SafetensorError, RuntimeError, OSError) as error:
            _refuse_incomplete(path)
            raise FileError(f"{path} is not a readable safetensors file: {error}") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def _refuse_incomplete(path: Path) -> None:
    """Tell the two usual faults apart, which the library reports only as a bad header."""
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(64)
        refuse_lfs_pointer(path, start)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if length > _LONGEST_HEADER:
            return
        needed = _LENGTH_BYTES + length
        if needed <= size:
            file.seek(_LENGTH_BYTES)
            needed += _data_bytes(file.read(length))
    if size < needed:
        raise FileError(f"{path} is truncated: {size:,} bytes, but should be at least {needed:,}; download it again")


def _data_bytes(header: bytes) -> int:
    try:
        entries = json.loads(header)
        return max(int(entries[name]["data_offsets"][1]) for name in entries if name != "__metadata__")
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return 0


def _explain_missing(folder: Path, missing: list[str]) -> str:
    if missing != [SINGLE_FILE]:
        return f"{folder} lacks {', '.join(missing)}, which {INDEX_FILE} lists"
    if any(folder.glob("model-*-of-*.safetensors")):
        return f"{folder} has shards but lacks {INDEX_FILE}, which should list them"
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in (".bin", ".pt", ".pth")):
        return f"{folder} has {pickles[0]} but no {SINGLE_FILE}; pickles can run code, so are never loaded"
    return f"{folder} has no weights: it should hold {SINGLE_FILE}, or {INDEX_FILE} and its shards"
