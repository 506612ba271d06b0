"""The type that a model computes in and the memory that it needs, known before anything is loaded."""

import math

import psutil
import torch

from warpsmith import jit
from warpsmith.checkpoint import ModelSpec, WeightName, weight_shapes
from warpsmith.ops.attention import PAGE_TOKENS

# FP32 weights may take this much of the host's free memory. The rest is for the cache and activations.
FP32_MEMORY_SHARE = 0.75


def choose_dtype(spec: ModelSpec, device: torch.device) -> torch.dtype:
    """The type of the weights, the cache and the activations between ops."""
    half = torch.float16 if spec.dtype == torch.float16 else torch.bfloat16
    if jit.gpu_for(device) is not None:
        return half
    # Decoding is bound by bytes, so BF16 wins if the CPU can multiply it; if not, it is 2 to 6 times slower.
    if spec.dtype == torch.bfloat16 and _cpu_has_bf16():
        return half
    fits = weight_bytes(spec, torch.float32) <= FP32_MEMORY_SHARE * psutil.virtual_memory().available
    return torch.float32 if fits else half


def resident_dtype(name: WeightName, dtype: torch.dtype) -> torch.dtype:
    """A norm's gain multiplies FP32 values and is tiny, so it stays FP32."""
    return torch.float32 if name.role.endswith("_norm") else dtype


def weight_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    shapes = weight_shapes(spec)
    return sum(math.prod(shape) * resident_dtype(name, dtype).itemsize for name, shape in shapes.items())


def page_bytes(spec: ModelSpec, dtype: torch.dtype) -> int:
    """The keys and values of PAGE_TOKENS tokens, over all layers."""
    width = sum(layer.attention.key_value_heads * layer.attention.width for layer in spec.layers)
    return 2 * width * PAGE_TOKENS * dtype.itemsize


def _cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
