"""The weights of a Hugging Face checkpoint: the safetensors files of its folder, mapped into memory."""

import json
import math
import mmap
import re
import warnings
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from warpsmith.checkpoint import ngram_table
from warpsmith.checkpoint.codecs import Codec, Plain
from warpsmith.checkpoint.file_weights import FileWeights, FindHead, TensorNames
from warpsmith.checkpoint.find_codecs import find_codecs
from warpsmith.checkpoint.folder import CONFIG_FILE
from warpsmith.checkpoint.quant_config import QuantConfig
from warpsmith.checkpoint.settings import Settings, refuse_lfs_pointer
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.unfinished import refuse_zero_tail
from warpsmith.errors import FileError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LENGTH_BYTES = 8  # a file opens with its header's length, then the header in JSON, then the data
_LONGEST_HEADER = 100_000_000  # the format's own limit
_DTYPES = {
    **{"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F64": torch.float64, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_HEAD = "lm_head.weight"
_NESTED_ROOT = "model.language_model"  # of a multimodal checkpoint
_ANY_ROOT = re.compile(r"^model(\.language_model)*(?=\.)")

# Encoders of images and sound, a head for multi-token prediction, a buffer that follows from the config, and the scales
# of an FP8 cache, which are worked out from the weights.
_SKIPPED = re.compile(
    r"((model|language_model)\.)*(visual|vision_tower|vision_embedder|embed_vision|audio_tower|embed_audio|mtp)\..*"
    r"|.*\.rotary_emb\.inv_freq|.*\.self_attn\.(.*\.)?((q|k|v|kv|prob)_scale|[qkv]_zero_point|[kv]_proj\.[kv]_bias)"
)
_PREDICTOR = re.compile(r"(model\.layers\.\d+\.)eh_proj\.weight")  # such a head as a layer after the last
_MTP_PROJECTION = re.compile(r"(?P<root>(.*\.)?mtp|model\.layers\.(?P<layer>\d+))\.(fc|fc_hidden|eh_proj)\.weight")
_MTP_COPIES = re.compile(r"\.(embed_tokens|shared_head\.head)\.")  # of the model's own weights


def open_weights(
    folder: Path, spec: ModelSpec, names: TensorNames, quantization: QuantConfig
) -> tuple[ModelSpec, FileWeights, FindHead]:
    """Map a folder's tensors. They have the last word on the spec's type, and on whether the head is the embedding."""
    mapped, mappings = _map_tensors(folder)
    root, tensors = _under_one_root(folder, {name: mapped[name] for name in _of_language_model(mapped)})
    embedding = f"{root}.embed_tokens.weight"
    spec = ngram_table.take_hash(folder, spec, tensors)
    codecs = ngram_table.join_shards(folder, find_codecs(folder, ngram_table.share_scales(tensors), quantization))
    if spec.tied and embedding in codecs and _HEAD in codecs:
        table, head = codecs[embedding], codecs[_HEAD]
        spec = replace(spec, tied=not (table.format or head.format) and torch.equal(table.data, head.data))
        if spec.tied:
            del codecs[_HEAD]
    if spec.tied and embedding not in codecs and _HEAD in codecs:
        names = {**names, "embedding": [_HEAD]}
    weights = FileWeights(folder, codecs, names, f"{root}.layers.{{layer}}.", CONFIG_FILE, root, mappings)
    return (
        replace(spec, dtype=_main_dtype(codecs.values()) or spec.dtype),
        weights,
        partial(_find_head, weights, mapped, quantization),
    )


def _find_head(model: FileWeights, mapped: dict[str, torch.Tensor], quantization: QuantConfig) -> FileWeights | None:
    """The first MTP layer. Qwen's are under `mtp.layers`, and DeepSeek's follow the model's own."""
    matches = (match for name in mapped if (match := _MTP_PROJECTION.fullmatch(name)))
    if (match := min(matches, key=lambda match: int(match["layer"] or 0), default=None)) is None:
        return None
    root = match["root"]
    layer = f"{root}." if match["layer"] else f"{root}.layers.0."
    own = {
        name: tensor
        for name, tensor in mapped.items()
        if name.startswith(layer if name.startswith(f"{root}.layers.") else f"{root}.")
        and not (_MTP_COPIES.search(name) or _SKIPPED.fullmatch(name.removeprefix(root)))
    }
    tensors = _with_one_projection(find_codecs(model.origin, own, quantization), root)
    return replace(model, tensors=tensors, layer_prefix=layer, root=root)


def _with_one_projection(tensors: dict[str, Codec], root: str) -> dict[str, Codec]:
    """Qwen4's head adds up a projection of the embedding and one of the hidden state. Side by side, they are one."""
    names = [f"{root}.fc_{part}.weight" for part in ("embedding", "hidden")]
    shapes = [tensors[name].shape for name in names if name in tensors]
    if len(shapes) < 2 or shapes[0] != shapes[1]:
        return tensors
    halves = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes]
    for name, half in zip(names, halves, strict=True):
        tensors.pop(name).read_into(half)
    return tensors | {f"{root}.fc.weight": Plain(torch.cat(halves, -1))}


def _of_language_model(tensors: Collection[str]) -> list[str]:
    predictors = tuple(match[1] for name in tensors if (match := _PREDICTOR.fullmatch(name)))
    return [name for name in tensors if not (name.startswith(predictors) or _SKIPPED.fullmatch(name))]


def _under_one_root(folder: Path, tensors: dict[str, torch.Tensor]) -> tuple[str, dict[str, torch.Tensor]]:
    """Some tools save only some tensors under `language_model`, repeat that word, or put it before `model`."""
    root = _NESTED_ROOT if any(name.startswith(_NESTED_ROOT) for name in tensors) else "model"
    stored_as: dict[str, str] = {}
    for name in tensors:
        if (other := stored_as.setdefault(_ANY_ROOT.sub(root, name.removeprefix("language_model.")), name)) != name:
            raise FileError(f"{folder} holds both {other} and {name}, which are names of one weight")
    return root, {name: tensors[stored] for name, stored in stored_as.items()}


def _main_dtype(tensors: Collection[Codec]) -> torch.dtype | None:
    """The type that most of the values are in, or None if most are quantised."""
    counts: Counter[torch.dtype | None] = Counter()
    for tensor in tensors:
        counts[tensor.data.dtype if isinstance(tensor, Plain) else None] += math.prod(tensor.shape)
    return max(counts, key=counts.__getitem__, default=None)


def shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    places = Settings.read(folder / INDEX_FILE).section("weight_map")
    for tensor in places.values:
        name = places.text(tensor)
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise places.error(tensor, "the name of a .safetensors file in the same folder")
    return sorted(set(places.values.values()))


def _map_tensors(folder: Path) -> tuple[dict[str, torch.Tensor], list[mmap.mmap]]:
    """Every tensor in every shard. They are views of the files, so nothing is read until it is used."""
    names = shard_names(folder)
    if missing := [name for name in names if not (folder / name).exists()]:
        raise FileError(_explain_missing(folder, missing))
    tensors: dict[str, torch.Tensor] = {}
    mappings = [_map_file(folder / name) for name in names]
    for name, contents in zip(names, mappings, strict=True):
        shard = _views(folder / name, contents)
        refuse_zero_tail(folder / name, shard)
        if repeated := shard.keys() & tensors.keys():
            raise FileError(f"{folder / name} holds {min(repeated)}, but so does an earlier shard")
        tensors |= shard
    return tensors, mappings


def _map_file(path: Path) -> mmap.mmap:
    """The library only checks the header. Its own mapping is writable, which Linux refuses for a file over its RAM."""
    try:
        try:
            with safe_open(path, framework="numpy"), path.open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except (SafetensorError, RuntimeError, OSError) as error:
            _refuse_incomplete(path)
            raise FileError(f"{path} is not a readable safetensors file: {error}") from error
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}") from error


def _views(path: Path, contents: mmap.mmap) -> dict[str, torch.Tensor]:
    """A sound file's tensors, in its order."""
    start = _LENGTH_BYTES + int.from_bytes(contents[:_LENGTH_BYTES], "little")
    entries = json.loads(contents[_LENGTH_BYTES:start])
    entries.pop("__metadata__", None)
    tensors = {}
    with warnings.catch_warnings(action="ignore"):  # that the mapping is read-only
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise FileError(f"{path}: {name} is {entry['dtype']}, which Warpsmith cannot read")
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            if count:
                tensors[name] = torch.frombuffer(contents, dtype=dtype, count=count, offset=offset).view(entry["shape"])
            else:
                tensors[name] = torch.empty(0, dtype=dtype, device="cpu")
    return tensors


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
