"""Scales for an FP8 KV cache, from a bound on what each head's keys and values can be.

A norm's output has a length of at most sqrt(width) before its weight, so by Cauchy-Schwarz the weights bound every
value that is projected from it. No input can then saturate the cache, which scales from a sample text could not
promise. The bound is about 2^6 times a typical value, and E4M3 keeps its full precision down to 2^-14 of its
largest.
"""

import math

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.ops.attention import Rope
from warpsmith.ops.linear import Stack
from warpsmith.ops.norm import Norm

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def projection_bound(norm: Norm, weight: Stack, bias: Tensor | None) -> Tensor:
    """Bound the magnitude of each output of a projection that follows `norm`."""
    inputs = norm_bound(norm)
    parts = weight if isinstance(weight, tuple) else (weight,)
    bound = torch.cat([(formats.plain(part, torch.float32) * inputs).double().norm(dim=1).float() for part in parts])
    return bound if bias is None else bound + bias.abs()


def norm_bound(norm: Norm) -> Tensor:
    return norm.weight.abs() * math.sqrt(len(norm.weight))


def rotated_bound(bound: Tensor, rope: Rope) -> Tensor:
    """RoPE can turn a pair onto one axis. Its cosine at position 0 is its amplitude."""
    return bound * math.sqrt(2) * rope.table[0, 0, 0].clamp(min=1)


def scale_for(bound: Tensor) -> Tensor:
    """The scale is a power of two, so that scaling rounds nothing."""
    return torch.where(bound > 0, (bound / _FP8_MAX).log2().ceil().exp2(), 1.0)
