"""Attention in plain PyTorch: the specification, the public op on the CPU, and prefill without tensor cores.

Arithmetic is at least FP32. Queries, keys and values are rounded once, after RoPE: the last two to the cache's type.
"""

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention.layer import LatentAttention, Rope, SelfAttention
from warpsmith.ops.attention.params import FP8, AttentionParams
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.checks import without_autocast

MAX_SCORES = 1 << 24  # in memory at once
MAX_WIDENED = 1 << 24  # elements of earlier keys in FP32 at once
FP8_MAX = torch.finfo(FP8).max


# ---- Attention


@without_autocast
def attention(params: AttentionParams, output: Tensor, lse: Tensor | None, spans: Sequence[Span] | None = None) -> None:
    """Fills `params.new_results()`. With the engine's `spans`, it reads no index on the host and checks no page."""
    dtype = torch.promote_types(output.dtype, torch.float32)
    output.zero_()
    if lse is not None:
        lse[:] = -torch.inf if params.sinks is None else params.sinks[:, None]
    for sequence, (rows, start, stop) in enumerate(_sequences(params, spans)):
        q, stop = params.q[rows], min(stop, params.capacity)
        start = max(start, 0, stop - q.shape[1] + 1 - params.window if params.window else 0)
        if start >= stop or q.shape[1] == 0:
            continue
        if spans is None and params.page_table is not None:
            _check_pages(params, sequence, start, stop)
        q = _dequantized(q, params.q_scale, dtype)
        output[rows], sequence_lse = _split_kv(params, q, sequence, start, stop, lse is not None)
        if lse is not None and sequence_lse is not None:
            lse[rows] = sequence_lse


