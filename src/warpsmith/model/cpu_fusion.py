"""Fusion on the CPU: if every layer is plain attention and a feed-forward network, all of them run in one call.

The threads then start once a step, and Python costs next to nothing. Any other model calls the same kernels op by op.
"""

import ctypes
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from warpsmith.model.blocks import Attention, Mlp, Moe
from warpsmith.model.cache import Cache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.cpu import Cpu, cpu_for, structs
from warpsmith.ops.cpu.kernels import describe_attention, describe_norm

if TYPE_CHECKING:
    from warpsmith.model.decoder import Decoder, Layer


class FusedLayers(NamedTuple):
    cpu: Cpu
    layers: ctypes.Array[structs.Layer]

    def forward(self, x: Tensor, batch: ForwardBatch, cache: Cache) -> Tensor:
        return self.cpu.run_layers(x, self.layers, batch, cache)


def fuse_layers(decoder: "Decoder") -> FusedLayers | None:
    if (cpu := cpu_for(decoder.device, decoder.dtype)) is None:
        return None
    described = [each for layer in decoder.layers if (each := _describe(cpu, layer, decoder.cache_dtype))]
    if len(described) < len(decoder.layers):
        return None
    return FusedLayers(cpu, (structs.Layer * len(described))(*described))


def _describe(cpu: Cpu, layer: "Layer", cache_dtype: torch.dtype) -> structs.Layer | None:
    mixer, ffn = layer.mixer.body, layer.ffn.body
    if type(mixer) is not Attention or not cpu.can_attend(mixer.attention, cache_dtype):
        return None
    if not isinstance(ffn, Mlp | Moe) or layer.mixer.post_norm or layer.ffn.post_norm:
        return None
    return structs.Layer(
        describe_norm(layer.mixer.pre_norm),
        cpu.describe_linear(mixer.qkv, mixer.qkv_bias),
        describe_attention(mixer.attention),
        cpu.describe_linear(mixer.output, mixer.output_bias),
        layer.mixer.residual_scale,
        describe_norm(layer.ffn.pre_norm),
        *map(cpu.describe_moe, (ffn.routed, ffn.shared) if isinstance(ffn, Moe) else (ffn.layer, None)),
        layer.ffn.residual_scale,
    )
