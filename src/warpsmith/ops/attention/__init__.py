"""A decoder layer's self-attention, from the projections of its input to the input of the output projection."""

from torch import Tensor

from warpsmith.ops.attention import decode, latents, prefill, prologue, reference
from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch, Span
from warpsmith.ops.attention.checks import check, check_for_kernels, check_head_width, check_latent, check_latent_widths
from warpsmith.ops.attention.layer import Heads, LatentAttention, Rope, SelfAttention
from warpsmith.ops.checks import kernels_for, packed, without_autocast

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


@without_autocast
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
    if len(qkv) == 0:
        return qkv.new_empty(0, heads.query * heads.width)
    qkv = packed(qkv)
    if batch.spans is None:
        if batch.chained:
            prologue.prepare(gpu, qkv, attention, keys, values, batch)
        return decode.attend(gpu, qkv, attention, keys, values, batch)
    queries = prologue.prepare(gpu, qkv, attention, keys, values, batch)
    output = prefill.attend(gpu, queries, attention, keys, values, batch)
    gates = heads.split(qkv)[1] if heads.gated else None
    return output if gates is None else gates.float().sigmoid().flatten(1).mul_(output).to(qkv.dtype)


@without_autocast
def attend_latent(query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: Batch) -> Tensor:
    """Add the batch's latents to the cache, and attend over it: [tokens, heads * value width].

    `query` is [tokens, heads * key width], and `latent` [tokens, rank + rotated], in the same type or float32.
    `cache` is from `attention.new_cache`, in that type or FP8.
    """
    check_latent(query, latent, attention, cache, batch)
    gpu = kernels_for(query, query.dtype)
    if gpu is None or len(query) == 0:
        return reference.attend_latent(query, latent, attention, cache, batch)
    check_latent_widths(attention.rank, attention.rope.rotated, cache.dtype)
    check_for_kernels(batch, cache)
    step = latents.decode_step if batch.spans is None else latents.prefill_step
    return step(gpu, query, latent, attention, cache, batch)