def one_sequence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    window: int | None,
    sinks: Tensor | None = None,
    with_lse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and perhaps the LSE, computed for a block of queries at a time over the keys that it sees.

    q, k and v are [heads, rows, head_dim]. There is at least one key, and the last query stands at the last one.
    """
    (heads, queries, head_dim), (kv_heads, keys, _) = q.shape, k.shape
    output = q.new_zeros(heads, queries, v.shape[2])
    lse = q.new_full((heads, queries), -torch.inf) if with_lse or sinks is not None else None
    block, reach = max(1, MAX_SCORES // (heads * keys)), window or keys
    slots = torch.arange(keys, device=q.device)
    for first in range(max(queries - keys, 0) if causal else 0, queries, block):
        rows = slice(first, min(first + block, queries))
        positions = slice(keys - queries + rows.start, keys - queries + rows.stop)
        visible = slice(max(positions.start + 1 - reach, 0), positions.stop) if causal else slice(None)
        scores = (q[:, rows] * scale).reshape(kv_heads, -1, head_dim) @ k[:, visible].mT
        each_head = scores.view(heads, -1, scores.shape[2])
        if causal:
            age = slots[positions, None] - slots[visible]
            each_head.masked_fill_((age < 0) | (age >= reach), -torch.inf)
        output[:, rows] = (scores.softmax(2) @ v[:, visible]).view(heads, -1, v.shape[2])
        if lse is not None:
            lse[:, rows] = each_head.logsumexp(2)
    if lse is None or sinks is None:
        return output, lse
    keys_share = (lse - sinks[:, None]).sigmoid().nan_to_num()  # it is NaN with no key and no sink
    return output.mul_(keys_share[..., None]), lse.logaddexp(sinks[:, None])


def _split_kv(
    params: AttentionParams, q: Tensor, sequence: int, start: int, stop: int, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Attends over a sequence's slots `start` to `stop - 1`, in memory that does not grow with the context.

    Without a window, every query sees all of the earlier keys, so those can be read in splits and merged by their LSE.
    """
    split = max(1, MAX_WIDENED // (params.k.shape[1] * params.k.shape[3]))
    earlier = 0 if params.window else max(stop - start - (q.shape[1] if params.causal else 1), 0)
    last_start = start + earlier // split * split
    k, v = _read(params, sequence, last_start, stop, q.dtype)
    with_lse = with_lse or last_start > start
    if q.is_cpu and not with_lse and params.sinks is None and _suits_sdpa(params, q, k):
        return _sdpa(params, q, k, v), None
    output, lse = one_sequence(q, k, v, params.scale, params.causal, params.window, params.sinks, with_lse)
    for first in range(start, last_start, split):
        k, v = _read(params, sequence, first, first + split, q.dtype)
        part, part_lse = one_sequence(q, k, v, params.scale, False, None, with_lse=True)
        assert lse is not None
        assert part_lse is not None
        output.lerp_(part, (part_lse - lse).sigmoid()[..., None])
        lse = lse.logaddexp(part_lse)
    return output, lse


def _suits_sdpa(params: AttentionParams, q: Tensor, k: Tensor) -> bool:
    """PyTorch's flash kernel for the CPU needs values as wide as keys. Each query must see a key, and the mask fit."""
    queries, keys = q.shape[1], k.shape[1]
    return (params.latent or params.v.shape[3] == k.shape[2]) and queries <= keys and queries * keys <= 4 * MAX_SCORES


def _sdpa(params: AttentionParams, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The output of `one_sequence`, in half its time on a CPU."""
    (heads, queries, head_dim), (kv_heads, keys, _) = q.shape, k.shape
    values = k if params.latent else v
    if queries == 1 or not params.causal:  # with no mask, a GQA group's heads can be the rows of one product
        grouped = q.reshape(1, kv_heads, -1, head_dim)
        output = F.scaled_dot_product_attention(grouped, k[None], values[None], scale=params.scale)
    else:
        mask, reach = None, params.window or keys
        if reach < keys or queries < keys:
            mask = q.new_ones(queries, keys, dtype=torch.bool).tril_(keys - queries).triu_(keys - queries + 1 - reach)
        output = F.scaled_dot_product_attention(
            q[None], k[None], values[None], mask, is_causal=mask is None, scale=params.scale, enable_gqa=True
        )
    output = output.reshape(heads, queries, head_dim)
    return output[..., : v.shape[2]] if params.latent else output


def _sequences(
    params: AttentionParams, spans: Sequence[Span] | None
) -> Iterator[tuple[tuple[int, slice, slice], int, int]]:
    """Where each sequence lies in `q`, and the slots at which its keys start and stop."""
    count = params.sequences
    if params.cu_seqlens_q is None:
        rows = [(sequence, slice(None), slice(None)) for sequence in range(count)]
    else:
        bounds = params.cu_seqlens_q.tolist() if spans is None else [0, *itertools.accumulate(s.length for s in spans)]
        if sorted(ends := [0, *bounds, params.q.shape[2]]) != ends:
            wanted = f"never fall, and lie within the {params.q.shape[2]} tokens"
            raise ArgumentError(f"q_starts is {params.cu_seqlens_q}; it should {wanted}")
        rows = [(0, slice(None), slice(*pair)) for pair in itertools.pairwise(bounds)]
    starts = [0] * count if params.kv_starts is None else params.kv_starts.tolist()
    if spans is not None:
        stops = [span.stop for span in spans]
    else:
        stops = [params.capacity] * count if params.kv_lengths is None else params.kv_lengths.tolist()
    return zip(rows, starts, stops, strict=True)


def _pages(params: AttentionParams, sequence: int, start: int, stop: int) -> Tensor:
    assert params.page_table is not None
    return params.page_table[sequence, start // params.k.shape[2] : (stop - 1) // params.k.shape[2] + 1]


def _check_pages(params: AttentionParams, sequence: int, start: int, stop: int) -> None:
    pages, count = _pages(params, sequence, start, stop).tolist(), params.k.shape[0]
    if min(pages) < 0 or max(pages) >= count:
        raise ArgumentError(f"page_table gives sequence {sequence} the pages {pages}; k has only 0 to {count - 1}")


def _read(params: AttentionParams, sequence: int, start: int, stop: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and the values in a sequence's slots `start` to `stop - 1`, as [kv_heads, keys, head_dim]."""
    caches, (_, heads, page_size, _) = (params.k,) if params.latent else (params.k, params.v), params.k.shape
    if params.page_table is None:
        stored = [cache[sequence, :, start:stop] for cache in caches]
    else:
        pages = _pages(params, sequence, start, stop)
        if all(cache.is_contiguous() for cache in caches):  # then one copy gathers the pages and orders them by head
            blocks = torch.arange(heads, device=pages.device)[:, None].add(pages, alpha=heads).flatten()
            stored = [cache.flatten(0, 1).index_select(0, blocks).view(heads, -1, cache.shape[3]) for cache in caches]
        else:
            stored = [cache[pages].transpose(0, 1).flatten(1, 2) for cache in caches]
        stored = [x.narrow(1, start % page_size, stop - start) for x in stored]
    k = _dequantized(stored[0], params.k_scale, dtype)
    return k, k[..., : params.v.shape[3]] if params.latent else _dequantized(stored[1], params.v_scale, dtype)


def _dequantized(x: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The values that [heads, rows, head_dim] stands for."""
    return x.to(dtype) if scales is None else x.to(dtype) * scales[:, None, None]


# ---- RoPE and the cache write


def rope_and_append(qkv: Tensor, layer: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> Tensor:
    """Adds the batch's keys and values to the cache, and returns its queries: [tokens, heads, head_dim]."""
    heads, slots = layer.heads, _Slots(batch, layer.rope)
    query, _, key, value = heads.split(qkv)
    x = torch.cat([query, key, value], 1).float()
    query, key, value = x.split_with_sizes((heads.query, heads.key_value, heads.key_value), dim=1)
    for norm, part in (layer.query_norm, query), (layer.key_norm, key):
        if norm is not None:
            weight = norm.weight if len(norm.weight) == heads.head_dim else norm.weight.view(-1, heads.head_dim)
            part.copy_(F.rms_norm(part, weight.shape, weight, norm.epsilon))
    if layer.value_epsilon is not None:
        value.copy_(F.rms_norm(value, [heads.head_dim], eps=layer.value_epsilon))
    if layer.clip is not None:
        x.clamp_(-layer.clip, layer.clip)
    slots.rotate(x[:, : heads.query + heads.key_value, : layer.rope.dim])
    for cache, new, scale in zip((keys, values), (key, value), layer.scales_of(keys), strict=True):
        slots.append(cache, new if scale is None else new / scale[:, None])
    return query.to(qkv.dtype)


def append_latents(
    heads: Tensor, latent: Tensor, layer: LatentAttention, cache: Tensor, batch: ForwardBatch, q_rope: Tensor
) -> Tensor:
    """Adds the latents to the cache, and fills `q_rope` with each query's RoPE part. Returns each token's length."""
    rank, norm, slots = layer.kv_lora_rank, layer.latent_norm, _Slots(batch, layer.rope)
    new = latent[:, None].to(torch.float32, copy=True)
    new[..., :rank] = F.rms_norm(new[..., :rank], [rank], norm.weight, norm.epsilon)
    slots.rotate(new[..., rank:].div_(layer.rope_key_scale))
    slots.append(cache[:, None], new)
    q_rope.copy_(slots.rotate(heads[..., -layer.rope.dim :].float() * layer.rope_key_scale))
    return token_lengths(batch, layer.rope)


def token_lengths(batch: ForwardBatch, rope: Rope) -> Tensor:
    """int32 [tokens]: the keys that each token sees. A position outside the context marks padding, which sees none."""
    return (batch.positions + 1).mul_(batch.positions < min(rope.context, batch.context))


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Applies RoPE in place to [tokens, heads, rope.dim], with each token's row of the table."""
    first, second = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)
    rotated = torch.complex(first, second) * torch.view_as_complex(angles)
    first.copy_(rotated.real)
    second.copy_(rotated.imag)
    return x


class _Slots:
    """The RoPE angles of a batch's rows, and the cache slots of those that are not padding."""

    def __init__(self, batch: ForwardBatch, rope: Rope) -> None:
        positions, context = batch.positions.tolist(), min(rope.context, batch.context)
        rows = [row for row, position in enumerate(positions) if 0 <= position < context]
        self._interleaved = rope.interleaved
        self._index: tuple[int | Tensor, slice, int | Tensor]
        self._rows: slice | list[int] = slice(None) if len(rows) == len(positions) else rows
        if len(positions) == len(rows) == len(batch.page_table) == 1:  # numbers index far faster than tensors
            self._angles = rope.table[positions[0]]
            page, slot = divmod(positions[0], PAGE_TOKENS)
            self._index = int(batch.page_table[0, page]), slice(None), slot
            return
        self._angles = rope.table.index_select(0, batch.positions.clamp(0, context - 1))[:, None]
        sequences = rows if batch.cu_seqlens_q is None else batch.sequence_of_row[self._rows]
        kept = batch.positions[self._rows]
        self._index = batch.page_table[sequences, kept // PAGE_TOKENS], slice(None), kept % PAGE_TOKENS

    def rotate(self, x: Tensor) -> Tensor:
        """Applies RoPE in place to [tokens, heads, rope.dim]."""
        return rotate(x, self._angles, self._interleaved)

    def append(self, cache: Tensor, new: Tensor) -> None:
        new = new if isinstance(self._rows, slice) else new[self._rows]
        cache[self._index] = (new.clamp(-FP8_MAX, FP8_MAX) if cache.dtype == FP8 else new).to(cache.dtype)
