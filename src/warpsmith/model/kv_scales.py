"""Scales for an FP8 KV cache, from a bound on what each head's keys and values can be.

A norm's output has a length of at most sqrt(width) before its gains, so by Cauchy-Schwarz the weights bound every value
that is projected from it. No input can then saturate the cache, which scales from a sample text could not promise. The
bound is about 2^6 times a typical value, and E4M3 keeps its full precision down to 2^-14 of its largest.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from warpsmith import formats
from warpsmith.model.decoder import Layer
from warpsmith.ops.attention import LatentAttention, Rope, SelfAttention
from warpsmith.ops.norm import Norm

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max


def with_kv_scales(layer: Layer) -> Layer:
    match attention := layer.attention:
        case SelfAttention():
            return replace(layer, attention=_scale_heads(attention, _projection_bound(layer)))
        case LatentAttention():
            return replace(layer, attention=_scale_latents(attention, _projection_bound(layer)))
    return layer


def _scale_heads(attention: SelfAttention, bound: Tensor) -> SelfAttention:
    heads = attention.heads
    keys, values = (part[0].amax(1) for part in heads.split(bound[None])[2:])
    if attention.key_norm is not None:
        keys = _norm_bound(attention.key_norm).view(-1, heads.width).amax(1).expand_as(keys)
    if attention.value_epsilon is not None:
        values = torch.full_like(values, math.sqrt(heads.width))
    limit = attention.clip or math.inf
    bounds = _rotated_bound(keys.clamp(max=limit), attention.rope), values.clamp(max=limit)
    return replace(attention, cache_scales=_scale(torch.stack(bounds)))


def _scale_latents(attention: LatentAttention, bound: Tensor) -> LatentAttention:
    """The latent's scale moves from its norm into the two matrices that read it, in place."""
    scale = _scale(_norm_bound(attention.latent_norm).max())
    attention.latent_norm.weight.div_(scale)
    attention.key_up.mul_(scale)
    attention.value_up.mul_(scale)
    rope_key = _rotated_bound(bound[-attention.rope.rotated :].max(), attention.rope)
    return replace(attention, rope_key_scale=float(_scale(rope_key)))


def _projection_bound(layer: Layer) -> Tensor:
    """On the magnitude of each output of the layer's QKV projection."""
    gains = _norm_bound(layer.attention_norm)
    parts = layer.qkv if isinstance(layer.qkv, tuple) else (layer.qkv,)
    bound = torch.cat([(formats.plain(part, torch.float32) * gains).double().norm(dim=1).float() for part in parts])
    return bound if layer.qkv_bias is None else bound + layer.qkv_bias.abs()


def _norm_bound(norm: Norm) -> Tensor:
    return norm.weight.abs() * math.sqrt(len(norm.weight))


def _rotated_bound(bound: Tensor, rope: Rope) -> Tensor:
    """RoPE can turn a pair onto one axis. Its cosine at position 0 is its amplitude."""
    return bound * math.sqrt(2) * rope.table[0, 0, 0].clamp(min=1)


def _scale(bound: Tensor) -> Tensor:
    """A power of two, so that scaling rounds nothing."""
    return torch.where(bound > 0, (bound / _FP8_MAX).log2().ceil().exp2(), 1.0)
