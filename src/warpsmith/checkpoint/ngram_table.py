"""A table of n-gram embeddings as files hold it: tens of billions of values, of which a token reads a few rows."""

import ctypes
import itertools
import mmap
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.checkpoint.codecs import Codec, GgufBlocks, Index, Plain, Shape
from warpsmith.checkpoint.file_weights import FileSource
from warpsmith.checkpoint.load_plan import Source
from warpsmith.checkpoint.spec import ModelSpec, NgramSpec
from warpsmith.errors import FileError
from warpsmith.formats import Weight

MAX_ROWS = 2**31 - 1
SAFETENSORS_TABLE = "ple.ple_embedding.ngram_embedding.weight"

_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_(\d+)\.weight")
_SHARED_SCALE = re.compile(r"(.*\.ngram_embedding)\.(weight_scale(?:_2)?)")
_HASH = re.compile(r".*\.layers\.(\d+)\.ple\.ple_embedding\.(\w+)")
_HASH_FIELDS = {
    "layer_multipliers": "multipliers",
    "ngram_heads_vocab_sizes": "head_sizes",
    "ngram_heads_offsets": "head_offsets",
}
_RANDOM_ROWS = 2**18 - 5


@dataclass(frozen=True)
class Shards(Codec):
    """A matrix whose rows are those of its `parts`, which have one encoding. `data` is the first one's."""

    parts: tuple[Codec, ...]

    @staticmethod
    def of(parts: Sequence[Codec]) -> "Shards":
        return Shards(parts[0].data, tuple(parts))

    @property
    def format(self) -> str | None:
        return self.parts[0].format

    @property
    def shape(self) -> Shape:
        return int(self.bounds[-1]), self.parts[0].shape[1]

    @cached_property
    def bounds(self) -> np.ndarray:
        """Each part's first row, and the end of the last."""
        return np.cumsum([0, *(part.shape[0] for part in self.parts)])

    def view(self, index: object) -> None:
        return

    def read(self, index: Index, destination: Weight) -> Weight:
        return self.take(np.arange(index[0].start, index[0].stop))

    def read_into(self, destination: Weight, first_row: int = 0) -> None:
        """Each part fills its own rows, so that packed ones stay as they are."""
        end = first_row + destination.shape[0]
        for part, (start, stop) in zip(self.parts, itertools.pairwise(self.bounds.tolist()), strict=True):
            if (low := max(start, first_row)) < (high := min(stop, end)):
                part.read_into(destination[low - first_row : high - first_row], low - start)

    def take(self, rows: np.ndarray) -> Tensor:
        """float32 [rows, width]. The disk is asked for all of them before any is awaited."""
        distinct, places = np.unique(rows, return_inverse=True)
        cuts = np.searchsorted(distinct, self.bounds)
        wanted = [
            (self._planes[part], distinct[cuts[part] : cuts[part + 1]] - self.bounds[part])
            for part in np.flatnonzero(np.diff(cuts))
        ]
        for planes, local in wanted:
            for plane in planes.values():
                _read_ahead(plane, local)
        gathered = {
            name: torch.from_numpy(np.concatenate([planes[name][local] for planes, local in wanted])).view(like.dtype)
            for name, like in self.parts[0].tensors.items()
        }
        values = torch.empty(len(distinct), self.shape[1], dtype=torch.float32, device="cpu")
        replace(self.parts[0], **gathered).read_into(values)
        return values[torch.from_numpy(places)]

    @cached_property
    def _planes(self) -> list[dict[str, np.ndarray]]:
        """As bytes for NumPy, which takes a tenth of PyTorch's time to pick a few rows."""
        return [{name: _as_bytes(plane) for name, plane in part.tensors.items()} for part in self.parts]


def shards_of(source: Source, spec: NgramSpec) -> Shards:
    """The table behind a weight's source. With random weights, that is some random rows over and over."""
    if isinstance(source, FileSource):
        [table] = source.tensors
        shards = table if isinstance(table, Shards) else Shards.of([table])
        if shards.parts[0].view((slice(1),)) is None:
            wanted = "unquantised, NVFP4, or FP8 with a scale for all of it or for each row"
            raise FileError(f"{source.origin}: {source.pattern} is {table.format}, but should be {wanted}")
        return shards
    part = _random_rows(min(spec.rows, _RANDOM_ROWS), spec.head_dim)
    starts = range(0, spec.rows, _RANDOM_ROWS)
    return Shards.of([replace(part, data=part.data[: spec.rows - start]) for start in starts])


