"""The tuning cases that decoding a model needs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith import jit
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.formats import Quantized, Weight
from warpsmith.jit.devices import standing_in
from warpsmith.model import Decoder, blocks, load_decoder, plan_load
from warpsmith.model.decoder import Layer
from warpsmith.model.fusion import FoldedLayer
from warpsmith.ops.linear import Stack
from warpsmith.ops.moe import MoeLayer, plan_of
from warpsmith.ops.moe.select import Kind
from warpsmith.optimizer.autotune import cases
from warpsmith.optimizer.autotune.cases import Linear, Model, Moe, TuningCase
from warpsmith.optimizer.autotune.cases.base import META

_KEYS = (256, 4096)  # a short context and a long one
_PLAIN_FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def cases_of(subject: Model, source: str | os.PathLike[str], gpu: jit.Gpu) -> Iterator[TuningCase]:
    """The model's cases. A token count over the largest decode batch stands for a prefill."""
    decoder = _hollow_decoder(source, gpu, subject.quantize)
    norm = decoder.spec.layers[0].hyper is None
    for tokens in subject.tokens:
        for layer in decoder.layers:
            mixer = layer.mixer.body
            yield _linear(mixer.qkv, tokens, norm=norm)
            if isinstance(mixer, blocks.Mla) and mixer.query_up:
                yield _linear(mixer.query_up.weight, tokens)
            yield from _attention(mixer, tokens, subject)
            yield _linear(mixer.output, tokens, norm=False)
            yield from _feed_forward(layer, tokens, gpu, norm)
        yield _linear(decoder.head, tokens if tokens <= MAX_SEQUENCES else 1, norm=norm)


def _linear(stack: Stack, tokens: int, *, norm: bool = True) -> Linear:
    parts = stack if isinstance(stack, tuple) else (stack,)
    rows = tuple(part.shape[0] for part in parts)
    return Linear(rows=rows, width=parts[0].shape[1], format=_formats(*parts), norm=norm, tokens=(tokens,))


def _attention(mixer: blocks.Mixer, tokens: int, subject: Model) -> Iterator[TuningCase]:
    """A recurrent layer has no tiles to choose."""
    contexts = _KEYS if tokens <= MAX_SEQUENCES else ()
    fields: dict[str, Any] = {"kv_cache": subject.kv_cache, "tokens": (tokens,)}
    if isinstance(mixer, blocks.Attention):
        heads = mixer.attention.heads
        fields |= {"heads": heads.query, "kv_heads": heads.key_value, "width": heads.head_dim}
        if not isinstance(mixer, blocks.SparseAttention):
            yield from (cases.DecodeAttention(**fields, keys=keys) for keys in contexts)
        if not contexts:
            yield cases.Attention(**fields, paged=True)
    elif isinstance(mixer, blocks.Mla):
        mla = mixer.attention
        fields |= {"heads": mla.heads, "rank": mla.kv_lora_rank, "rotated": mla.rope.dim}
        yield from (cases.LatentAttention(**fields, keys=keys) for keys in contexts)


def _feed_forward(layer: Layer, tokens: int, gpu: jit.Gpu, norm: bool) -> Iterator[TuningCase]:
    ffn = layer.ffn.body
    assert isinstance(ffn, blocks.Mlp | blocks.Moe)
    routed, shared = (ffn.layer, None) if isinstance(ffn, blocks.Mlp) else (ffn.routed, ffn.shared)
    joinable = shared if isinstance(ffn, blocks.Moe) and not ffn.branch_norms else None
    if joinable and (plan := plan_of(gpu, routed, tokens, ffn.dtype, joinable)).fuses_shared:
        yield _linear(_routers(routed, joinable), tokens, norm=norm and plan.fuses_norm)
        width, formats = joinable.experts.down.shape[2], _formats(*joinable.experts[:3])
        yield _moe(routed, tokens, norm=norm, shared=width, shared_format=formats)
        return
    for branch in (routed, shared) if shared else (routed,):
        plan, (gate, up, down, *_) = plan_of(gpu, branch, tokens, ffn.dtype), branch.experts
        if plan.kind is Kind.STACKED:
            yield _linear((gate[0], up[0], *_routers(branch)), tokens, norm=norm)
            yield _linear(down[0], tokens, norm=False)
            continue
        if branch.router is not None and (tokens > 1 or not isinstance(layer, FoldedLayer)):
            yield _linear(branch.router, tokens, norm=(norm and plan.fuses_norm) or branch.router_norm is not None)
        yield _moe(branch, tokens, norm=norm)


def _routers(*branches: MoeLayer) -> tuple[Weight, ...]:
    return tuple(branch.router for branch in branches if branch.router is not None)


def _moe(branch: MoeLayer, tokens: int, **fields: Any) -> Moe:
    fields |= dict(zip(("experts", "hidden", "inner"), branch.experts.down.shape, strict=True))
    top_k = branch.routing.top_k if branch.routing else 1
    return Moe(top_k=top_k, format=_formats(*branch.experts[:3]), tokens=(tokens,), **fields)


def _formats(*weights: Weight) -> tuple[str, ...]:
    return tuple(weight.format if isinstance(weight, Quantized) else _PLAIN_FORMATS[weight.dtype] for weight in weights)


def _hollow_decoder(source: str | os.PathLike[str], gpu: jit.Gpu, quantize: str | None) -> Decoder:
    """With the shapes and formats that the engine would have on `gpu`, and no values."""
    checkpoint, hollow = open_checkpoint(source), _NoWeights()
    with standing_in(gpu, META), hollow:
        plan = plan_load(checkpoint, META, quantize)
        return load_decoder(replace(plan, sources=dict.fromkeys(plan.sources, hollow)), META, context=1)


class _NoWeights(TorchFunctionMode):
    format = None

    def read_into(self, destination: Weight) -> None:
        pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The loader asks for the value of a weight that is one number, and takes routers to the host to fold them."""
        if func in (torch.Tensor.item, torch.Tensor.cpu) and args[0].is_meta:
            return 1.0 if func is torch.Tensor.item else args[0]
        return func(*args, **(kwargs or {}))
