"""A decoder layer's self-attention, from the projections of its input to the input of the output projection."""

from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention import decode, prefill, reference
from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch, Span
from warpsmith.ops.attention.checks import check, check_for_kernels, check_head_width, check_latent, check_latent_widths
from warpsmith.ops.attention.layer import Heads, LatentAttention, Rope, SelfAttention
from warpsmith.ops.checks import kernels_for, packed

__all__ = [
    "PAGE_TOKENS",
    "Batch",
    "Heads",
    "LatentAttention",
    "Rope",
    "SelfAttention",
    "Span",
    "attend",
    "attend_latent",
    "check_head_width",
    "check_latent_widths",
]


def attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    """Add the batch's keys and values to the cache, and attend over it: [tokens, heads.query * width].

    `qkv` is [tokens, heads.total * width]. `keys` and `values` are from `attention.new_cache`, in its type or FP8.

    A decode step reads the batch and the cache while the Warpsmith kernel before it still runs. That kernel
    may write `qkv`, but neither of those.
    """
    check(qkv, attention, keys, values, batch)
    gpu, heads = kernels_for(qkv, qkv.dtype), attention.heads
    if gpu is None:
        return reference.attend(qkv, attention, keys, values, batch)
    check_head_width(heads.width, keys.dtype)
    check_for_kernels(batch, keys, values)
    options = heads.gated, heads.values_from_keys, attention.sinks is not None, attention.value_epsilon is not None
    if any(options) or keys.dtype != qkv.dtype or heads.width > 256:
        raise ArgumentError(f"heads are {heads.width} wide; with this layer's options they run only on the CPU")
    if len(qkv) == 0:
        return qkv.new_empty(0, heads.query * heads.width)
    if batch.spans is None:
        if batch.chained:
            prefill.prepare(gpu, packed(qkv), attention, keys, values, batch)
        return decode.attend(gpu, packed(qkv), attention, keys, values, batch)
    return prefill.attend(gpu, packed(qkv), attention, keys, values, batch)


def attend_latent(query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch) -> Tensor:
    """Add the batch's latents to the cache, and attend over it: [tokens, heads * value width].

    `query` is [tokens, heads * key width], and `latent` [tokens, rank + rotated], in the same type or float32.
    `cache` is from `attention.new_cache`, in that type or FP8.
    """
    check_latent(query, latent, attention, cache, batch)
    if kernels_for(query, query.dtype) is not None:
        raise ArgumentError(f"query is on {query.device}; latent attention runs only on the CPU")
    return reference.attend_latent(query, latent, attention, cache, batch)
