"""A decoder layer's self-attention, from the fused QKV projection to the input of the output projection."""

from torch import Tensor

from warpsmith.ops.attention import reference
from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch, Span
from warpsmith.ops.attention.layer import Heads, Rope, SelfAttention

__all__ = ["PAGE_TOKENS", "Batch", "Heads", "Rope", "SelfAttention", "Span", "attend"]


def attend(
    qkv: Tensor,
    attention: SelfAttention,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    *,
    prefetch: Tensor | None = None,
) -> Tensor:
    """Add the batch's keys and values to the cache, and attend over it."""
    return reference.attend(qkv, attention, keys, values, batch)
