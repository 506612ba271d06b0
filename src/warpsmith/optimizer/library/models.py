"""The exercises that a model comes to."""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warpsmith.checkpoint import WeightName, open_checkpoint
from warpsmith.engine.runner import BUCKETS
from warpsmith.formats import Quantized, Weight
from warpsmith.model import Decoder, choose_packing, load_decoder
from warpsmith.ops import attention
from warpsmith.ops.linear import Stack
from warpsmith.optimizer.library.exercises import (
    Attention,
    DecodeAttention,
    Exercise,
    LatentAttention,
    Linear,
    Model,
    Moe,
)
from warpsmith.optimizer.library.exercises.attention import KvCache
from warpsmith.optimizer.library.exercises.base import META

_KEYS = (256, 4096)  # a short context and a long one
_PLAIN_FORMATS = {torch.bfloat16: "BF16", torch.float16: "F16"}


def exercises_of(subject: Model, source: str | os.PathLike[str], device: torch.device) -> Iterator[Exercise]:
    """More tokens than the largest batch are a prompt's."""
    decoder, tokens = _hollow_decoder(source, device, subject.quantize), subject.tokens
    batches = tuple(count for count in tokens if count <= BUCKETS[-1])
    prompts = tuple(count for count in tokens if count > BUCKETS[-1])

    def linear(stack: Stack, *, norm: bool, tokens: tuple[int, ...] = tokens) -> Linear:
        parts = stack if isinstance(stack, tuple) else (stack,)
        rows, format = tuple(part.shape[0] for part in parts), tuple(map(_format_of, parts))
        return Linear(rows=rows, width=parts[0].shape[1], format=format, norm=norm, tokens=tokens)

    for layer in decoder.layers:
        yield linear(layer.qkv, norm=True)
        if layer.low_rank_query:
            yield linear(layer.low_rank_query.up, norm=True)
        yield from _of_attention(layer.attention, subject.kv_cache, batches, prompts)
        yield linear(layer.output, norm=False)
        for mixture in layer.mixtures:
            if mixture.router is not None:
                yield linear(mixture.router, norm=True)
            experts, hidden, inner = mixture.experts.down.shape
            top_k, format = mixture.routing.top_k if mixture.routing else 1, tuple(map(_format_of, mixture.experts[:3]))
            yield Moe(experts=experts, top_k=top_k, hidden=hidden, inner=inner, format=format, norm=True, tokens=tokens)
    yield linear(decoder.head, norm=True, tokens=batches or (1,))


def _of_attention(
    layer: object, kv_cache: KvCache, batches: tuple[int, ...], prompts: tuple[int, ...]
) -> Iterator[Exercise]:
    """A recurrent layer has no tiles to choose."""
    decoding: list[dict[str, Any]] = [
        {"kv_cache": kv_cache, "keys": keys, "tokens": batches} for keys in _KEYS if batches
    ]
    if isinstance(layer, attention.SelfAttention):
        sizes: dict[str, Any] = {
            "heads": layer.heads.query,
            "kv_heads": layer.heads.key_value,
            "width": layer.heads.width,
        }
        yield from (DecodeAttention(**sizes, **step) for step in decoding)
        yield from (Attention(**sizes, kv_cache=kv_cache, paged=True, tokens=(count,)) for count in prompts)
    elif isinstance(layer, attention.LatentAttention):
        sizes = {"heads": layer.heads, "rank": layer.rank, "rotated": layer.rope.rotated}
        yield from (LatentAttention(**sizes, **step) for step in decoding)


def _format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, Quantized) else _PLAIN_FORMATS[weight.dtype]


def _hollow_decoder(source: str | os.PathLike[str], device: torch.device, quantize: str | None) -> Decoder:
    """With the shapes and formats that the engine would have on `device`, and no values."""
    checkpoint = open_checkpoint(source)
    packing, hollow = choose_packing(checkpoint, device, quantize), _NoWeights()
    with hollow:
        return load_decoder(replace(checkpoint, weights=hollow), META, packing, context=1)


class _NoWeights(TorchFunctionMode):
    def format_of(self, name: WeightName) -> None:
        return None

    def read_into(self, name: WeightName, destination: Weight) -> None:
        pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The loader asks for the value of a weight that is one number."""
        return 1.0 if func is torch.Tensor.item and args[0].is_meta else func(*args, **(kwargs or {}))
