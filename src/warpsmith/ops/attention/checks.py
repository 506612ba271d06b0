"""What `attend` asks of its arguments. Only shapes and layouts are checked: values would wait for the GPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import MAX_LOAD_BYTES
from warpsmith.ops.attention.call import FP8
from warpsmith.ops.attention.layer import LatentAttention, Rope, SelfAttention
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch
from warpsmith.ops.checks import check_activations, check_tensor

WIDEST_HEAD = 512  # a block's warps hold 16 keys and 16 values in their registers
WIDEST_LATENT = 768  # with its turned key


def check(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: ForwardBatch) -> None:
    heads = attention.heads
    check_activations("qkv", qkv, (len(qkv), heads.total * heads.width))
    _check_cache("keys", keys, ["pages", heads.key_value, PAGE_TOKENS, heads.width], [qkv.dtype, FP8], qkv)
    _check_cache("values", values, keys.shape, [keys.dtype], qkv)
    _check_batch(batch, attention.rope, qkv)


def check_latent(query: Tensor, latent: Tensor, attention: LatentAttention, cache: Tensor, batch: ForwardBatch) -> None:
    rotated, key_up = attention.rope.rotated, attention.key_up
    check_activations("query", query, (len(query), attention.heads * (key_up.shape[2] + rotated)))
    check_tensor("key_up", key_up, key_up.shape, [query.dtype], query.device)
    check_tensor("latent", latent, (len(query), attention.rank + rotated), [query.dtype, torch.float32], query.device)
    _check_cache("cache", cache, ["pages", PAGE_TOKENS, attention.rank + rotated], [query.dtype, FP8], query)
    _check_batch(batch, attention.rope, query)


def check_head_width(width: int, cache_dtype: torch.dtype) -> None:
    """Raise unless the kernels take heads of this width."""
    if width % (piece := MAX_LOAD_BYTES // cache_dtype.itemsize) or width > WIDEST_HEAD:
        wanted = f"a multiple of {piece} up to {WIDEST_HEAD}"
        raise ArgumentError(f"heads are {width} wide; on a GPU they should be {wanted}")


def check_latent_widths(rank: int, rotated: int, cache_dtype: torch.dtype) -> None:
    """Raise unless the kernels take latents of this rank, with turned keys of this width."""
    if rank % (piece := MAX_LOAD_BYTES // cache_dtype.itemsize) or rotated % piece or rank + rotated > WIDEST_LATENT:
        wanted = f"multiples of {piece}, up to {WIDEST_LATENT} together"
        raise ArgumentError(f"latents are {rank} + {rotated} wide; on a GPU those should be {wanted}")


def check_for_kernels(batch: ForwardBatch, *caches: Tensor) -> None:
    if any(cache.data_ptr() % MAX_LOAD_BYTES for cache in caches):
        raise ArgumentError(f"the cache should be aligned to {MAX_LOAD_BYTES} bytes")
    if not (batch.positions.is_contiguous() and batch.page_table[:1].is_contiguous()):
        raise ArgumentError("positions and each row of page_table should be contiguous")


def _check_cache(name: str, cache: Tensor, shape: Sequence[int | str], dtypes: list[torch.dtype], x: Tensor) -> None:
    if not check_tensor(name, cache, shape, dtypes, x.device).is_contiguous():
        raise ArgumentError(f"{name} is written in place, and should be contiguous")


def _check_batch(batch: ForwardBatch, rope: Rope, x: Tensor) -> None:
    check_tensor("positions", batch.positions, (len(x),), [torch.int32], x.device)
    sequences = len(x) if batch.cu_seqlens_q is None else "sequences"
    check_tensor("page_table", batch.page_table, (sequences, "pages"), [torch.int32], x.device)
    if rope.table.device != x.device:
        raise ArgumentError(f"the RoPE table is on {rope.table.device}, but the input on {x.device}")
    context = min(rope.context, batch.context)
    for span in batch.spans or ():
        if not 0 <= span.start <= span.stop <= context:
            raise ArgumentError(f"{span} should lie within the {context} positions that have a page and RoPE")
    if batch.spans is not None and batch.num_decode + sum(span.length for span in batch.spans) != len(x):
        raise ArgumentError(f"the input has {len(x)} rows; it should have one for each of the batch's tokens")
