"""A decoder layer's self-attention, from the fused QKV projection to the input of the output projection."""

from torch import Tensor

from warpsmith.ops.attention import decode, prefill, reference
from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch, Span
from warpsmith.ops.attention.checks import check, check_for_kernels
from warpsmith.ops.attention.layer import Heads, Rope, SelfAttention
from warpsmith.ops.checks import kernels_for, packed

__all__ = ["PAGE_TOKENS", "Batch", "Heads", "Rope", "SelfAttention", "Span", "attend"]


def attend(
    qkv: Tensor,
    attention: SelfAttention,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
) -> Tensor:
    """Add the batch's keys and values to the cache, and attend over it: [tokens, heads.query * width].

    `qkv` is [tokens, heads.total * width]; `keys` and `values` are [pages, heads.key_value, PAGE_TOKENS,
    width].

    A decode step reads the batch and the cache while the Warpsmith kernel before it still runs. That kernel
    may write `qkv`, but neither of those.
    """
    check(qkv, attention, keys, values, batch)
    gpu = kernels_for(qkv, qkv.dtype)
    if gpu is None:
        return reference.attend(qkv, attention, keys, values, batch)
    check_for_kernels(attention, keys, values, batch)
    if len(qkv) == 0:
        return qkv.new_empty(0, attention.heads.query * attention.heads.width)
    if batch.spans is None:
        if batch.chained:
            prefill.prepare(gpu, packed(qkv), attention, keys, values, batch)
        return decode.attend(gpu, packed(qkv), attention, keys, values, batch)
    return prefill.attend(gpu, packed(qkv), attention, keys, values, batch)
