"""A decoder layer's attention, from the projections of its input to the input of its output projection.

Only shapes and layouts are checked here, since reading values would wait for the GPU.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.ops.attention import decode, dispatch, mla, reference, trial
from warpsmith.ops.attention.layer import LatentAttention, Rope, SelfAttention
from warpsmith.ops.attention.params import FP8, MAX_HEAD_DIM, MAX_LATENT_DIM, MAX_ROWS, AttentionParams
from warpsmith.ops.attention.rope import rope_and_append
from warpsmith.ops.attention.select import DecodeConfig, has_kernel, select
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.ops.checks import check_activations, check_tensor, kernels_for, packed, without_autocast
from warpsmith.ops.cpu import cpu_for


@without_autocast
def attend(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> Tensor:
    """Adds the batch's keys and values to the cache, and attends over it: [tokens, heads.query * head_dim].

    `qkv` is [tokens, heads.total * head_dim]. `keys` and `values` are [pages, heads.key_value, PAGE_TOKENS, head_dim],
    in its type or FP8.

    Decode rows read the batch and the cache while the Warpsmith kernel before them still runs (PDL). That kernel may
    write `qkv`, but neither of those.
    """
    batch, heads = batch.windowed if attention.window else batch, attention.heads
    check_activations("qkv", qkv, ("tokens", heads.total * heads.head_dim))
    _check_cache("keys", keys, ["pages", heads.key_value, PAGE_TOKENS, heads.head_dim], [qkv.dtype, FP8], qkv)
    _check_cache("values", values, keys.shape, [keys.dtype], qkv)
    _check_batch(batch, attention.rope, qkv)
    if gpu := kernels_for(qkv, qkv.dtype):
        check_head_dim(heads.head_dim, keys.dtype)
        _check_for_kernels(batch, keys, values)
    if len(qkv) == 0:
        return qkv.new_empty(0, heads.query * heads.head_dim)
    if (cpu := cpu_for(qkv.device, qkv.dtype)) and cpu.can_attend(attention, keys.dtype):
        return cpu.attend(qkv, attention, (keys, values), batch).to(qkv.dtype)
    return batch.map(lambda rows, part: attend_on(gpu, rows, attention, keys, values, part), qkv)


def attend_on(
    gpu: jit.Gpu | None, qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch
) -> Tensor:
    """`attend`, unchecked, for a batch of only decode rows or only prefill rows. With no `gpu` it is the reference."""
    if gpu is not None and not gpu.verified:
        gpu = trial.checked_layer(gpu, attend_on, qkv, attention, keys.dtype, batch)
    if gpu is None and batch.width > 1:
        return batch.map_as_prefill(lambda rows, part: attend_on(None, rows, attention, keys, values, part), qkv)
    if gpu is None:
        queries = reference.rope_and_append(qkv, attention, keys, values, batch)
    elif batch.cu_seqlens_q is None:
        config = select(gpu, attention.decode_shape(qkv.dtype, keys.dtype), len(qkv))
        assert isinstance(config, DecodeConfig)
        return decode.launch_with_rope(gpu, config, packed(qkv), attention, keys, values, batch)
    else:
        queries = rope_and_append(gpu, packed(qkv), attention, keys, values, batch)
        if batch.spans is None and needs_spans(gpu, attention):
            batch = batch.by_token

    decoding, (k_scale, v_scale) = batch.cu_seqlens_q is None, attention.scales_of(keys)
    params = AttentionParams(
        queries[:, :, None] if decoding else queries.transpose(0, 1)[None],
        keys,
        values,
        attention.scale,
        causal=True,
        window=attention.window and min(attention.window, MAX_ROWS),
        sinks=attention.sinks,
        kv_starts=batch.kv_starts,
        kv_lengths=reference.token_lengths(batch, attention.rope) if decoding else batch.kv_lengths,
        page_table=batch.page_table,
        cu_seqlens_q=batch.cu_seqlens_q,
        k_scale=k_scale,
        v_scale=v_scale,
    )
    output = dispatch.run(gpu, params, spans=batch.spans)[0].transpose(1, 2).reshape(len(qkv), -1)
    gates = attention.heads.split(qkv)[1] if attention.heads.gated else None
    return output if gates is None else gates.float().sigmoid().flatten(1).mul_(output).to(qkv.dtype)


@without_autocast
def attend_latent(
    query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch
) -> Tensor:
    """Adds the batch's latents to the cache, and attends over it (MLA): [tokens, heads * head_dim_v].

    `query` is [tokens, heads * (qk_nope_dim + rope.dim)], and `latent` is [tokens, kv_lora_rank + rope.dim], in the
    same type or float32. `cache` is [pages, PAGE_TOKENS, kv_lora_rank + rope.dim], in that of `query` or FP8.
    """
    rope_dim, key_up = attention.rope.dim, attention.key_up
    columns = attention.kv_lora_rank + rope_dim
    check_activations("query", query, ("tokens", attention.heads * (key_up.shape[2] + rope_dim)))
    check_tensor("key_up", key_up, key_up.shape, [query.dtype], query.device)
    check_tensor("latent", latent, (len(query), columns), [query.dtype, torch.float32], query.device)
    _check_cache("cache", cache, ["pages", PAGE_TOKENS, columns], [query.dtype, FP8], query)
    _check_batch(batch, attention.rope, query)
    if gpu := kernels_for(query, query.dtype):
        check_latent_dims(attention.kv_lora_rank, rope_dim, cache.dtype)
        _check_for_kernels(batch, cache)
    if len(query) == 0:
        return query.new_empty(0, attention.heads * attention.value_up.shape[1])

    def attend_rows(query: Tensor, latent: Tensor, part: ForwardBatch) -> Tensor:
        if gpu is None:
            return mla.absorbed(gpu, query, latent, attention, cache, part)
        if part.spans is None:
            return mla.absorbed(gpu, query, latent, attention, cache, part.by_token)
        return mla.expanded(gpu, query, latent, attention, cache, part)

    return (batch.map_as_prefill if gpu is None and batch.width > 1 else batch.map)(attend_rows, query, latent)


def append_kv(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> None:
    """The first half of `attend`, unchecked, for a layer whose output is not wanted."""
    gpu, batch = kernels_for(qkv, qkv.dtype), batch.windowed if attention.window else batch
    for rows, part in (batch.by_token if batch.width > 1 else batch).parts:
        if gpu is None:
            reference.rope_and_append(qkv[rows], attention, keys, values, part)
        else:
            rope_and_append(gpu, packed(qkv[rows]), attention, keys, values, part)


def append_latents(latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch) -> None:
    """The same of `attend_latent`."""
    for rows, part in (batch.by_token if batch.width > 1 else batch).parts:
        mla.append(kernels_for(latent, attention.key_up.dtype), latent[rows], attention, cache, part)


def needs_spans(gpu: jit.Gpu, attention: SelfAttention | LatentAttention) -> bool:
    """Whether a prefill without `ForwardBatch.spans` falls back to reading the whole context once for each token."""
    return isinstance(attention, LatentAttention) or not has_kernel(gpu, decode_rows=None)


def check_head_dim(head_dim: int, kv_dtype: torch.dtype) -> None:
    """Raises unless the kernels take heads of this size."""
    if head_dim % (vec := MAX_LOAD_BYTES // kv_dtype.itemsize) or head_dim > MAX_HEAD_DIM:
        raise ArgumentError(
            f"heads are {head_dim} wide; on a GPU they should be a multiple of {vec} up to {MAX_HEAD_DIM}"
        )


def check_latent_dims(kv_lora_rank: int, rope_dim: int, kv_dtype: torch.dtype) -> None:
    """Raises unless the kernels take latents and RoPE keys of these sizes."""
    vec = MAX_LOAD_BYTES // kv_dtype.itemsize
    if kv_lora_rank % vec or rope_dim % vec or kv_lora_rank + rope_dim > MAX_LATENT_DIM:
        wanted = f"multiples of {vec}, up to {MAX_LATENT_DIM} together"
        raise ArgumentError(f"latents are {kv_lora_rank} + {rope_dim} wide; on a GPU those should be {wanted}")


def _check_for_kernels(batch: ForwardBatch, *caches: Tensor) -> None:
    if any(cache.data_ptr() % MAX_LOAD_BYTES for cache in caches):
        raise ArgumentError(f"the cache should be aligned to {MAX_LOAD_BYTES} bytes")
    if not (batch.positions.is_contiguous() and batch.page_table[:1].is_contiguous()):
        raise ArgumentError("positions and each row of page_table should be contiguous")


def _check_cache(name: str, cache: Tensor, shape: Sequence[int | str], dtypes: list[torch.dtype], x: Tensor) -> None:
    if not check_tensor(name, cache, shape, dtypes, x.device).is_contiguous():
        raise ArgumentError(f"{name} is written in place, and should be contiguous")


def _check_batch(batch: ForwardBatch, rope: Rope, x: Tensor) -> None:
    check_tensor("positions", batch.positions, (len(x),), [torch.int32], x.device)
    sequences = len(x) // batch.width if batch.cu_seqlens_q is None else "sequences"
    check_tensor("page_table", batch.page_table, (sequences, "pages"), [torch.int32], x.device)
    if rope.table.device != x.device:
        raise ArgumentError(f"the RoPE table is on {rope.table.device}, but the input on {x.device}")
    context = min(rope.context, batch.context)
    for span in batch.spans or ():
        if not 0 <= span.start <= span.stop <= context:
            raise ArgumentError(f"{span} should lie within the {context} positions that have a page and RoPE")
    if batch.spans is not None and batch.num_decode + sum(span.length for span in batch.spans) != len(x):
        raise ArgumentError(f"the input has {len(x)} rows; it should have one for each of the batch's tokens")
