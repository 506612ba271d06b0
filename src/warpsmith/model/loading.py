"""Assembles a Decoder. Each weight is allocated once, where it will stay, and the checkpoint fills it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import torch
from torch import Tensor

from warpsmith import formats, jit, progress
from warpsmith.checkpoint import (
    Checkpoint,
    MixtureSpec,
    ModelSpec,
    RopeSpec,
    WeightName,
    Weights,
    pieces,
    put,
    weight_shapes,
)
from warpsmith.errors import ArgumentError, FileError
from warpsmith.formats import Weight
from warpsmith.model.arena import Arena
from warpsmith.model.decoder import Decoder, Layer
from warpsmith.model.memory import resident_dtype, weight_bytes
from warpsmith.model.packing import Packing, stored_formats
from warpsmith.ops.attention import Heads, Rope, SelfAttention
from warpsmith.ops.linear import Stack
from warpsmith.ops.moe import Activation, Experts, Mixture
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing
from warpsmith.ops.route.routing import MOST_EXPERTS, MOST_SLOTS


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, packing: Packing | torch.dtype, *, context: int | None = None
) -> Decoder:
    """With only a type for `packing`, what is stored packed stays so. `context` is by default the model's own."""
    spec = checkpoint.spec
    context = spec.context if context is None else context
    if context < 1:
        raise ArgumentError(f"context is {context}, but should be at least 1")
    if jit.gpu_for(device) is not None:
        _check_routing(spec)
    if isinstance(packing, torch.dtype):
        packing = Packing(packing, stored_formats(checkpoint))
    rope = _rope(spec.rope, context, device)
    shapes, size = weight_shapes(spec), weight_bytes(spec, packing.dtype, packing.resident)
    with progress.task("Loading weights", total=size) as advance:
        loader = _Loader(checkpoint.weights, shapes, packing, Arena(size, len(shapes), device), advance)
        embedding = loader.weight("embedding")
        layers = tuple(_layer(loader, spec, index, rope) for index in range(len(spec.layers)))
        final_norm = Norm(loader.vector("final_norm"), spec.norm_epsilon)
        head = embedding if spec.tied else loader.weight("head")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the temporaries of repacking
    return Decoder(spec, embedding, layers, final_norm, head, packing.dtype)


def _check_routing(spec: ModelSpec) -> None:
    """The decoder launches the kernels without the public functions' checks."""
    for layer in spec.layers:
        for mixture in layer.mixtures:
            if mixture.experts > MOST_EXPERTS or mixture.top_k > MOST_SLOTS:
                raise FileError(
                    f"the model routes each token to {mixture.top_k} of {mixture.experts} experts; "
                    f"on a GPU it should be at most {MOST_SLOTS} of at most {MOST_EXPERTS}, so use the CPU"
                )


@dataclass(frozen=True)
class _Loader:
    """Loads the weights of the model itself, or of one of its layers or mixtures."""

    weights: Weights
    shapes: dict[WeightName, tuple[int, ...]]
    packing: Packing
    arena: Arena
    advance: Callable[[float], None]
    layer: int | None = None
    mixture: int | None = None

    def vector(self, *roles: str) -> Tensor:
        """Gains or biases, end to end. They are never packed."""
        return cast("Tensor", self._joined(roles)[0])

    def weight(self, role: str) -> Weight:
        return self._joined([role])[0]

    def stack(self, *roles: str) -> Stack:
        """The rows of each of `roles` in turn: one weight, or as few as their formats allow."""
        parts = tuple(self._joined(run)[0] for run in self._runs(roles))
        return parts if len(parts) > 1 else parts[0]

    def side_by_side(self, *roles: str) -> list[Weight]:
        """A weight for each of `roles`. Those of one format are neighbours in memory, expert by expert."""
        return [view for run in self._runs(roles) for view in self._joined(run)[1]]

    def _name(self, role: str) -> WeightName:
        return WeightName(role, self.layer, self.mixture)

    def _format(self, role: str) -> str | None:
        return self.packing.resident.get(self._name(role))

    def _runs(self, roles: Sequence[str]) -> list[list[str]]:
        return [list(run) for _, run in itertools.groupby(roles, self._format)]

    def _joined(self, roles: Sequence[str]) -> tuple[Weight, list[Weight]]:
        """One weight with the rows of all `roles`, which have one format, and the view of each."""
        names, format = [self._name(role) for role in roles], self._format(roles[0])
        axis = 0 if self.mixture is None or roles[0] == "router" else 1  # after the experts
        edges = [0, *itertools.accumulate(self.shapes[name][axis] for name in names)]
        shape = list(self.shapes[names[0]])
        shape[axis] = edges[-1]
        dtype = resident_dtype(names[0], self.packing.dtype)
        whole = self.arena.packed(shape, format) if format else self.arena.plain(shape, dtype)
        views = [whole[(*[slice(None)] * axis, slice(*rows))] for rows in itertools.pairwise(edges)]
        for name, view in zip(names, views, strict=True):
            self._fill(name, view)
            self.advance(view.nbytes)
        return whole, views

    def _fill(self, name: WeightName, destination: Weight) -> None:
        format = self.packing.formats.get(name)
        if not self.packing.expanded or format is None or format == self.weights.format_of(name):
            self.weights.read_into(name, destination)
            return
        rounded = formats.empty(destination.shape, format, destination.device)  # to the values that a GPU would have
        self.weights.read_into(name, rounded)
        for index in pieces(destination.shape):
            put(destination[index], rounded[index])


def _layer(loader: _Loader, model: ModelSpec, index: int, rope: Rope) -> Layer:
    spec, mixtures = model.layers[index].attention, model.layers[index].mixtures
    load = replace(loader, layer=index)

    def norm(role: str) -> Norm:
        return Norm(load.vector(role), model.norm_epsilon)

    return Layer(
        attention_norm=norm("attention_norm"),
        qkv=load.stack("query", "key", "value"),
        qkv_bias=load.vector("query_bias", "key_bias", "value_bias") if spec.qkv_bias else None,
        attention=SelfAttention(
            Heads(spec.query_heads, spec.key_value_heads, spec.width),
            spec.scale,
            rope,
            query_norm=norm("query_norm") if spec.qk_norm else None,
            key_norm=norm("key_norm") if spec.qk_norm else None,
            clip=spec.clip,
            window=spec.window,
        ),
        output=load.weight("output"),
        output_bias=load.vector("output_bias") if spec.output_bias else None,
        feed_forward_norm=norm("feed_forward_norm"),
        mixtures=tuple(
            _mixture(replace(load, mixture=place), mixture, Activation(model.activation))
            for place, mixture in enumerate(mixtures)
        ),
        residual_scale=model.residual_scale,
        dtype=loader.packing.dtype,
    )


def _mixture(load: _Loader, spec: MixtureSpec, activation: Activation) -> Mixture:
    gate, up = load.side_by_side("gate", "up")
    biases = [load.vector(role) for role in ("gate_bias", "up_bias", "down_bias")] if spec.bias else []
    experts = Experts(gate, up, load.weight("down"), activation, *biases)
    if spec.scoring is None:
        return Mixture(experts, None, None)
    return Mixture(experts, load.weight("router"), Routing(spec.top_k, spec.scoring, spec.renormalize))


def _rope(spec: RopeSpec, context: int, device: torch.device) -> Rope:
    """The angles are FP32 products, as in training, and are made on the host so that every device agrees."""
    frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device="cpu")
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device="cpu"), frequencies)
    table = torch.stack((angles.cos(), angles.sin()), dim=-1).mul_(spec.amplitude)
    return Rope(table.to(device), spec.interleaved)
