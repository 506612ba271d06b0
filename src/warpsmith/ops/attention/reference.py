"""Self-attention in plain PyTorch: the specification, and the CPU back end.

Arithmetic is FP32. Queries, keys and values are rounded once, after RoPE, to the type of the cache.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch, Span, gather
from warpsmith.ops.attention.layer import Rope, SelfAttention


def attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    heads = attention.heads
    spans = batch.spans or [Span(position, 1) for position in batch.positions.tolist()]
    context = min(attention.rope.context, batch.context)
    output = qkv.new_zeros(len(qkv), heads.query, heads.width)
    row = 0
    for span, pages in zip(spans, batch.page_table, strict=False):
        rows = slice(row, row + span.count)
        row = rows.stop
        if not 0 <= span.start < span.stop <= context:
            continue
        prepared = prepare(qkv[rows], attention, span)
        query, key, value = prepared.split_with_sizes((heads.query, heads.key_value, heads.key_value), dim=1)
        _append(keys, values, key, value, pages, span)
        seen = gather(keys, values, pages, attention.first_visible(span.start), span.stop)
        output[rows] = causal_attention(query, *seen, attention.scale, attention.window)
    return output.flatten(1)


def prepare(qkv: Tensor, attention: SelfAttention, span: Span) -> Tensor:
    """Normalise, clip and rotate a span's projections: [tokens, heads.total, width]."""
    heads = attention.heads
    x = qkv.to(torch.float32, copy=True).reshape(-1, heads.total, heads.width)
    rotating = heads.query + heads.key_value
    for norm, start, stop in (
        (attention.query_norm, 0, heads.query),
        (attention.key_norm, heads.query, rotating),
    ):
        if norm is not None:
            part, gain = x[:, start:stop], norm.gain.view(-1, heads.width).squeeze(0)
            part.copy_(F.rms_norm(part, gain.shape, gain, norm.epsilon))
    if attention.clip is not None:
        x.clamp_(-attention.clip, attention.clip)
    _rotate(x[:, :rotating, : attention.rope.rotated], attention.rope, span)
    return x.to(qkv.dtype)


def causal_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """query [tokens, heads, width] over [key_value, keys, width]. The last query stands at the last key."""
    tokens, length = len(query), keys.shape[1]
    query, keys, values = query.float(), keys.float()[None], values.float()[None]
    windowed = window is not None and window < length
    if tokens == 1 and not windowed:  # with no mask, a group's heads can be the rows of one product
        grouped = query.view(1, keys.shape[1], -1, keys.shape[3])
        return F.scaled_dot_product_attention(grouped, keys, values, scale=scale).flatten(1, 2)
    mask = None
    if windowed or tokens < length:
        mask = query.new_ones(tokens, length, dtype=torch.bool).tril_(length - tokens)
        mask.triu_(length - tokens + 1 - (window or length))
    output = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None], keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _rotate(x: Tensor, rope: Rope, span: Span) -> None:
    first, second = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=2)
    turned = torch.complex(first, second) * torch.view_as_complex(rope.table[span.start : span.stop, None])
    first.copy_(turned.real)
    second.copy_(turned.imag)


def _append(keys: Tensor, values: Tensor, key: Tensor, value: Tensor, pages: Tensor, span: Span) -> None:
    page: int | Tensor
    slot: int | Tensor
    if span.count == 1:  # plain indexing costs a fraction of indexing by tensors
        page, slot = int(pages[span.start // PAGE_TOKENS]), span.start % PAGE_TOKENS
    else:
        positions = torch.arange(span.start, span.stop, device=pages.device)
        page, slot = pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
    keys[page, :, slot] = key
    values[page, :, slot] = value
