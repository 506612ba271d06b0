"""The tuning cases that decoding a model needs."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith import jit
from warpsmith.checkpoint import WeightName, open_checkpoint
from warpsmith.engine.config import MAX_SEQUENCES
from warpsmith.formats import Quantized, Weight
from warpsmith.jit.devices import standing_in
from warpsmith.model import Decoder, choose_packing, load_decoder
from warpsmith.model.decoder import Layer
from warpsmith.ops import attention
from warpsmith.ops.linear import Stack
from warpsmith.ops.moe import MoeLayer, shared_expert
from warpsmith.optimizer.autotune import cases
from warpsmith.optimizer.autotune.cases import Linear, Model, Moe, TuningCase
from warpsmith.optimizer.autotune.cases.base import META

_KEYS = (256, 4096)  # a short context and a long one
_PLAIN_FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def cases_of(subject: Model, source: str | os.PathLike[str], gpu: jit.Gpu) -> Iterator[TuningCase]:
    """The model's cases. A token count over the largest decode batch stands for a prefill."""
    decoder = _hollow_decoder(source, gpu, subject.quantize)
    for tokens in subject.tokens:
        for layer in decoder.layers:
            yield _linear(layer.qkv, tokens)
            if layer.low_rank_query:
                yield _linear(layer.low_rank_query.up, tokens)
            yield from _attention(layer, tokens, subject)
            yield _linear(layer.output, tokens, norm=False)
            yield from _feed_forward(layer, tokens, gpu)
        yield _linear(decoder.head, tokens if tokens <= MAX_SEQUENCES else 1)


def _linear(stack: Stack, tokens: int, *, norm: bool = True) -> Linear:
    parts = stack if isinstance(stack, tuple) else (stack,)
    rows = tuple(part.shape[0] for part in parts)
    return Linear(rows=rows, width=parts[0].shape[1], format=_formats(*parts), norm=norm, tokens=(tokens,))


def _attention(layer: Layer, tokens: int, subject: Model) -> Iterator[TuningCase]:
    """A recurrent layer has no tiles to choose."""
    own, contexts = layer.attention, _KEYS if tokens <= MAX_SEQUENCES else ()
    fields: dict[str, Any] = {"kv_cache": subject.kv_cache, "tokens": (tokens,)}
    if isinstance(own, attention.SelfAttention):
        fields |= {"heads": own.heads.query, "kv_heads": own.heads.key_value, "width": own.heads.width}
        yield from (cases.DecodeAttention(**fields, keys=keys) for keys in contexts)
        if not contexts:
            yield cases.Attention(**fields, paged=True)
    elif isinstance(own, attention.LatentAttention):
        fields |= {"heads": own.heads, "rank": own.rank, "rotated": own.rope.rotated}
        yield from (cases.LatentAttention(**fields, keys=keys) for keys in contexts)


def _feed_forward(layer: Layer, tokens: int, gpu: jit.Gpu) -> Iterator[TuningCase]:
    first, last = layer.mixtures[0], layer.mixtures[-1]
    if layer.joins_shared and first.router is not None and (joined := shared_expert.join(gpu, first, last, tokens)):
        yield _linear((first.router, *joined.gate), tokens)
        yield _moe(first, tokens, shared=last.experts.down.shape[2], shared_format=_formats(*last.experts[:3]))
        return
    for mixture in layer.mixtures:
        if mixture.router is not None and (tokens > 1 or layer.folded_router is None):
            yield _linear(mixture.router, tokens)
        yield _moe(mixture, tokens)


def _moe(mixture: MoeLayer, tokens: int, **fields: Any) -> Moe:
    fields |= dict(zip(("experts", "hidden", "inner"), mixture.experts.down.shape, strict=True))
    top_k = mixture.routing.top_k if mixture.routing else 1
    return Moe(top_k=top_k, format=_formats(*mixture.experts[:3]), norm=True, tokens=(tokens,), **fields)


def _formats(*weights: Weight) -> tuple[str, ...]:
    return tuple(weight.format if isinstance(weight, Quantized) else _PLAIN_FORMATS[weight.dtype] for weight in weights)


def _hollow_decoder(source: str | os.PathLike[str], gpu: jit.Gpu, quantize: str | None) -> Decoder:
    """With the shapes and formats that the engine would have on `gpu`, and no values."""
    checkpoint, hollow = open_checkpoint(source), _NoWeights()
    with standing_in(gpu, META), hollow:
        packing = choose_packing(checkpoint, META, quantize)
        return load_decoder(replace(checkpoint, weights=hollow), META, packing, context=1)


class _NoWeights(TorchFunctionMode):
    def format_of(self, name: WeightName) -> None:
        return None

    def read_into(self, name: WeightName, destination: Weight) -> None:
        pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The loader asks for the value of a weight that is one number, and takes routers to the host to fold them."""
        if func in (torch.Tensor.item, torch.Tensor.cpu) and args[0].is_meta:
            return 1.0 if func is torch.Tensor.item else args[0]
        return func(*args, **(kwargs or {}))
