"""Which weights stay packed, and in which format."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from warpsmith import jit
from warpsmith.checkpoint import Checkpoint, WeightName, weight_shapes
from warpsmith.formats import packed_bytes, width_multiple
from warpsmith.model.memory import choose_dtype, fits_on_host, weight_bytes

# For rows that the wanted format cannot divide into blocks: these have shorter ones, and lose the least.
FALLBACKS = ("Q8_0", "FP8_BLOCK")

# A tied embedding is the head too, and its rounding errors count twice: at 4 bits it can double the perplexity.
TIED_FORMAT = "Q8_0"

_log = logging.getLogger(__name__)


class Packing(NamedTuple):
    """`formats` has every weight that is not plain. If `expanded`, they have those values but are held plain."""

    dtype: torch.dtype
    formats: Mapping[WeightName, str]
    expanded: bool = False

    @property
    def resident(self) -> Mapping[WeightName, str]:
        return {} if self.expanded else self.formats


def choose_packing(checkpoint: Checkpoint, device: torch.device, quantize: str | None = None) -> Packing:
    """The CPU has no kernels, and would decode packed weights again for every token; so it expands them if it can."""
    spec, formats = checkpoint.spec, stored_formats(checkpoint)
    if quantize:
        formats |= _quantized(checkpoint, formats, quantize)
    dtype = choose_dtype(spec, device)
    if not formats or jit.gpu_for(device) is not None:
        return Packing(dtype, formats)
    if fits_on_host(weight_bytes(spec, dtype)):
        return Packing(dtype, formats, expanded=True)
    _log.warning("The weights would not fit in memory if expanded, so they stay packed, which is slow on the CPU.")
    return Packing(choose_dtype(spec, device, formats), formats)


def stored_formats(checkpoint: Checkpoint) -> dict[WeightName, str]:
    return {name: format for name in weight_shapes(checkpoint.spec) if (format := checkpoint.weights.format_of(name))}


def _quantized(checkpoint: Checkpoint, stored: Mapping[WeightName, str], wanted: str) -> dict[WeightName, str]:
    """Every matrix but the routers, and but those that are stored at least as small."""
    formats: dict[WeightName, str] = {}
    misfits: Counter[tuple[int, str | None]] = Counter()
    for name, shape in weight_shapes(checkpoint.spec).items():
        if not name.can_pack or name.role == "router":
            continue
        first = TIED_FORMAT if name.role == "embedding" and checkpoint.spec.tied else wanted
        format = next((format for format in (first, *FALLBACKS) if shape[-1] % width_multiple(format) == 0), None)
        if name in stored and (format is None or packed_bytes(shape, stored[name]) <= packed_bytes(shape, format)):
            continue
        if format not in (first, wanted):
            misfits[shape[-1], format] += 1
        if format:
            formats[name] = format
    for (width, format), count in misfits.items():
        fate = f"take {format}" if format else "are not quantised"
        need = f"{wanted} needs a width that is a multiple of {width_multiple(wanted)}"
        _log.warning("%s, so %d weights of width %d %s.", need, count, width, fate)
    return formats
