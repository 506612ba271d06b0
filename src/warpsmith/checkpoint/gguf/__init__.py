"""A GGUF file, which holds a model's configuration, tokenizer and weights together."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from warpsmith.checkpoint.file_weights import FileWeights, FindHead
from warpsmith.checkpoint.gguf.config import architecture_of, read_sampling, read_spec, skipped, with_rope_divisors
from warpsmith.checkpoint.gguf.header import Header, read_file
from warpsmith.checkpoint.gguf.mtp import find_head
from warpsmith.checkpoint.gguf.tensors import check_types, map_tensors, read_parts, with_scales
from warpsmith.checkpoint.spec import ModelSpec
from warpsmith.checkpoint.tokenizer.base import Tokenizer
from warpsmith.checkpoint.tokenizer.gguf import read_tokenizer


def check_headers(parts: Sequence[Header]) -> None:
    """Refuse a model for what the headers of its parts say: its architecture, settings, types or tokenizer."""
    metadata = parts[0].metadata
    architecture_of(metadata)
    for part in parts:
        check_types(part)
    read_spec(metadata, {entry.name: entry.shape or (1,) for part in parts for entry in part.entries})
    read_tokenizer(metadata)


def open_gguf(path: Path) -> tuple[ModelSpec, FileWeights, Tokenizer | None, dict[str, float], FindHead]:
    """Map a GGUF file. Of a split model, `path` is the first part, which alone has the metadata."""
    first = read_file(path)
    metadata = first.metadata
    if not metadata.get("split.no"):
        architecture_of(metadata)  # the likeliest reason for any tensor that cannot be read
    parts = read_parts(first)
    tensors = mapped = map_tensors(*parts)
    spec = read_spec(metadata, {name: tensor.shape for name, tensor in tensors.items()})
    spec = with_rope_divisors(spec, metadata, tensors)
    unwanted = skipped(metadata, spec)
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(unwanted)}
    names = architecture_of(metadata).tensor_names
    tensors = with_scales(path, tensors, [way for ways in names.values() for way in ways if isinstance(way, str)])
    weights = FileWeights(
        path, tensors, names, "blk.{layer}.", "its metadata", mappings=[part.contents for part in parts]
    )
    if tokenizer := read_tokenizer(metadata):
        spec = replace(spec, end_tokens=frozenset(end for end in tokenizer.end_tokens if end < spec.vocabulary))
    head = partial(find_head, weights, mapped, metadata, len(spec.layers))
    return spec, weights, tokenizer, read_sampling(metadata), head
