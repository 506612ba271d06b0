"""A decoder layer's self-attention, from the projections of its input to the input of the output projection."""

from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention import decode, latents, prefill, prologue, reference
from warpsmith.ops.attention.checks import check, check_for_kernels, check_head_width, check_latent, check_latent_widths
from warpsmith.ops.attention.layer import Heads, LatentAttention, Rope, SelfAttention
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.checks import kernels_for, packed, without_autocast

__all__ = [
    "Heads",
    "LatentAttention",
    "Rope",
    "SelfAttention",
    "attend",
    "attend_latent",
    "check_head_width",
    "check_latent_widths",
    "needs_spans",
]


@without_autocast
def attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> Tensor:
    """Add the batch's keys and values to the cache, and attend over it: [tokens, heads.query * width].

    `qkv` is [tokens, heads.total * width]. `keys` and `values` are [pages, heads.key_value, PAGE_TOKENS, width],
    in its type or FP8.

    Decode rows read the batch and the cache while the Warpsmith kernel before them still runs. That kernel may write
    `qkv`, but neither of those.
    """
    batch = batch.windowed if attention.window else batch
    check(qkv, attention, keys, values, batch)
    return batch.map(lambda rows, part: _attend(rows, attention, keys, values, part), qkv)


@without_autocast
def attend_latent(
    query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    """Add the batch's latents to the cache, and attend over it: [tokens, heads * value width].

    `query` is [tokens, heads * key width], and `latent` [tokens, rank + rotated], in the same type or float32.
    `cache` is [pages, PAGE_TOKENS, rank + rotated], in that type or FP8.
    """
    check_latent(query, latent, attention, cache, batch)
    return batch.map(lambda q, rows, part: _attend_latent(q, rows, attention, cache, part), query, latent)


def needs_spans(gpu: jit.Gpu, attention: SelfAttention | LatentAttention) -> bool:
    """Whether a prefill without `ForwardBatch.spans` falls back to reading the whole context once for each token."""
    return isinstance(attention, LatentAttention) or not prefill.has_kernel(gpu, attention)


def _attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> Tensor:
    gpu, heads = kernels_for(qkv, qkv.dtype), attention.heads
    if gpu is None:
        return reference.attend(qkv, attention, keys, values, batch)
    check_head_width(heads.width, keys.dtype)
    check_for_kernels(batch, keys, values)
    if len(qkv) == 0:
        return qkv.new_empty(0, heads.query * heads.width)
    qkv = packed(qkv)
    if batch.cu_seqlens_q is None:
        return decode.attend(gpu, qkv, attention, keys, values, batch)
    queries = prologue.prepare(gpu, qkv, attention, keys, values, batch)
    if batch.spans is None and needs_spans(gpu, attention):
        return decode.attend(gpu, qkv, attention, keys, values, batch.by_token, multi_token=True)
    output = prefill.attend(gpu, queries, attention, keys, values, batch)
    gates = heads.split(qkv)[1] if heads.gated else None
    return output if gates is None else gates.float().sigmoid().flatten(1).mul_(output).to(qkv.dtype)


def _attend_latent(
    query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    gpu = kernels_for(query, query.dtype)
    if gpu is None or len(query) == 0:
        return reference.attend_latent(query, latent, attention, cache, batch)
    check_latent_widths(attention.rank, attention.rope.rotated, cache.dtype)
    check_for_kernels(batch, cache)
    if batch.spans is not None:
        return latents.prefill_step(gpu, query, latent, attention, cache, batch)
    rows = batch if batch.cu_seqlens_q is None else batch.by_token
    return latents.decode_step(gpu, query, latent, attention, cache, rows)
