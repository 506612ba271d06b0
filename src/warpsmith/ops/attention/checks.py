"""What `attend` asks of its arguments. Only shapes and layouts are checked: values would wait for the GPU."""

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.formats import WIDEST_LOAD
from warpsmith.ops.attention.batch import PAGE_TOKENS, Batch
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.checks import check_activations, check_tensor

WIDEST_HEAD = 256  # a warp holds 16 keys and 16 values in its registers


def check(qkv: Tensor, attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch) -> None:
    heads, spans, table = attention.heads, batch.spans, batch.page_table
    tokens = len(qkv) if spans is None else sum(span.count for span in spans)
    cache = len(keys), heads.key_value, PAGE_TOKENS, heads.width
    check_activations("qkv", qkv, (tokens, heads.total * heads.width))
    check_tensor("keys", keys, cache, [qkv.dtype], qkv.device)
    check_tensor("values", values, cache, [qkv.dtype], qkv.device)
    check_tensor("positions", batch.positions, (tokens,), [torch.int32], qkv.device)
    sequences = tokens if spans is None else len(spans)
    check_tensor("page_table", table, (sequences, "pages"), [torch.int32], qkv.device)
    if attention.rope.table.device != qkv.device:
        raise ArgumentError(f"the RoPE table is on {attention.rope.table.device}, but qkv on {qkv.device}")
    if not (keys.is_contiguous() and values.is_contiguous()):
        raise ArgumentError("keys and values are written in place, and should be contiguous")
    context = min(attention.rope.context, batch.context)
    for span in spans or ():
        if not 0 <= span.start <= span.stop <= context:
            raise ArgumentError(f"{span} should lie within the {context} positions that have a page and RoPE")


def check_for_kernels(attention: SelfAttention, keys: Tensor, values: Tensor, batch: Batch) -> None:
    width = attention.heads.width
    if width * keys.itemsize % WIDEST_LOAD or width > WIDEST_HEAD:
        raise ArgumentError(f"heads are {width} wide; on a GPU they should be a multiple of 8 up to {WIDEST_HEAD}")
    if keys.data_ptr() % WIDEST_LOAD or values.data_ptr() % WIDEST_LOAD:
        raise ArgumentError(f"keys and values should be aligned to {WIDEST_LOAD} bytes")
    if not (batch.positions.is_contiguous() and batch.page_table[:1].is_contiguous()):
        raise ArgumentError("positions and each row of page_table should be contiguous")
