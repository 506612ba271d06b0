"""The weights of a loaded decoder, which may each be in a format of its own."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass

from torch import Tensor

from warpsmith.checkpoint import ModelSpec
from warpsmith.formats import Quantized, Weight
from warpsmith.formats.samples import file_bytes
from warpsmith.model import Decoder
from warpsmith.ops.attention import Rope
from warpsmith.ops.linear.folded_router import FoldedRouter


def resident_bytes(decoder: Decoder) -> int:
    """Less those on the host, if some experts are."""
    offloaded = sum(int(pool.offloaded().sum()) * pool.blob_bytes for pool in decoder.pools)
    return sum(weight.nbytes for weight in _each_once(decoder)) - offloaded


def main_format(decoder: Decoder) -> str:
    """The format or type that most of the bytes are in."""
    sizes: Counter[str] = Counter()
    for weight in _each_once(decoder):
        name = weight.format if isinstance(weight, Quantized) else str(weight.dtype).removeprefix("torch.")
        sizes[name] += weight.nbytes
    return sizes.most_common(1)[0][0]


def bytes_to_read(part: object) -> float:
    """Of every weight in `part` of a decoder. A packed one counts as a file has it."""
    return sum(
        math.prod(weight.shape) * (file_bytes(weight.format) if isinstance(weight, Quantized) else weight.itemsize)
        for weight in _each_once(part)
    )


def count(part: object) -> int:
    return sum(math.prod(weight.shape) for weight in _each_once(part))


def _each_once(part: object) -> Iterable[Weight]:
    """The head may be the embedding."""
    return {id(weight): weight for weight in _within(part)}.values()


def _within(part: object) -> Iterator[Weight]:
    if isinstance(part, Tensor | Quantized):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            yield from _within(item)
    elif is_dataclass(part) and not isinstance(part, Rope | ModelSpec | FoldedRouter):
        for field in fields(part):
            if field.init:  # the others are scratch
                yield from _within(getattr(part, field.name))
