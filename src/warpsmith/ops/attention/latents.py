"""The launch plan of the engine's latent attention.

A decode step absorbs the projections, so that all heads share one read of the cache. A prefill expands the latents
into each head's keys and values instead, which takes under a third of the arithmetic for every pair of tokens.
"""

from functools import cache as cached
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit.sizes import WARP, ceil_div
from warpsmith.ops.attention import decode, public
from warpsmith.ops.attention.call import Call
from warpsmith.ops.attention.layer import LatentAttention
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch

WARPS = 4  # of prepare_latents.cu
MAX_EXPANDED = 1 << 26  # values of keys at one time: a long context is expanded for a few heads after another


def as_heads(q: Tensor, cache: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """With the projections absorbed, the cache is one head of keys, and their first `rank` columns are its values."""
    return q[:, :, None], cache[:, None], cache[:, None, :, :rank]


def decode_step(
    gpu: jit.Gpu, query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    heads, rank = torch.unflatten(query, 1, (attention.heads, -1)), attention.rank
    absorbed = query.new_empty(len(query), attention.heads, cache.shape[2])
    lengths = _prepare(gpu, heads, latent, attention, cache, batch, absorbed[..., rank:])
    _for_each_head(heads[..., : -attention.rope.rotated], attention.key_up, absorbed[..., :rank])
    call = Call(*as_heads(absorbed, cache, rank), attention.scale, kv_lengths=lengths, page_table=batch.page_table)
    mixed, _ = call.results(with_lse=False)
    decode.attend_call(gpu, call, mixed, None, latent=True)
    output = query.new_empty(len(query), *attention.value_up.shape[:2])
    _for_each_head(mixed[:, :, 0], attention.value_up, output)
    return output.flatten(1)


def prefill_step(
    gpu: jit.Gpu, query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    assert batch.spans is not None
    heads, rank, rotated = torch.unflatten(query, 1, (attention.heads, -1)), attention.rank, attention.rope.rotated
    queries = heads.clone(memory_format=torch.contiguous_format)
    _prepare(gpu, heads, latent, attention, cache, batch, queries[..., -rotated:])
    output = query.new_empty(len(query), *attention.value_up.shape[:2])
    counts = [span.length for span in batch.spans]
    parts = zip(
        batch.spans, batch.page_table, queries.split_with_sizes(counts), output.split_with_sizes(counts), strict=True
    )
    for span, pages, asking, answers in (part for part in parts if part[0].length):
        rows = (
            cache.index_select(0, pages[: ceil_div(span.stop, PAGE_TOKENS)]).flatten(0, 1)[: span.stop].to(query.dtype)
        )
        at_once = max(MAX_EXPANDED // (span.stop * heads.shape[2]), 1)
        for first in range(0, attention.heads, at_once):
            some = slice(first, first + at_once)
            key_up, value_up = attention.key_up[some], attention.value_up[some]
            latents, turned = rows.expand(len(key_up), -1, -1).split_with_sizes([rank, rotated], 2)
            keys, values = torch.cat([latents.bmm(key_up), turned], 2), latents.bmm(value_up.mT)
            call = Call(asking[:, some].transpose(0, 1)[None], keys[None], values[None], attention.scale, causal=True)
            answers[:, some] = public.attend(call)[0][0].transpose(0, 1)
    return output.flatten(1)


def _for_each_head(x: Tensor, weights: Tensor, y: Tensor) -> None:
    """y[token, head] = weights[head] @ x[token, head]. cuBLAS takes these views as they are."""
    torch.bmm(x.transpose(0, 1), weights.mT, out=y.transpose(0, 1))


def _prepare(
    gpu: jit.Gpu,
    heads: Tensor,
    latent: Tensor,
    attention: LatentAttention,
    cache: Tensor,
    batch: ForwardBatch,
    turned: Tensor,
) -> Tensor:
    """Add the latents to the cache, and fill `turned` with the ends of the queries. Returns each token's length."""
    rope, norm, lengths = attention.rope, attention.latent_norm, torch.empty_like(batch.positions)
    heads, latent = (x if x.stride(-1) == 1 else x.contiguous() for x in (heads, latent))
    kernel = _kernel(
        gpu,
        ELEMENT=heads.dtype,
        INPUT=latent.dtype,
        STORED=cache.dtype,
        QUERY_HEADS=attention.heads,
        WIDTH=cache.shape[2],
        ROTATED=rope.rotated,
        INTERLEAVED=rope.interleaved,
        EPSILON=float(norm.epsilon),
    )
    kernel.launch(
        (len(heads), ceil_div(attention.heads + 2, WARPS)),
        WARPS * WARP,
        (heads[..., -rope.rotated :], *heads.stride()[:2]),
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
        (turned, *turned.stride()[:2]),
        lengths,
    )
    return lengths


@cached
def _kernel(gpu: jit.Gpu, **macros: jit.Constant) -> jit.Kernel:
    source = Path(__file__).with_name("prepare_latents.cu")
    return gpu.kernel(source, **macros, CACHE_HEADS=1, PAGE_TOKENS=PAGE_TOKENS, WARPS=WARPS)
