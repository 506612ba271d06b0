"""Attention, as the engine's decode step runs it and as `ws.attention` does."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from warpsmith.measure import Work
from warpsmith.ops import attention
from warpsmith.ops.attention import PAGE_TOKENS, Batch, Heads, Rope, SelfAttention, public, reference
from warpsmith.ops.attention.batch import gather
from warpsmith.ops.attention.plain import one_sequence
from warpsmith.ops.tiles import ceil_div
from warpsmith.optimizer.library.exercises import base
from warpsmith.optimizer.library.exercises.base import Exercise, Size, Source

_DTYPE = torch.bfloat16
_LEAST_CONTEXT = 8192  # an engine's grid is made for its whole context, however short the sequences are
_SHARPNESS = 3.0  # of the scores, so that a few keys decide each output and it does not average away


class _OfHeads(Exercise):
    heads: Size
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


class Attention(_OfHeads):
    """One sequence, causal: `tokens` new queries after so many `keys`."""

    kind: Literal["attention"] = "attention"
    keys: Annotated[int, Field(ge=0, le=1 << 20)] = 0
    paged: bool = False

    def draw(self, source: Source, tokens: int) -> list[Any]:
        length, q = self.keys + tokens, source.normal(1, self.heads, tokens, self.width, dtype=_DTYPE)
        pages, slots = (ceil_div(length, PAGE_TOKENS), PAGE_TOKENS) if self.paged else (1, length)
        k, v = (source.normal(pages, self.kv_heads, slots, self.width, dtype=_DTYPE) for _ in "kv")
        table = source.shuffled(pages)[None]
        return [q, k, v, table if self.paged else None, table.new_full((1,), length)]

    def run(self, *inputs: Any) -> list[Tensor]:
        q, k, v, table, lengths = inputs
        return [public.attention(q, k, v, causal=True, scale=self._scale, page_table=table, kv_lengths=lengths)]

    def exact(self, *inputs: Any) -> list[Tensor]:
        q, k, v, table, lengths = inputs
        seen = gather(k, v, table[0], 0, int(lengths)) if self.paged else (k[0], v[0])
        output, _ = one_sequence(q[0].float(), seen[0].float(), seen[1].float(), self._scale, True, None)
        return [output[None].to(_DTYPE)]

    def work(self, tokens: int) -> Work:
        values = (tokens * self.heads + 2 * (self.keys + tokens) * self.kv_heads) * self.width
        scores = self.heads * (tokens * self.keys + tokens * (tokens + 1) // 2)
        return base.work_of(values * _DTYPE.itemsize, 2 * scores * self.width, _DTYPE)


class DecodeAttention(_OfHeads):
    """Each of `tokens` is the next of its own sequence, which then has so many `keys`."""

    kind: Literal["decode_attention"] = "decode_attention"
    keys: Size = 1024

    def draw(self, source: Source, tokens: int) -> list[Any]:
        steps, pages = base.steps_of(self._bytes(tokens)), ceil_div(self.keys, PAGE_TOKENS)
        context = max(pages * PAGE_TOKENS, _LEAST_CONTEXT)
        qkv = source.normal(steps, tokens, (self.heads + 2 * self.kv_heads) * self.width, dtype=_DTYPE)
        cache = steps, tokens * pages, self.kv_heads, PAGE_TOKENS, self.width
        keys, values = source.normal(*cache, dtype=_DTYPE), source.normal(*cache, dtype=_DTYPE)
        table = source.shuffled(tokens * pages).view(tokens, pages)
        table = torch.nn.functional.pad(table, (0, context // PAGE_TOKENS - pages))
        angles = source.normal(context, self.width // 2)
        rope = torch.stack((angles.cos(), angles.sin()), 2)
        return [qkv, keys, values, rope, table.new_full((tokens,), self.keys - 1), table]

    def run(self, *inputs: Any) -> list[Tensor]:
        return self._steps(attention.attend, *inputs)

    def exact(self, *inputs: Any) -> list[Tensor]:
        return self._steps(reference.attend, *inputs)

    def work(self, tokens: int) -> Work:
        steps = base.steps_of(self._bytes(tokens))
        return base.work_of(
            steps * self._bytes(tokens), steps * tokens * 2 * self.keys * self.heads * self.width, _DTYPE
        )

    def _steps(self, attend: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        qkv, keys, values, rope, positions, table = inputs
        layer = SelfAttention(Heads(self.heads, self.kv_heads, self.width), self._scale, Rope(rope))
        return [attend(qkv[step], layer, keys[step], values[step], Batch(positions, table)) for step in range(len(qkv))]

    def _bytes(self, tokens: int) -> int:
        return 2 * tokens * self.keys * self.kv_heads * self.width * _DTYPE.itemsize
