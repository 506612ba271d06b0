"""The host's side of `prologue.cuh`, which both kernels include."""

from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention.batch import PAGE_TOKENS
from warpsmith.ops.attention.layer import SelfAttention


class Prologue(NamedTuple):
    """What the prologue is compiled for. The layers of a model differ only in their tables, and share one."""

    element: torch.dtype
    query_heads: int
    cache_heads: int
    width: int
    rotated: int
    interleaved: bool
    query_norm: int
    query_epsilon: float
    key_norm: int
    key_epsilon: float
    clip: float

    @classmethod
    def of(cls, attention: SelfAttention, dtype: torch.dtype) -> "Prologue":
        heads, rope = attention.heads, attention.rope
        query, key = (
            (0, 0.0) if norm is None else (norm.gain.numel(), float(norm.epsilon))
            for norm in (attention.query_norm, attention.key_norm)
        )
        shape = heads.query, heads.key_value, heads.width
        return cls(dtype, *shape, rope.rotated, rope.interleaved, *query, *key, float(attention.clip or 0))

    def macros(self) -> dict[str, jit.Constant]:
        return {name.upper(): value for name, value in self._asdict().items()} | {"PAGE_TOKENS": PAGE_TOKENS}


def tables(attention: SelfAttention) -> tuple[Tensor | None, ...]:
    """A kernel's `PrologueTables` argument."""
    norms = attention.query_norm, attention.key_norm
    return attention.rope.table, *(None if norm is None else norm.gain for norm in norms)