def fault_in_hash(spec: NgramSpec) -> str | None:
    """Why the hash of a damaged file would read outside its table, if it would."""
    for head, (offset, size) in enumerate(zip(spec.head_offsets, spec.head_sizes, strict=True)):
        if not 0 <= offset < offset + size <= min(spec.rows, MAX_ROWS):
            return f"n-gram head {head} has {size} rows from row {offset}, but should lie within {spec.rows} rows"
    if not all(0 <= multiplier < 2**63 for multiplier in spec.multipliers):
        return f"the n-gram multipliers are {list(spec.multipliers)}, but should each fit 63 bits"
    return None


# ---- Safetensors


def take_hash(folder: Path, spec: ModelSpec, tensors: dict[str, Tensor]) -> ModelSpec:
    """Take the constants of each hash out of `tensors`. As in transformers, they overrule those from config.json."""
    layers = list(spec.layers)
    for match in list(filter(None, map(_HASH.fullmatch, tensors))):
        index, field = int(match[1]), _HASH_FIELDS.get(match[2])
        if field is None or index >= len(layers) or (ngrams := layers[index].ngrams) is None:
            continue
        stored, count = tensors.pop(match[0]), len(getattr(ngrams, field))
        if stored.dtype != torch.int64 or stored.shape != (count,):
            found = f"{stored.dtype} {list(stored.shape)}"
            raise FileError(f"{folder}: {match[0]} is {found}, but should be torch.int64 [{count}]")
        layers[index] = replace(layers[index], ngrams=replace(ngrams, **{field: tuple(stored.tolist())}))  # type: ignore[arg-type]
    for layer in layers:
        if layer.ngrams and (fault := fault_in_hash(layer.ngrams)):
            raise FileError(f"{folder}: {fault}")
    return replace(spec, layers=tuple(layers))


def share_scales(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A quantised table has one scale for all its shards. Give it to each, where a codec looks for it."""
    shared = dict(tensors)
    for scale in filter(None, map(_SHARED_SCALE.fullmatch, tensors)):
        for shard in filter(None, map(_SHARD.fullmatch, tensors)):
            if shard[1] == scale[1]:
                shared[f"{shard[1]}.shard_{shard[2]}.{scale[2]}"] = tensors[scale[0]]
                shared.pop(scale[0], None)
    return shared


def join_shards(folder: Path, codecs: Mapping[str, Codec]) -> dict[str, Codec]:
    """Put each table, under the name that it would have whole, in the place of its shards."""
    joined, tables = dict(codecs), defaultdict[str, dict[int, Codec]](dict)
    for match in filter(None, map(_SHARD.fullmatch, codecs)):
        tables[match[1]][int(match[2])] = joined.pop(match[0])
    for table, parts in tables.items():
        if (missing := next(index for index in itertools.count() if index not in parts)) < len(parts):
            raise FileError(f"{folder} lacks {table}.shard_{missing}.weight")
        for index, part in parts.items():
            if len(part.shape) != 2 or _layout(part) != _layout(parts[0]):
                raise FileError(
                    f"{folder}: {table}.shard_{index}.weight should be a matrix of shard_0's width and type"
                )
        joined[f"{table}.weight"] = Shards.of([parts[index] for index in range(len(parts))])
    return joined


# ---- A codec's rows


def _layout(codec: Codec) -> object:
    """All of a matrix but its height and its values."""
    return type(codec), codec.format, [(plane.dtype, plane.shape[1:]) for _, plane in codec.tensors.items()]


def _as_bytes(plane: Tensor) -> np.ndarray:
    """One scale for all rows has strides of 0, with which PyTorch would not change its type."""
    return plane.as_strided(plane.shape, (plane.stride(0), 1)).view(torch.uint8).numpy()


def _read_ahead(plane: np.ndarray, rows: np.ndarray) -> None:
    """A page fault would wait for each row in turn, and bring in many pages around it that nothing needs."""
    first, stride = plane.ctypes.data, plane.strides[0]
    for row in rows.tolist() if stride else ():
        skipped = (start := first + row * stride) % mmap.PAGESIZE
        _libc().madvise(start - skipped, skipped + stride, mmap.MADV_WILLNEED)


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return libc


def _random_rows(rows: int, width: int) -> Codec:
    """Q4_0 where the width allows, since that is the size of the tables that people run."""
    generator, quant = torch.Generator().manual_seed(0), formats.QUANT_FORMATS["Q4_0"]
    if width % quant.block:
        return Plain(torch.randn(rows, width, generator=generator, device="cpu").bfloat16())
    blocks = rows, width // quant.block
    codes = torch.randint(256, (*blocks, quant.code_bytes), generator=generator, dtype=torch.uint8, device="cpu")
    scales = torch.full((*blocks, 1), 0.01, dtype=torch.float16, device="cpu").view(torch.uint8)
    return GgufBlocks(torch.cat([scales, codes], 2).flatten(1), quant.name)
