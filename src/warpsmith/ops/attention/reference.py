"""Self-attention in plain PyTorch: the specification, and the CPU back end.

Arithmetic is FP32. Queries, keys and values are rounded once, after RoPE: the last two to the type of the cache.
"""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.ops.attention import plain
from warpsmith.ops.attention.call import FP8
from warpsmith.ops.attention.layer import LatentAttention, Rope, SelfAttention
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span

FP8_LARGEST = torch.finfo(FP8).max


def attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> Tensor:
    heads, scales = attention.heads, attention.scales_of(keys)
    output = qkv.new_zeros(len(qkv), heads.query, heads.width)
    for rows, span, pages in _sequences(batch, attention.rope):
        query, gate, key, value = heads.split(qkv[rows].float())
        query, key, value = _prepare(query, key, value, attention, span)
        for cache, new, scale in zip((keys, values), (key, value), scales, strict=True):
            _append(cache, new if scale is None else new / scale[:, None], pages, span)
        key, value = gather(keys, values, pages, attention.first_visible(span.start), span.stop)
        if scales[0] is not None:
            key, value = key.float() * scales[0][:, None, None], value.float() * scales[1][:, None, None]
        mixed = causal_attention(query.to(qkv.dtype), key, value, attention.scale, attention.window, attention.sinks)
        output[rows] = mixed if gate is None else mixed * gate.sigmoid()
    return output.flatten(1)


def attend_latent(
    query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    """The projections are absorbed: a head's query is taken into the latents' space, and its result back out."""
    rope, rank, norm = attention.rope, attention.rank, attention.latent_norm
    output = query.new_zeros(len(query), *attention.value_up.shape[:2])
    for rows, span, pages in _sequences(batch, rope):
        new = latent[rows, None].to(torch.float32, copy=True)
        new[..., :rank] = F.rms_norm(new[..., :rank], [rank], norm.weight, norm.epsilon)
        _rotate(new[..., rank:].div_(attention.rope_key_scale), rope, span)
        _append(cache[:, None], new, pages, span)
        heads = torch.unflatten(query[rows], 1, (attention.heads, -1))
        turned = heads[..., -rope.rotated :].to(torch.float32, copy=True)
        _rotate(turned.mul_(attention.rope_key_scale), rope, span)
        absorbed = torch.einsum("thn,hrn->thr", heads[..., : -rope.rotated], attention.key_up)
        seen = cache[pages[: (span.stop - 1) // PAGE_TOKENS + 1]].flatten(0, 1)[None, : span.stop].float()
        mixed = causal_attention(torch.cat([absorbed, turned.to(query.dtype)], 2), seen, seen, attention.scale, None)
        output[rows] = torch.einsum("thr,hvr->thv", mixed[..., :rank].to(query.dtype), attention.value_up)
    return output.flatten(1)


def gather(keys: Tensor, values: Tensor, pages: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Copy positions `start` to `stop - 1` of the sequence on `pages`, as [heads, positions, width]."""
    _, heads, _, width = keys.shape
    first, skipped = divmod(start, PAGE_TOKENS)
    pages = pages[first : (stop - 1) // PAGE_TOKENS + 1]
    blocks = torch.arange(heads, device=pages.device)[:, None].add(pages, alpha=heads).flatten()

    def read(cache: Tensor) -> Tensor:
        whole_pages = cache.flatten(0, 1).index_select(0, blocks).view(heads, -1, width)
        return whole_pages.narrow(1, skipped, stop - start)

    return read(keys), read(values)


def causal_attention(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None = None
) -> Tensor:
    """query [tokens, heads, width] over [key_value, keys, width]. The last query stands at the last key."""
    tokens, length = len(query), keys.shape[1]
    query, keys, values = query.float(), keys.float()[None], values.float()[None]
    if sinks is not None:
        return plain.one_sequence(query.transpose(0, 1), keys[0], values[0], scale, True, window, sinks)[0].transpose(
            0, 1
        )
    windowed = window is not None and window < length
    if tokens == 1 and not windowed:  # with no mask, a group's heads can be the rows of one product
        grouped = query.reshape(1, keys.shape[1], -1, keys.shape[3])
        return F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1, 2)
    mask = None
    if windowed or tokens < length:
        mask = query.new_ones(tokens, length, dtype=torch.bool).tril_(length - tokens)
        mask.triu_(length - tokens + 1 - (window or length))
    output = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _sequences(batch: ForwardBatch, rope: Rope) -> Iterator[tuple[slice, Span, Tensor]]:
    """The rows, span and pages of each sequence that has tokens, and is not padding."""
    positions = batch.positions.tolist()
    bounds = range(len(positions) + 1) if batch.cu_seqlens_q is None else batch.cu_seqlens_q.tolist()
    spans = [Span(positions[first] if first < end else 0, end - first) for first, end in itertools.pairwise(bounds)]
    row, context = 0, min(rope.context, batch.context)
    for span, pages in zip(spans, batch.page_table, strict=False):
        if 0 <= span.start < span.stop <= context:
            yield slice(row, row + span.length), span, pages
        row += span.length


def _prepare(query: Tensor, key: Tensor, value: Tensor, attention: SelfAttention, span: Span) -> list[Tensor]:
    """Normalise, clip and rotate copies of a span's heads."""
    heads = attention.heads
    x = torch.cat([query, key, value], 1)
    parts = list(x.split_with_sizes((heads.query, heads.key_value, heads.key_value), dim=1))
    for norm, part in (attention.query_norm, parts[0]), (attention.key_norm, parts[1]):
        if norm is not None:
            gain = norm.weight.view(-1, heads.width).squeeze(0)
            part.copy_(F.rms_norm(part, gain.shape, gain, norm.epsilon))
    if attention.value_epsilon is not None:
        parts[2].copy_(F.rms_norm(value, [heads.width], eps=attention.value_epsilon))
    if attention.clip is not None:
        x.clamp_(-attention.clip, attention.clip)
    _rotate(x[:, : heads.query + heads.key_value, : attention.rope.rotated], attention.rope, span)
    return parts


def _rotate(x: Tensor, rope: Rope, span: Span) -> None:
    first, second = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=2)
    turned = torch.complex(first, second) * torch.view_as_complex(rope.table[span.start : span.stop, None])
    first.copy_(turned.real)
    second.copy_(turned.imag)


def _append(cache: Tensor, new: Tensor, pages: Tensor, span: Span) -> None:
    page: int | Tensor
    slot: int | Tensor
    if span.length == 1:  # plain indexing costs a fraction of indexing by tensors
        page, slot = int(pages[span.start // PAGE_TOKENS]), span.start % PAGE_TOKENS
    else:
        positions = torch.arange(span.start, span.stop, device=pages.device)
        page, slot = pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
    cache[page, :, slot] = (new.clamp(-FP8_LARGEST, FP8_LARGEST) if cache.dtype == FP8 else new).to(cache.dtype)
