"""Hyper-connections: several residual streams, which learned gates mix into each block's input.

For up to 128 tokens that is two launches, which also add the previous block's output to the streams and normalise them.
"""

import functools
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from warpsmith import formats, jit
from warpsmith.formats import Weight
from warpsmith.jit import selfcheck
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.checks import kernels_for, packed
from warpsmith.ops.hyper import reference
from warpsmith.ops.hyper.layer import HyperConnection, Mixed, Streams
from warpsmith.ops.hyper.select import THREADS, TILE_ROWS, HyperTraits, select
from warpsmith.ops.linear import project
from warpsmith.ops.linear.trial import exact_matmul
from warpsmith.ops.norm import Norm

__all__ = ["HyperConnection", "Mixed", "Streams", "mix_streams"]

_MIX_COLUMNS = 8  # of a thread of `hyper_mix`


def mix_streams(streams: Streams, layer: HyperConnection, dtype: torch.dtype) -> Mixed:
    """A block's input, and what its output will be added to. `dtype` is the model's."""
    gpu, (tokens, count, hidden) = kernels_for(streams.values, dtype), streams.values.shape
    if gpu is None:
        mixed = reference.mix_streams(streams, layer, functools.partial(_linear, dtype=dtype))
        return mixed._replace(x=mixed.x.to(dtype))
    readers = (formats.describe(weight)[0] for weight in (layer.down, layer.up))
    injects, rank = layer.inject is not None, layer.down.shape[0]
    traits = HyperTraits(count, hidden, rank, next(readers), next(readers), injects, dtype, layer.norm.epsilon)
    if not gpu.verified:
        gpu = _checked(gpu, traits, layer, tokens)

    values = packed(streams.values)
    summed = values if streams.update is None else torch.empty_like(values)
    gates = values.new_empty(tokens, count) if injects else None
    mixed = Mixed(values.new_empty(tokens, hidden, dtype=dtype), summed, gates)
    argument = values, streams.update, streams.gates, summed
    if block_tokens := select(gpu, traits, tokens).block_tokens:
        _fused(gpu, traits, block_tokens, argument, layer, mixed)
    else:
        _around_linear_layers(gpu, traits, argument, layer, mixed)
    return mixed


def _fused(
    gpu: jit.Gpu, traits: HyperTraits, block_tokens: int, streams: jit.Argument, layer: HyperConnection, out: Mixed
) -> None:
    tokens, token_blocks = len(out.x), ceil_div(len(out.x), block_tokens)
    normed = torch.empty_like(out.values, dtype=traits.dtype)
    sums = out.values.new_empty(tokens, traits.streams, traits.down_tiles * TILE_ROWS)
    down, up = (formats.describe(weight)[1] for weight in (layer.down, layer.up))
    _kernel(gpu, "hyper_down", traits, READER=traits.down.name, BLOCK_TOKENS=block_tokens).launch(
        (traits.down_tiles, traits.streams, token_blocks),
        THREADS,
        *(streams, tokens, layer.norm.weight, down, layer.inject, normed, sums),
    )
    _kernel(gpu, "hyper_up", traits, READER=traits.up.name, BLOCK_TOKENS=block_tokens).launch(
        (ceil_div(traits.hidden, TILE_ROWS) + traits.injects, token_blocks),
        traits.streams * WARP,
        *(sums, normed, tokens, up, out.x, out.gates),
    )


def _around_linear_layers(
    gpu: jit.Gpu, traits: HyperTraits, streams: jit.Argument, layer: HyperConnection, out: Mixed
) -> None:
    tokens, count, dtype = len(out.x), traits.streams, traits.dtype
    normed = out.x.new_empty(tokens, count * traits.hidden)
    sums = out.values.new_empty(tokens, count, count)
    _kernel(gpu, "hyper_norm", traits).launch(
        (tokens, count), THREADS, streams, layer.norm.weight, layer.inject, normed, sums
    )
    low_rank = functional.silu(project(normed, layer.down, scale=1 / count, dtype=dtype))
    logits = project(low_rank, layer.up, dtype=dtype)
    grid = tokens, ceil_div(traits.hidden, THREADS * _MIX_COLUMNS)
    _kernel(gpu, "hyper_mix", traits).launch(grid, THREADS, logits, normed, sums, out.x, out.gates)


@functools.cache
def _kernel(gpu: jit.Gpu, name: str, traits: HyperTraits, **constants: jit.Constant) -> jit.Kernel:
    return gpu.kernel(
        Path(__file__).with_name(f"{name}.cu"),
        ELEMENT=traits.dtype,
        STREAMS=traits.streams,
        HIDDEN=traits.hidden,
        RANK=traits.rank,
        INJECTS=traits.injects,
        EPSILON=float(traits.epsilon),
        **constants,
    )


def _linear(x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    return project(x.to(dtype), weight, dtype=dtype, out_dtype=torch.float32)


def _checked(gpu: jit.Gpu, traits: HyperTraits, layer: HyperConnection, tokens: int) -> jit.Gpu:
    """The self-check, with the layer's own weights."""

    def draw(inputs: selfcheck.Inputs, tokens: int) -> list[selfcheck.Comparison]:
        values, update = inputs.normal(tokens, traits.streams, traits.hidden), inputs.normal(tokens, traits.hidden)
        streams = Streams(values, update, inputs.factors(tokens, traits.streams))
        norm = Norm(layer.norm.weight.cpu(), traits.epsilon)
        expected = reference.mix_streams(
            Streams(streams.summed().cpu()),
            replace(layer, norm=norm),
            lambda x, weight: exact_matmul(x, weight).float(),
        )
        selfcheck.require_signal(expected.x, traits.dtype)
        pairs = zip(mix_streams(streams, layer, traits.dtype), expected, strict=True)
        return [selfcheck.Comparison(a, b, 2 * selfcheck.BF16) for a, b in pairs if a is not None and b is not None]

    def trial(gpu: jit.Gpu, inputs: selfcheck.Inputs) -> list[selfcheck.Comparison]:
        size = selfcheck.trial_size(tokens, lambda size: select(gpu, traits, size), 3, 131)
        return selfcheck.repeated(size, lambda: draw(inputs, size))

    def key(gpu: jit.Gpu) -> selfcheck.Key:
        plan = select(gpu, traits, tokens)
        return "hyper_down and hyper_up" if plan.block_tokens else "hyper_norm and hyper_mix", traits, plan

    return selfcheck.passing("hyper-connection", gpu, layer.norm.weight.device, key, trial)
