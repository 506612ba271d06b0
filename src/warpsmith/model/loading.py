"""Assembles a Decoder from a ModelSpec."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit, progress
from warpsmith.checkpoint import (
    AttentionSpec,
    Checkpoint,
    DeltaSpec,
    LatentSpec,
    MixtureSpec,
    ModelSpec,
    RopeSpec,
    weight_shapes,
)
from warpsmith.checkpoint.storage import DELTA_RATES, DELTA_ROWS
from warpsmith.errors import ArgumentError
from warpsmith.formats import ELEMENTS
from warpsmith.model.arena import Arena
from warpsmith.model.decoder import Decoder, Layer, LowRankQuery, Sandwich
from warpsmith.model.folding import Fold, folds
from warpsmith.model.kv_scales import with_kv_scales
from warpsmith.model.limits import check_for_kernels
from warpsmith.model.loader import Loader
from warpsmith.model.memory import delta_heads, weight_bytes
from warpsmith.model.offload import Offload, Split
from warpsmith.model.packing import Packing, stored_formats
from warpsmith.ops.attention import Heads, LatentAttention, Rope, SelfAttention
from warpsmith.ops.delta import GatedDelta
from warpsmith.ops.linear import Stack
from warpsmith.ops.moe import Activation, Experts, MoeLayer
from warpsmith.ops.route import Routing


def load_decoder(
    checkpoint: Checkpoint,
    device: torch.device,
    packing: Packing | torch.dtype,
    *,
    context: int | None = None,
    cache_dtype: torch.dtype | None = None,
    split: Split | None = None,
) -> Decoder:
    """With only a type for `packing`, what is stored packed stays so. The next two are by default the model's own.

    With a `split`, some experts stay on the host.
    """
    spec = checkpoint.spec
    context = spec.context if context is None else context
    if context < 1:
        raise ArgumentError(f"context is {context}, but should be at least 1")
    if isinstance(packing, torch.dtype):
        packing = Packing(packing, stored_formats(checkpoint))
    cache_dtype = cache_dtype or packing.dtype
    if has_kernels := jit.gpu_for(device) is not None:
        check_for_kernels(spec, cache_dtype)
    rope = _rope(spec.rope, context, device)
    ropes = _Ropes(rope, _rope(spec.window_rope, context, device) if spec.window_rope else rope)
    shapes, size = weight_shapes(spec), weight_bytes(spec, packing.dtype, packing.resident)
    folded = folds(spec, packing.dtype) if has_kernels and packing.dtype in ELEMENTS else {}
    room = size + sum(own.nbytes for own in folded.values()) - (split.replaced_bytes if split else 0)
    with progress.task("Loading weights", total=size) as advance:
        arena = Arena(room, len(shapes) + len(folded), device)
        loader = Loader(checkpoint.weights, shapes, packing, arena, advance, Offload(split, device) if split else None)
        embedding = loader.weight("embedding")
        layers = tuple(_layer(loader, spec, index, ropes, folded.get(index)) for index in range(len(spec.layers)))
        if cache_dtype.itemsize == 1:
            layers = tuple(map(with_kv_scales, layers))
        final_norm = loader.norm("final_norm", spec.norm_epsilon)
        head = embedding if spec.tied else loader.weight("head")
    if device.type == "cuda":
        torch.cuda.empty_cache()  # the temporaries of repacking
    return Decoder(spec, embedding, layers, final_norm, head, packing.dtype, cache_dtype)


class _Ropes(NamedTuple):
    full: Rope
    windowed: Rope


class _Mixer(NamedTuple):
    """The fields of a Layer that depend on its kind of attention."""

    qkv: Stack
    attention: SelfAttention | LatentAttention | GatedDelta
    qkv_bias: Tensor | None = None
    output_bias: Tensor | None = None
    low_rank_query: LowRankQuery | None = None


def _layer(loader: Loader, model: ModelSpec, index: int, ropes: _Ropes, fold: Fold | None) -> Layer:
    spec, load, epsilon = model.layers[index], replace(loader, layer=index), model.norm_epsilon
    attention_norm = load.norm("attention_norm", epsilon)
    match spec.attention:
        case AttentionSpec(window=window):
            mixer = _self_attention(load, spec.attention, ropes.windowed if window else ropes.full, epsilon)
        case LatentSpec():
            mixer = _latent_attention(load, spec.attention, ropes.full)
        case DeltaSpec():
            mixer = _gated_delta(load, spec.attention, epsilon)
    output = load.weight("output")

    each = [replace(load, mixture=place) for place in range(len(spec.mixtures))]
    if spec.sandwiched:
        norms = tuple(own.norm("before_norm", epsilon) for own in each)
        sandwich = Sandwich(
            load.norm("after_attention_norm", epsilon),
            tuple(own.norm("after_norm", epsilon) for own in each),
            load.norm("after_feed_forward_norm", epsilon),
            load.number("stream_scale"),
        )
    else:
        norms, sandwich = (load.norm("feed_forward_norm", epsilon),) * len(each), None
    layer = Layer(
        attention_norm=attention_norm,
        **mixer._asdict(),
        output=output,
        mixture_norms=norms,
        mixtures=tuple(
            _mixture(own, mixture, model, spec.sandwiched) for own, mixture in zip(each, spec.mixtures, strict=True)
        ),
        sandwich=sandwich,
        residual_scale=model.residual_scale,
        dtype=loader.packing.dtype,
        joins_shared=len(each) == 2 and not spec.sandwiched and jit.gpu_for(output.device) is not None,
    )
    if fold is None:
        return layer
    folded, router = fold.place(load.arena), layer.mixtures[0].router
    assert router is not None
    folded.fill(router, norms[0].weight, output, model.residual_scale)
    return replace(layer, folded_router=folded)


def _self_attention(load: Loader, spec: AttentionSpec, rope: Rope, epsilon: float) -> _Mixer:
    roles = ("query", "key") if spec.keys_as_values else ("query", "key", "value")
    return _Mixer(
        load.stack(*roles),
        SelfAttention(
            Heads(spec.query_heads, spec.key_value_heads, spec.width, spec.gated, spec.keys_as_values),
            spec.scale,
            rope,
            query_norm=load.norm("query_norm", epsilon) if spec.qk_norm else None,
            key_norm=load.norm("key_norm", epsilon) if spec.qk_norm else None,
            clip=spec.clip,
            window=spec.window,
            sinks=load.vector("sinks") if spec.sinks else None,
            value_epsilon=epsilon if spec.value_norm else None,
        ),
        qkv_bias=load.vector(*(f"{role}_bias" for role in roles)) if spec.qkv_bias else None,
        output_bias=load.vector("output_bias") if spec.output_bias else None,
    )


def _latent_attention(load: Loader, spec: LatentSpec, rope: Rope) -> _Mixer:
    qkv, epsilon = load.stack("query_down" if spec.query_rank else "query", "latent"), spec.norm_epsilon
    ups = load.vector("key_up"), load.vector("value_up")
    mixer = _Mixer(qkv, LatentAttention(spec.scale, rope, load.norm("latent_norm", epsilon), *ups))
    if spec.query_rank:
        low_rank = LowRankQuery(load.norm("query_down_norm", epsilon), load.weight("query_up"))
        mixer = mixer._replace(low_rank_query=low_rank)
    if not spec.bias:
        return mixer
    if spec.query_rank:
        bias = load.vector("query_down_bias", "latent_bias")
    else:  # a query that is projected in one step has none
        bias = torch.nn.functional.pad(load.vector("latent_bias"), (spec.heads * (spec.plain_width + rope.rotated), 0))
    return mixer._replace(qkv_bias=bias, output_bias=load.vector("output_bias"))


def _gated_delta(load: Loader, spec: DeltaSpec, epsilon: float) -> _Mixer:
    qkv = load.stack(*DELTA_ROWS, *DELTA_RATES)
    tables = load.vector("convolution"), load.vector("decay_rate"), load.vector("decay_offset")
    return _Mixer(qkv, GatedDelta(delta_heads(spec), *tables, load.norm("delta_norm", epsilon)))


def _mixture(load: Loader, spec: MixtureSpec, model: ModelSpec, sandwiched: bool) -> MoeLayer:
    gate, up, down, table = load.experts()
    biases = [load.vector(role) for role in ("gate_bias", "up_bias", "down_bias")] if spec.bias else []
    experts = Experts(gate, up, down, Activation(model.activation), *biases)
    if spec.scoring is None:
        return MoeLayer(experts)
    routing = Routing(
        spec.top_k,
        spec.scoring,
        spec.renormalize,
        load.vector("selection_offset") if spec.selection_bias else None,
        spec.groups,
        spec.top_groups,
        spec.group_score,
        spec.scale,
        load.vector("expert_scales") if sandwiched else None,
    )
    router_norm = load.norm("router_norm", model.norm_epsilon) if sandwiched else None
    if router_norm:
        router_norm.weight.mul_(model.hidden**-0.5)
    router_bias = load.vector("router_bias") if spec.router_bias else None
    return MoeLayer(experts, load.weight("router"), routing, table, router_bias, router_norm)


def _rope(spec: RopeSpec, context: int, device: torch.device) -> Rope:
    """The angles are FP32 products, as in training, and are made on the host so that every device agrees."""
    frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device="cpu")
    angles = torch.outer(torch.arange(context, dtype=torch.float32, device="cpu"), frequencies)
    table = torch.stack((angles.cos(), angles.sin()), dim=-1).mul_(spec.amplitude)
    return Rope(table.to(device), spec.interleaved)
