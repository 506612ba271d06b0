"""Assembles a Decoder. Each weight is allocated once, where it will stay, and the checkpoint fills it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from warpsmith import progress
from warpsmith.checkpoint import (
    Checkpoint,
    MixtureSpec,
    ModelSpec,
    RopeSpec,
    WeightName,
    Weights,
    weight_shapes,
)
from warpsmith.errors import ArgumentError
from warpsmith.model.decoder import Decoder, Layer
from warpsmith.model.memory import resident_dtype, weight_bytes
from warpsmith.ops.attention import Heads, Rope, SelfAttention
from warpsmith.ops.moe import Activation, Experts, Mixture
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, *, context: int | None = None
) -> Decoder:
    """`context` is the longest sequence that the decoder will see; by default the model's own."""
    spec = checkpoint.spec
    context = spec.context if context is None else context
    if context < 1:
        raise ArgumentError(f"context is {context}, but should be at least 1")
    rope = _rope(spec.rope, context, device)
    with progress.task("Loading weights", total=weight_bytes(spec, dtype)) as advance:
        loader = _Loader(checkpoint.weights, weight_shapes(spec), device, dtype, advance)
        embedding = loader.stack("embedding")
        layers = tuple(_layer(loader, spec, index, rope) for index in range(len(spec.layers)))
        final_norm = Norm(loader.stack("final_norm"), spec.norm_epsilon)
        head = embedding if spec.tied else loader.stack("head")
    return Decoder(spec, embedding, layers, final_norm, head, dtype)


@dataclass(frozen=True)
class _Loader:
    weights: Weights
    shapes: dict[WeightName, tuple[int, ...]]
    device: torch.device
    dtype: torch.dtype
    advance: Callable[[float], None]

    def stack(self, *roles: str, layer: int | None = None, mixture: int | None = None) -> Tensor:
        """One tensor that holds the rows of each of `roles` in turn; in a mixture, for each expert."""
        names = [WeightName(role, layer, mixture) for role in roles]
        axis = 0 if mixture is None else 1
        rows = [self.shapes[name][axis] for name in names]
        shape = list(self.shapes[names[0]])
        shape[axis] = sum(rows)
        stacked = torch.empty(shape, dtype=resident_dtype(names[0], self.dtype), device=self.device)
        for name, destination in zip(names, stacked.split_with_sizes(rows, axis), strict=True):
            self.weights.read_into(name, destination)
            self.advance(destination.nbytes)
        return stacked


def _layer(loader: _Loader, model: ModelSpec, index: int, rope: Rope) -> Layer:
    spec, mixtures = model.layers[index].attention, model.layers[index].mixtures
    load = partial(loader.stack, layer=index)

    def norm(role: str) -> Norm:
        return Norm(load(role), model.norm_epsilon)

    return Layer(
        attention_norm=norm("attention_norm"),
        qkv=load("query", "key", "value"),
        qkv_bias=load("query_bias", "key_bias", "value_bias") if spec.qkv_bias else None,
        attention=SelfAttention(
            Heads(spec.query_heads, spec.key_value_heads, spec.width),
            spec.scale,
            rope,
            query_norm=norm("query_norm") if spec.qk_norm else None,
            key_norm=norm("key_norm") if spec.qk_norm else None,
            clip=spec.clip,
            window=spec.window,
        ),
        output=load("output"),
        output_bias=load("output_bias") if spec.output_bias else None,
        feed_forward_norm=norm("feed_forward_norm"),
        mixtures=tuple(
            _mixture(partial(load, mixture=place), mixture, Activation(model.activation))
            for place, mixture in enumerate(mixtures)
        ),
        residual_scale=model.residual_scale,
        dtype=loader.dtype,
    )


def _mixture(load: Callable[..., Tensor], spec: MixtureSpec, activation: Activation) -> Mixture:
    gate, up = load("gate", "up").chunk(2, dim=1)
    biases = [load(role) for role in ("gate_bias", "up_bias", "down_bias")] if spec.bias else []
    experts = Experts(gate, up, load("down"), activation, *biases)
    if spec.scoring is None:
        return Mixture(experts, None, None)
    return Mixture(experts, load("router"), Routing(spec.top_k, spec.scoring, spec.renormalize))


def _rope(spec: RopeSpec, context: int, device: torch.device) -> Rope:
    """The angles are FP32 products, as in training, and are made on the host so that every device agrees."""
    frequencies = torch.tensor(spec.frequencies, dtype=torch.float32)
    angles = torch.outer(torch.arange(context, dtype=torch.float32), frequencies)
    table = torch.stack((angles.cos(), angles.sin()), dim=-1).mul_(spec.amplitude)
    return Rope(table.to(device), spec.interleaved)
