"""The self-check of sparse attention. Each stage has its own inputs, since rounding may change what is chosen."""

from dataclasses import replace

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Inputs
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.rope import Prologue
from warpsmith.ops.attention.sparse.launch import stages
from warpsmith.ops.attention.sparse.layer import Indexer, SparseCache
from warpsmith.ops.attention.trial import made_up_batch, made_up_norm, made_up_rope
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span, pages_for
from warpsmith.ops.norm import Norm


def checked(
    gpu: jit.Gpu,
    real: SelfAttention,
    real_indexer: Indexer,
    dtype: torch.dtype,
    kv_dtype: torch.dtype,
    like: ForwardBatch,
) -> jit.Gpu:
    heads, shape, decoding = real.heads, real_indexer.shape, like.cu_seqlens_q is None
    epsilons = real_indexer.query_norm.epsilon, real_indexer.key_norm.epsilon
    spans = tuple(Span(start, 3 if decoding else 21) for start in (2 * shape.most_keys, shape.group_size - 1))

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
        layer = replace(
            real,
            rope=made_up_rope(inputs, real.rope, spans[0].stop),
            query_norm=made_up_norm(inputs, real.query_norm),
            key_norm=made_up_norm(inputs, real.key_norm),
            cache_scales=None if real.cache_scales is None else inputs.factors(2, heads.key_value),
        )
        indexer = Indexer(shape, *(Norm(inputs.factors(shape.head_dim), epsilon) for epsilon in epsilons))
        batch, pages, slots = made_up_batch(inputs, spans, decoding)
        count = sum(pages_for(span.stop) for span in spans)
        kv = (inputs.normal(count, heads.key_value, PAGE_TOKENS, heads.head_dim, dtype=kv_dtype) for _ in range(2))
        cache = SparseCache(*kv, *(inputs.normal(count, *page, dtype=dtype) for page in shape.page_shapes))
        projected = inputs.normal(len(pages), heads.total * heads.head_dim + shape.columns, dtype=dtype)
        append, choose, attend = stages(gpu)

        queries, index_queries = append(projected, layer, indexer, cache, batch)
        appended = [x.cpu()[pages, :, slots] for x in cache[:2]] + [x.cpu()[pages] for x in cache[2:]]
        # With small integers, every score is exact, and many are equal.
        whole_queries, whole_keys = (
            inputs.normal(*x.shape).round().to(dtype) for x in (index_queries, cache.group_keys)
        )
        chosen = choose(whole_queries, shape, cache._replace(group_keys=whole_keys), batch, range(len(pages)))
        output = attend(inputs.normal(*queries.shape, dtype=dtype), projected, layer, shape, cache, chosen)
        return [queries, index_queries, *appended, *chosen, output]

    key = "sparse attention", Prologue.of(real, dtype, kv_dtype), shape, epsilons, decoding
    trial = selfcheck.against_reference(run, 2 * selfcheck.BF16)
    return selfcheck.passing("sparse attention", gpu, real.rope.table.device, lambda _: key, trial)
