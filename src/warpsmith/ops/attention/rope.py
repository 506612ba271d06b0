"""Launches `rope_and_append`: the norms and RoPE of a QKV projection, and the write to the KV cache.

The decode kernel includes the same device code, rope.cuh, so it shares the macros here.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.params import scales_argument
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch

WARPS = 8  # in a block, and each takes one head


class Prologue(NamedTuple):
    """What rope.cuh is compiled for. The layers of a model differ only in their tables, and share one."""

    element: torch.dtype
    kv_element: torch.dtype
    query_heads: int
    kv_heads: int
    head_dim: int
    gated: bool
    values_from_keys: bool
    rope_dim: int
    interleaved: bool
    query_norm: int  # the columns under one norm, or 0
    query_epsilon: float
    key_norm: int
    key_epsilon: float
    value_norm: int
    value_epsilon: float
    clip: float

    @classmethod
    def of(cls, attention: SelfAttention, dtype: torch.dtype, kv_dtype: torch.dtype) -> "Prologue":
        heads, rope = attention.heads, attention.rope
        query, key = (
            (0, 0.0) if norm is None else (norm.weight.numel(), float(norm.epsilon))
            for norm in (attention.query_norm, attention.key_norm)
        )
        value = (0, 0.0) if attention.value_epsilon is None else (heads.head_dim, float(attention.value_epsilon))
        shape = heads.query, heads.key_value, heads.head_dim, heads.gated, heads.values_from_keys
        return cls(
            dtype, kv_dtype, *shape, rope.dim, rope.interleaved, *query, *key, *value, float(attention.clip or 0)
        )

    def macros(self) -> dict[str, jit.Constant]:
        return {name.upper(): value for name, value in self._asdict().items()} | {"PAGE_SIZE": PAGE_TOKENS}


def prologue_tables(attention: SelfAttention) -> tuple[Tensor | None, ...]:
    """A kernel's `PrologueTables` argument."""
    norms = attention.query_norm, attention.key_norm
    return attention.rope.table, *(None if norm is None else norm.weight for norm in norms)


def rope_and_append(
    gpu: jit.Gpu, qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch
) -> Tensor:
    """Adds a batch's keys and values to the cache, and returns its queries: [tokens, heads, head_dim]."""
    heads = attention.heads
    queries = qkv.new_empty(len(qkv), heads.query, heads.head_dim)
    _kernel(gpu, Prologue.of(attention, qkv.dtype, keys.dtype)).launch(
        (len(qkv), ceil_div(heads.query + 2 * heads.key_value, WARPS)),
        WARPS * WARP,
        qkv,
        prologue_tables(attention),
        batch.positions,
        None if batch.cu_seqlens_q is None else batch.sequence_of_row,
        batch.page_table,
        batch.page_table.stride(0),
        keys,
        values,
        queries,
        *map(scales_argument, attention.scales_of(keys)),
    )
    return queries


@cache
def _kernel(gpu: jit.Gpu, prologue: Prologue) -> jit.Kernel:
    return gpu.kernel(Path(__file__).with_name("rope_and_append.cu"), **prologue.macros(), WARPS=WARPS)
