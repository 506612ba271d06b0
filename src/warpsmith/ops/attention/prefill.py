"""The engine's prefill on the GPU, after the prologue.

On Hopper the fused kernel takes all. Elsewhere PyTorch's flash kernel takes what it can, and the fused one the rest.
None takes the widest heads, or runs without tensor cores.
"""

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.ops.attention import arguments, fused, plain, reference
from warpsmith.ops.attention.call import MAX_ROWS, Call
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.reference import gather
from warpsmith.ops.batch import ForwardBatch, Span

MAX_WIDENED = 1 << 24  # values of earlier keys in FP32 at once


def has_kernel(gpu: jit.Gpu, attention: SelfAttention) -> bool:
    return gpu.has_tensor_cores and attention.heads.width <= arguments.WIDEST_HEAD


def attend(
    gpu: jit.Gpu, queries: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch
) -> Tensor:
    """`queries` is [tokens, heads, width], and the result [tokens, heads * width]."""
    fits = has_kernel(gpu, attention)
    if batch.spans is None or (fits and (gpu.hopper or attention.sinks is not None or keys.dtype != queries.dtype)):
        return _in_one_launch(gpu, queries, attention, keys, values, batch)
    flash_attention = _flash_attention if queries.is_cuda else reference.causal_attention
    outputs = []
    each_query = queries.split_with_sizes([span.length for span in batch.spans])
    for span, query, pages in zip(batch.spans, each_query, batch.page_table, strict=False):
        if not span.length:
            continue
        if fits:
            seen = gather(keys, values, pages, attention.first_visible(span.start), span.stop)
            outputs.append(flash_attention(query, *seen, attention.scale, attention.window))
        else:
            outputs.append(_by_products(query, attention, keys, values, pages, span))
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(queries.dtype).flatten(1)


def _in_one_launch(
    gpu: jit.Gpu, queries: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch
) -> Tensor:
    k_scale, v_scale = attention.scales_of(keys)
    call = Call(
        queries.transpose(0, 1)[None],
        keys,
        values,
        attention.scale,
        causal=True,
        window=attention.window and min(attention.window, MAX_ROWS),
        sinks=attention.sinks,
        kv_lengths=batch.kv_lengths,
        page_table=batch.page_table,
        q_starts=batch.cu_seqlens_q,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    output, _ = call.results(with_lse=False)
    if batch.spans is None:
        output.zero_()  # the kernel skips padding rows
    fused.attend(gpu, arguments.for_kernels(call), output, None)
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


def _by_products(
    query: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, pages: Tensor, span: Span
) -> Tensor:
    """In FP32, and in memory that does not grow with the context. PyTorch's own fallback would hold every score."""
    q, scale = query.transpose(0, 1).float(), attention.scale

    def read(start: int, stop: int) -> tuple[Tensor, Tensor]:
        stored = zip(gather(keys, values, pages, start, stop), attention.scales_of(keys), strict=True)
        k, v = (plain.widened(x, scales, torch.float32) for x, scales in stored)
        return k, v

    # With no window every query sees all of the earlier keys, so whole stretches of them can be taken apart.
    stretch = max(1, MAX_WIDENED // (attention.heads.key_value * attention.heads.width))
    apart = 0 if attention.window else span.start - span.start % stretch
    nearest = apart or attention.first_visible(span.start), span.stop
    output, lse = plain.one_sequence(q, *read(*nearest), scale, True, attention.window, attention.sinks, apart > 0)
    for start in range(0, apart, stretch):
        part, part_lse = plain.one_sequence(q, *read(start, start + stretch), scale, False, None, with_lse=True)
        assert lse is not None
        assert part_lse is not None
        output.lerp_(part, (part_lse - lse).sigmoid()[..., None])
        lse = lse.logaddexp(part_lse)
    return output.transpose(0, 1)
