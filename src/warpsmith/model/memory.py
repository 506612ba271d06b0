"""The type that a model computes in and the memory that it needs, known before anything is loaded."""

import math
from collections.abc import Mapping

import psutil
import torch

from warpsmith import jit
from warpsmith.checkpoint import ModelSpec, WeightName, weight_shapes
from warpsmith.formats import packed_bytes
from warpsmith.ops.attention import PAGE_TOKENS

# Weights that are widened or expanded may take this much of the host's free memory, beside the cache and activations.
HOST_MEMORY_SHARE = 0.75

Formats = Mapping[WeightName, str]  # of the weights that stay packed


def choose_dtype(spec: ModelSpec, device: torch.device, formats: Formats | None = None) -> torch.dtype:
    """The type of the plain weights, the cache and the activations between ops."""
    half = torch.float16 if spec.dtype == torch.float16 else torch.bfloat16
    if (gpu := jit.gpu_for(device)) is not None:
        return torch.float16 if spec.dtype is None and not gpu.matrix_units else half
    # Decoding is bound by bytes, so BF16 wins if the CPU can multiply it; if not, it is 2 to 6 times slower.
    if spec.dtype in (torch.bfloat16, None) and _cpu_has_bf16():
        return half
    return torch.float32 if fits_on_host(weight_bytes(spec, torch.float32, formats)) else half


def fits_on_host(size: int) -> bool:
    return bool(size <= HOST_MEMORY_SHARE * psutil.virtual_memory().available)


def resident_dtype(name: WeightName, dtype: torch.dtype) -> torch.dtype:
    """A norm's gain multiplies FP32 values and is tiny, so it stays FP32."""
    return torch.float32 if name.role.endswith("_norm") else dtype


def weight_bytes(spec: ModelSpec, dtype: torch.dtype, formats: Formats | None = None) -> int:
    formats = formats or {}
    return sum(
        packed_bytes(shape, formats[name])
        if name in formats
        else math.prod(shape) * resident_dtype(name, dtype).itemsize
        for name, shape in weight_shapes(spec).items()
    )


def page_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """The keys and values of PAGE_TOKENS tokens, over all layers."""
    width = sum(layer.attention.key_value_heads * layer.attention.width for layer in spec.layers)
    return 2 * width * PAGE_TOKENS * dtype.itemsize


def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
