"""The engine's multi-head latent attention (MLA), in its two forms.

`absorbed` folds the up-projections into the query and the output, so that all heads share one read of the cache, which
suits decoding. `expanded` projects the latents up to each head's keys and values, which takes under a third of the
arithmetic for every pair of tokens, and suits a prefill.
"""

import functools
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention import dispatch, reference, trial
from warpsmith.ops.attention.layer import LatentAttention
from warpsmith.ops.attention.params import AttentionParams
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, pages_for
from warpsmith.ops.linear.heads import project_heads

WARPS = 4  # in a block of append_latents.cu
MAX_EXPANDED = 1 << 26  # elements of keys in memory at once: a long context is expanded for a few heads at a time


def as_kv(cache: Tensor, kv_lora_rank: int) -> tuple[Tensor, Tensor]:
    """With the projections absorbed, the cache is one head of keys, whose leading columns are its values."""
    return cache[:, None], cache[:, None, :, :kv_lora_rank]


def absorbed(
    gpu: jit.Gpu | None, query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    """The kernel takes only decode rows. The reference takes prefill rows too."""
    heads, rank = torch.unflatten(query, 1, (attention.heads, -1)), attention.kv_lora_rank
    queries = query.new_empty(len(query), attention.heads, cache.shape[2])
    lengths = _append_latents(gpu, heads, latent, attention, cache, batch, queries[..., rank:])
    project_heads(gpu, heads[..., : -attention.rope.dim], attention.key_up, queries[..., :rank])
    decoding = batch.cu_seqlens_q is None
    params = AttentionParams(
        queries[:, :, None] if decoding else queries.transpose(0, 1)[None],
        *as_kv(cache, rank),
        attention.scale,
        causal=True,
        kv_starts=batch.kv_starts,
        kv_lengths=lengths if decoding else batch.kv_lengths,
        page_table=batch.page_table,
        cu_seqlens_q=batch.cu_seqlens_q,
        latent=True,
    )
    mixed = dispatch.run(gpu, params, spans=batch.spans)[0]
    output = query.new_empty(len(query), *attention.value_up.shape[:2])
    project_heads(gpu, mixed.transpose(1, 2).flatten(0, 1), attention.value_up, output)
    return output.flatten(1)


def expanded(
    gpu: jit.Gpu, query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    """It goes sequence by sequence, so the host must know the batch's spans."""
    assert batch.spans is not None
    heads, rope_dim = torch.unflatten(query, 1, (attention.heads, -1)), attention.rope.dim
    queries = heads.clone(memory_format=torch.contiguous_format)
    _append_latents(gpu, heads, latent, attention, cache, batch, queries[..., -rope_dim:])
    output = query.new_empty(len(query), *attention.value_up.shape[:2])
    lengths = [span.length for span in batch.spans]
    each_q, each_output = queries.split_with_sizes(lengths), output.split_with_sizes(lengths)
    for span, pages, q, result in zip(batch.spans, batch.page_table, each_q, each_output, strict=True):
        if not span.length:
            continue
        rows = cache.index_select(0, pages[: pages_for(span.stop)]).flatten(0, 1)[: span.stop].to(query.dtype)
        at_once = max(MAX_EXPANDED // (span.stop * heads.shape[2]), 1)
        for first in range(0, attention.heads, at_once):
            some = slice(first, first + at_once)
            key_up, value_up = attention.key_up[some], attention.value_up[some]
            latents, k_rope = rows.expand(len(key_up), -1, -1).split_with_sizes([attention.kv_lora_rank, rope_dim], 2)
            k, v = torch.cat([latents.bmm(key_up), k_rope], 2), latents.bmm(value_up.mT)
            params = AttentionParams(q[:, some].transpose(0, 1)[None], k[None], v[None], attention.scale, causal=True)
            result[:, some] = dispatch.run(gpu, params)[0][0].transpose(0, 1)
    return output.flatten(1)


def append(gpu: jit.Gpu | None, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch) -> None:
    """Only adds the latents to the cache."""
    no_queries = attention.key_up.new_empty(2, len(latent), attention.heads, attention.rope.dim)
    _append_latents(gpu, no_queries[0], latent, attention, cache, batch, no_queries[1])


def _append_latents(
    gpu: jit.Gpu | None,
    heads: Tensor,
    latent: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    q_rope: Tensor,
) -> Tensor:
    """Adds the latents to the cache, and fills `q_rope` with each query's RoPE part. Returns each token's length."""
    if gpu is not None and not gpu.verified:
        dtypes = heads.dtype, latent.dtype, cache.dtype
        gpu = trial.checked_latents(gpu, _append_latents, attention, dtypes, decoding=batch.cu_seqlens_q is None)
    if gpu is None:
        return reference.append_latents(heads, latent, attention, cache, batch, q_rope)
    rope, norm, lengths = attention.rope, attention.latent_norm, torch.empty_like(batch.positions)
    heads, latent = (x if x.stride(-1) == 1 else x.contiguous() for x in (heads, latent))
    kernel = _kernel(
        gpu,
        ELEMENT=heads.dtype,
        INPUT=latent.dtype,
        KV_ELEMENT=cache.dtype,
        QUERY_HEADS=attention.heads,
        HEAD_DIM=cache.shape[2],
        ROPE_DIM=rope.dim,
        INTERLEAVED=rope.interleaved,
        EPSILON=float(norm.epsilon),
    )
    kernel.launch(
        (len(heads), ceil_div(attention.heads + 2, WARPS)),
        WARPS * WARP,
        (heads[..., -rope.dim :], *heads.stride()[:2]),
        (latent, latent.stride(0), 0),
        rope.table,
        norm.weight,
        attention.rope_key_scale,
        batch.positions,
        None if batch.cu_seqlens_q is None else batch.sequence_of_row,
        batch.page_table,
        batch.page_table.stride(0),
        min(rope.context, batch.context),
        cache,
        (q_rope, *q_rope.stride()[:2]),
        lengths,
    )
    return lengths


@functools.cache
def _kernel(gpu: jit.Gpu, **macros: jit.Constant) -> jit.Kernel:
    source = Path(__file__).with_name("append_latents.cu")
    return gpu.kernel(source, **macros, KV_HEADS=1, PAGE_SIZE=PAGE_TOKENS, WARPS=WARPS)
