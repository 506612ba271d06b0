"""Prefill on the GPU: PyTorch's flash kernel on each sequence, after the prologue."""

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention import plain, reference
from warpsmith.ops.attention.batch import Batch, gather
from warpsmith.ops.attention.call import Call
from warpsmith.ops.attention.layer import SelfAttention

MOST_SCORES = 1 << 24  # in memory at once, where there is no flash kernel


def attend(
    gpu: jit.Gpu, queries: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch
) -> Tensor:
    assert batch.spans is not None
    if attention.sinks is not None or keys.dtype != queries.dtype or attention.heads.width > 256:
        return _attend_plainly(queries, attention, keys, values, batch)
    causal_attention = _flash_attention if queries.is_cuda else reference.causal_attention
    if not gpu.matrix_units:
        causal_attention = _attention_by_products
    outputs = []
    each_query = queries.split_with_sizes([span.count for span in batch.spans])
    for span, query, pages in zip(batch.spans, each_query, batch.page_table, strict=False):
        if span.count:
            seen = gather(keys, values, pages, attention.first_visible(span.start), span.stop)
            outputs.append(causal_attention(query, *seen, attention.scale, attention.window))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(queries.dtype).flatten(1)


def _attend_plainly(queries: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch) -> Tensor:
    """What the flash kernel does not take."""
    assert batch.spans is not None
    counts, stops = zip(*((span.count, span.stop) for span in batch.spans), strict=True)
    bounds = torch.tensor([0, *counts]).cumsum(0)
    call = Call(queries.transpose(0, 1)[None], keys, values, attention.scale, True, attention.window, attention.sinks)
    call = call._replace(kv_lengths=torch.tensor(stops), page_table=batch.page_table, q_starts=bounds)
    call = call._replace(k_scale=attention.scales_of(keys)[0], v_scale=attention.scales_of(keys)[1])
    output, _ = call.results(False)
    plain.attend(call, output, None)
    return output[0].transpose(0, 1).flatten(1)


def _flash_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """`reference.causal_attention`, on the operator under `scaled_dot_product_attention`'s flash back end.

    The public function takes a window only as a mask in memory, and aligns to the last key only through a
    module that imports the whole of Dynamo. The operator does both, and shares keys among grouped heads.
    """
    windowed = window is not None and window < keys.shape[1]
    output: Tensor = torch.ops.aten._flash_attention_forward(
        query[None],
        keys.transpose(0, 1)[None],
        values.transpose(0, 1)[None],
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=len(query),
        max_k=keys.shape[1],
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=window - 1 if window and windowed else None,
        window_size_right=0 if windowed else None,
    )[0]
    return output[0]


def _attention_by_products(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    """`reference.causal_attention` from plain FP32 products, a band of queries at a time over the keys that it sees.

    PyTorch's fused kernels need matrix units, and its own fallback holds every score at once.
    """
    (tokens, heads, width), (cache_heads, length, _) = query.shape, keys.shape
    keys, values, output = keys.float(), values.float(), torch.empty_like(query)
    band, reach = max(1, MOST_SCORES // (heads * length)), window or length
    positions = torch.arange(length, device=query.device)
    for start in range(0, tokens, band):
        rows = query[start : start + band].transpose(0, 1).float() * scale
        first = length - tokens + start
        asking = slice(first, first + rows.shape[1])
        seen = slice(max(0, first + 1 - reach), asking.stop)
        age = positions[asking, None] - positions[seen]
        scores = torch.bmm(rows.reshape(cache_heads, -1, width), keys[:, seen].mT)
        scores.view(heads, *age.shape).masked_fill_((age < 0) | (age >= reach), -torch.inf)
        mixed = torch.bmm(scores.softmax(2), values[:, seen])
        output[start : start + band] = mixed.view(heads, -1, width).transpose(0, 1)
    return output
