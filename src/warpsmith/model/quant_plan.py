"""The choice of a `QuantPlan`: the type that a model computes in, and the format of each weight."""

import logging
from collections import Counter
from collections.abc import Mapping

import torch

from warpsmith import jit
from warpsmith.checkpoint import ModelSpec, QuantPlan, WeightName
from warpsmith.checkpoint.load_plan import WeightDefs
from warpsmith.formats import packed_bytes, width_multiple
from warpsmith.model.decoder import weight_defs
from warpsmith.model.memory import fits_on_host
from warpsmith.ops.cpu import cpu_for

# For rows that the wanted format cannot divide into blocks: these have shorter ones, and lose the least.
FALLBACKS = ("Q8_0", "FP8_BLOCK")

# A tied embedding is the head too, and its rounding errors count twice: at 4 bits it can double the perplexity.
TIED_FORMAT = "Q8_0"

Formats = Mapping[WeightName, str]  # of the weights that are quantised

_log = logging.getLogger(__name__)


def choose_quant_plan(
    spec: ModelSpec, definitions: WeightDefs, stored: Formats, device: torch.device, quantize: str | None
) -> QuantPlan:
    """Choose the type and the formats, given those that are `stored`.

    The references would decode packed weights again for every token, so for them weights are expanded if they fit.
    """
    formats = {**stored, **_quantized(spec, definitions, stored, quantize)} if quantize else stored
    if not formats or jit.gpu_for(device) or cpu_for(device):
        return QuantPlan(choose_dtype(spec, device, formats), formats)
    dtype = choose_dtype(spec, device)
    if fits_on_host(weight_bytes(spec, dtype)):
        return QuantPlan(dtype, formats, expanded=True)
    _log.warning("The weights would not fit in memory if expanded, so they stay packed, which is slow on the CPU.")
    return QuantPlan(choose_dtype(spec, device, formats), formats)


def choose_dtype(spec: ModelSpec, device: torch.device, formats: Formats | None = None) -> torch.dtype:
    """The type of the plain weights, the cache and the activations between ops."""
    half = torch.float16 if spec.dtype == torch.float16 else torch.bfloat16
    if (gpu := jit.gpu_for(device)) is not None:
        return torch.float16 if spec.dtype is None and not (gpu.has_tensor_cores or spec.overflows_fp16) else half
    if spec.dtype != torch.float32 and cpu_for(device):
        return half
    # Decoding is bound by bytes, so BF16 wins if PyTorch has instructions for it; if not, it is 2 to 6 times slower.
    if spec.dtype in (torch.bfloat16, None) and _cpu_has_bf16():
        return half
    return torch.float32 if fits_on_host(weight_bytes(spec, torch.float32, formats)) else half


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, formats: Formats | None = None) -> int:
    """What the weights would take in a type that is being considered. `LoadPlan.nbytes` is what they will take."""
    return sum(each.nbytes(dtype, (formats or {}).get(name)) for name, each in weight_defs(spec).items())


def _quantized(spec: ModelSpec, definitions: WeightDefs, stored: Formats, wanted: str) -> dict[WeightName, str]:
    """Choose a format for each weight that may be rounded, unless it is stored at least as small."""
    formats: dict[WeightName, str] = {}
    misfits: Counter[tuple[int, str | None]] = Counter()
    for name, definition in definitions.items():
        if not definition.quantizable or definition.sensitive:
            continue
        shape, first = definition.shape, TIED_FORMAT if spec.tied and name == WeightName("embedding") else wanted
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


def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
