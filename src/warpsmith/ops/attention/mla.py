"""`warpsmith.mla_decode`."""

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention import arguments, decode, plain
from warpsmith.ops.attention.call import FP8
from warpsmith.ops.attention.latents import as_heads
from warpsmith.ops.checks import check_activations, check_number, check_tensor, kernels_for

RANK, WIDTH = 512, 576  # a latent, and with its turned key


def mla_decode(q: Tensor, cache: Tensor, page_table: Tensor, kv_lengths: Tensor, *, scale: float) -> Tensor:
    """One step of multi-head latent attention, with the projections absorbed: softmax(scale * q c^T) c[:, :512].

    q is [batch, heads, 576] and cache [pages, page_size, 576], in the same type or FP8 E4M3. A sequence's rows c are
    the first `kv_lengths` [batch] on its pages in `page_table` [batch, pages]. The result is [batch, heads, 512].
    """
    batch, _, _ = check_activations("q", q, ["batch", "heads", WIDTH]).shape
    check_tensor("cache", cache, ["pages", "page_size", WIDTH], [q.dtype, FP8], q.device)
    check_tensor("page_table", page_table, [batch, "pages"], arguments.INDICES, q.device)
    check_tensor("kv_lengths", kv_lengths, [batch], arguments.INDICES, q.device)
    check_number("scale", scale)
    if 0 in cache.shape:
        raise ArgumentError(f"cache has shape {list(cache.shape)}; it should have a page, and slots in it")
    arguments.refuse_gradients("mla_decode", [("q", q), ("cache", cache)])
    run = _mla_op if torch.compiler.is_compiling() else _mla_decode
    output: Tensor = run(q, cache, page_table, kv_lengths, float(scale))
    return output


def _mla_decode(q: Tensor, cache: Tensor, page_table: Tensor, kv_lengths: Tensor, scale: float) -> Tensor:
    views = as_heads(q, cache, RANK)
    call = arguments.checked(*views, False, scale, None, None, None, kv_lengths, page_table, None, (None,) * 3)
    output, gpu = _results(q), kernels_for(q, q.dtype)
    if gpu is None:
        plain.attend(call, output[:, :, None], None)
    elif len(q):
        decode.attend_call(gpu, arguments.for_kernels(call, WIDTH), output, None, latent=True)
    return output


def _results(q: Tensor, *_others: object) -> Tensor:
    return q.new_empty(*q.shape[:2], RANK)


_mla_op = torch.library.custom_op("warpsmith::mla_decode", _mla_decode, mutates_args=())
_mla_op.register_fake(_results)
