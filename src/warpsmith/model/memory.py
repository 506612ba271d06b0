"""The type that a model computes in and the memory that it needs, known before anything is loaded."""

import math
from collections.abc import Mapping

import psutil
import torch

from warpsmith import jit
from warpsmith.checkpoint import DeltaSpec, ModelSpec, WeightName, weight_shapes
from warpsmith.formats import packed_bytes
from warpsmith.ops.delta import DeltaHeads

# Weights that are widened or expanded may take this much of the host's free memory, beside the cache and activations.
HOST_MEMORY_SHARE = 0.75

Formats = Mapping[WeightName, str]  # of the weights that stay packed


def choose_dtype(spec: ModelSpec, device: torch.device, formats: Formats | None = None) -> torch.dtype:
    """The type of the plain weights, the cache and the activations between ops."""
    half = torch.float16 if spec.dtype == torch.float16 else torch.bfloat16
    if (gpu := jit.gpu_for(device)) is not None:
        return torch.float16 if spec.dtype is None and not (gpu.has_tensor_cores or spec.overflows_fp16) else half
    # Decoding is bound by bytes, so BF16 wins if the CPU can multiply it; if not, it is 2 to 6 times slower.
    if spec.dtype in (torch.bfloat16, None) and _cpu_has_bf16():
        return half
    return torch.float32 if fits_on_host(weight_bytes(spec, torch.float32, formats)) else half


def fits_on_host(size: int) -> bool:
    return bool(size <= HOST_MEMORY_SHARE * psutil.virtual_memory().available)


def resident_dtype(name: WeightName, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if name.is_exact else dtype


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, formats: Formats | None = None) -> int:
    formats = formats or {}
    return sum(
        packed_bytes(shape, formats[name])
        if name in formats
        else math.prod(shape) * resident_dtype(name, dtype).itemsize
        for name, shape in weight_shapes(spec).items()
    )


def rope_bytes(spec: ModelSpec, tokens: int) -> int:
    """The tables of sines and cosines for so long a context."""
    return (
        2 * torch.float32.itemsize * tokens * sum(len(own.frequencies) for own in (spec.rope, spec.window_rope) if own)
    )


def delta_heads(spec: DeltaSpec) -> DeltaHeads:
    return DeltaHeads(spec.key_heads, spec.value_heads, spec.key_width, spec.value_width, spec.taps, spec.tiled)


def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
