"""The three stages of sparse attention in plain PyTorch: the specification, and the CPU's back end."""

import torch
from torch import Tensor

from warpsmith.ops.attention import dispatch, reference
from warpsmith.ops.attention.layer import Rope, SelfAttention
from warpsmith.ops.attention.sparse.layer import Chosen, Indexer, IndexShape, SparseCache
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.ops.norm import Norm


def index_and_append(
    projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> tuple[Tensor, Tensor]:
    """Adds the batch to the cache. Returns attention's queries and the indexer's, each [tokens, heads, head_dim]."""
    shape, size = indexer.shape, indexer.shape.group_size
    queries = reference.rope_and_append(projected[:, : -shape.columns], layer, *cache[:2], batch.by_token)
    index = projected[:, -shape.columns :].reshape(len(projected), -1, shape.head_dim)
    for sequence, rows, span in batch.read_spans():
        pages, positions = batch.page_table[sequence], torch.arange(span.start, span.stop)
        cache.token_keys[pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS] = index[rows, -1]
        firsts = torch.arange(span.start // size, span.stop // size) * size
        where = pages[firsts // PAGE_TOKENS], firsts % PAGE_TOKENS // size
        means = torch.unflatten(cache.token_keys, 1, (-1, size))[where].float().mean(1, keepdim=True)
        cache.group_keys[where] = _embed(means, indexer.key_norm, layer.rope, firsts)[:, 0].to(projected.dtype)
    index_queries = _embed(index[:, :-1].float(), indexer.query_norm, layer.rope, batch.positions.clamp(min=0))
    return queries, index_queries.to(projected.dtype)


def choose(index_queries: Tensor, shape: IndexShape, cache: SparseCache, batch: ForwardBatch, rows: range) -> Chosen:
    """For some `rows` of the batch."""
    size, page_groups = shape.group_size, PAGE_TOKENS // shape.group_size
    table = batch.positions.new_zeros(len(rows), shape.top_groups + 1)
    lengths, starts = batch.positions.new_zeros(2, len(rows))
    for sequence, own, span in batch.read_spans():
        groups = torch.arange((span.stop - 1) // size + 1)
        pages = batch.page_table[sequence, groups // page_groups]
        keys = cache.group_keys[pages, groups % page_groups].float()
        places = pages * cache.keys.shape[1] * page_groups + groups % page_groups
        for row in range(max(own.start, rows.start), min(own.stop, rows.stop)):
            whole, rest = divmod(span.start + row - own.start + 1, size)
            scores = (keys[:whole] @ index_queries[row].float().T).relu().sum(1)
            best = scores.argsort(descending=True, stable=True)[: shape.top_groups].sort().values
            chosen = torch.cat([best, groups[whole : whole + (rest > 0)]])
            table[row - rows.start, : len(chosen)], lengths[row - rows.start] = places[chosen], len(best) * size + rest
            starts[row - rows.start] = batch.first_key * (chosen[0] == 0)
    return Chosen(table, lengths, starts)


def attend_chosen(
    queries: Tensor, projected: Tensor, layer: SelfAttention, shape: IndexShape, cache: SparseCache, chosen: Chosen
) -> Tensor:
    """Attention and its output gate: [tokens, heads * head_dim]."""
    output = dispatch.run(None, chosen.params(queries, layer, cache, shape.group_size))[0][:, :, 0]
    gates = layer.heads.split(projected[:, : -shape.columns])[1]
    return (output if gates is None else (gates.float().sigmoid() * output).to(output.dtype)).flatten(1)


def _embed(x: Tensor, norm: Norm, rope: Rope, positions: Tensor) -> Tensor:
    """The norm and RoPE of float32 [tokens, heads, head_dim]."""
    x = torch.rms_norm(x, norm.weight.shape, norm.weight, norm.epsilon)
    reference.rotate(x[..., : rope.dim], rope.table[positions, None], rope.interleaved)
    return x
