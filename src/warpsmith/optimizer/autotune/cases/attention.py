"""Attention: as `ws.attention` runs it, and as the engine's decode step does."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import ceil_div
from warpsmith.measure import Work
from warpsmith.ops import attention
from warpsmith.ops.attention import Heads, Rope, SelfAttention, api, dispatch, forward, mla
from warpsmith.ops.attention.params import FP8, AttentionParams
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.optimizer.autotune.cases import base
from warpsmith.optimizer.autotune.cases.base import RandomInputs, Size, TuningCase

KvCache = Literal["auto", "fp8"]

_DTYPE = torch.bfloat16
_MIN_CONTEXT = 8192  # an engine's grid is made for its whole context, however short the sequences are
_SHARPNESS = 3.0  # of the scores, so that a few keys decide each output and it does not average away


class _OverCache(TuningCase):
    heads: Size
    kv_cache: KvCache = "auto"

    @property
    def _stored(self) -> torch.dtype:
        return FP8 if self.kv_cache == "fp8" else _DTYPE

    def _cache(self, source: RandomInputs, *shape: int) -> Tensor:
        return source.normal(*shape, dtype=_DTYPE).to(self._stored)


class _OfGroups(_OverCache):
    kv_heads: Size
    width: Size

    @model_validator(mode="after")
    def _has_whole_groups(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError("its heads should be a multiple of its kv_heads")
        base.check_width("width", self.width, "BF16")
        return self

    @property
    def _scale(self) -> float:
        return _SHARPNESS / math.sqrt(self.width)

    def _bytes(self, keys: int) -> int:
        return 2 * keys * self.kv_heads * self.width * self._stored.itemsize


class Attention(_OfGroups):
    """Causal: each sequence has `tokens` new queries after so many `keys`."""

    kind: Literal["attention"] = "attention"
    sequences: Size = 1
    keys: Annotated[int, Field(ge=0, le=1 << 20)] = 0
    paged: bool = False

    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        length, steps = self.keys + tokens, self._steps(tokens)
        pages, slots = (ceil_div(length, PAGE_TOKENS), PAGE_TOKENS) if self.paged else (1, length)
        q = source.normal(steps, self.sequences, self.heads, tokens, self.width, dtype=_DTYPE)
        k, v = (self._cache(source, steps, self.sequences * pages, self.kv_heads, slots, self.width) for _ in "kv")
        table = source.shuffled(self.sequences * pages).view(self.sequences, pages)
        return [q, k, v, table if self.paged else None, table.new_full((self.sequences,), length)]

    def run(self, *inputs: Any) -> list[Tensor]:
        *stacks, table, lengths = inputs
        options = {"causal": True, "scale": self._scale, "page_table": table, "kv_lengths": lengths}
        return [api.attention(q, k, v, **options) for q, k, v in zip(*stacks, strict=True)]

    def exact(self, *inputs: Any) -> list[Tensor]:
        *stacks, table, lengths = inputs
        steps = zip(*stacks, strict=True)
        return [
            _reference(AttentionParams(q, k, v, self._scale, True, kv_lengths=lengths, page_table=table))
            for q, k, v in steps
        ]

    def work(self, tokens: int) -> Work:
        calls = self._steps(tokens) * self.sequences
        read = tokens * self.heads * self.width * _DTYPE.itemsize + self._bytes(self.keys + tokens)
        scores = self.heads * (tokens * self.keys + tokens * (tokens + 1) // 2)
        return base.work_of(calls * read, calls * 2 * scores * self.width, _DTYPE)

    def _steps(self, tokens: int) -> int:
        return base.steps_of(tokens * self.sequences * self._bytes(self.keys + tokens))  # each query reads the cache


class DecodeAttention(_OfGroups):
    """Each of `tokens` is the next of its own sequence, which then has so many `keys`."""

    kind: Literal["decode_attention"] = "decode_attention"
    keys: Size = 1024

    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        steps, (table, pages) = base.steps_of(self._bytes(tokens * self.keys)), _page_table(source, tokens, self.keys)
        qkv = source.normal(steps, tokens, (self.heads + 2 * self.kv_heads) * self.width, dtype=_DTYPE)
        keys, values = (self._cache(source, steps, pages, self.kv_heads, PAGE_TOKENS, self.width) for _ in "kv")
        angles = source.normal(table.shape[1] * PAGE_TOKENS, self.width // 2)
        rope = torch.stack((angles.cos(), angles.sin()), 2)
        return [qkv, keys, values, rope, table.new_full((tokens,), self.keys - 1), table]

    def run(self, *inputs: Any) -> list[Tensor]:
        return self._each_step(attention.attend, *inputs)

    def exact(self, *inputs: Any) -> list[Tensor]:
        return self._each_step(functools.partial(forward.attend_on, None), *inputs)

    def work(self, tokens: int) -> Work:
        keys = base.steps_of(self._bytes(tokens * self.keys)) * tokens * self.keys
        return base.work_of(self._bytes(keys), 2 * keys * self.heads * self.width, _DTYPE)

    def _each_step(self, attend: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        *stacks, rope, positions, table = inputs
        layer = SelfAttention(Heads(self.heads, self.kv_heads, self.width), self._scale, Rope(rope))
        return [attend(qkv, layer, k, v, ForwardBatch(positions, table)) for qkv, k, v in zip(*stacks, strict=True)]


class LatentAttention(_OverCache):
    """The same over latents, with the projections absorbed, as `ws.mla_decode` and the engine launch it."""

    kind: Literal["latent_attention"] = "latent_attention"
    rank: Size = 512
    rotated: Size = 64
    keys: Size = 1024

    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        attention.check_latent_dims(self.rank, self.rotated, self._stored)
        steps, (table, pages) = base.steps_of(self._bytes(tokens)), _page_table(source, tokens, self.keys)
        q = source.normal(steps, tokens, self.heads, self.rank + self.rotated, dtype=_DTYPE)
        cache = self._cache(source, steps, pages, PAGE_TOKENS, self.rank + self.rotated)
        return [q, cache, table, table.new_full((tokens,), self.keys)]

    def run(self, *inputs: Any) -> list[Tensor]:
        gpu = jit.gpu_for(inputs[0].device)
        return [dispatch.run(gpu, params)[0] for params in self._calls(*inputs)]

    def exact(self, *inputs: Any) -> list[Tensor]:
        return list(map(_reference, self._calls(*inputs)))

    def work(self, tokens: int) -> Work:
        steps, columns = base.steps_of(self._bytes(tokens)), 2 * self.rank + self.rotated
        return base.work_of(steps * self._bytes(tokens), steps * tokens * self.keys * self.heads * columns, _DTYPE)

    def _calls(self, q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> list[AttentionParams]:
        scale, steps = _SHARPNESS / math.sqrt(q.shape[-1]), zip(q, cache, strict=True)
        return [
            AttentionParams(
                q[:, :, None], *mla.as_kv(cache, self.rank), scale, kv_lengths=lengths, page_table=table, latent=True
            )
            for q, cache in steps
        ]

    def _bytes(self, tokens: int) -> int:
        return tokens * self.keys * (self.rank + self.rotated) * self._stored.itemsize


def _page_table(source: RandomInputs, sequences: int, keys: int) -> tuple[Tensor, int]:
    """And the pages that it names."""
    pages = ceil_div(keys, PAGE_TOKENS)
    table = source.shuffled(sequences * pages).view(sequences, pages)
    return torch.nn.functional.pad(table, (0, max(0, _MIN_CONTEXT // PAGE_TOKENS - pages))), sequences * pages


def _reference(params: AttentionParams) -> Tensor:
    return dispatch.run(None, params)[0]
