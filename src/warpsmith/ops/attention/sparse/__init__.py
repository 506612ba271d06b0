"""Sparse attention, in which an indexer chooses each token's keys. It has three stages, for decode and prefill alike:

    index_and_append            the norms and RoPE of both kinds of head, and the write to the cache
    index_scores, top_groups    a score for every earlier group, and then a page table of the best
    decode_attention            over those pages, with the output gate

Only the scores grow with the context, by one short key for each group.
"""

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.ops.attention.forward import attend_on
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.sparse import launch, trial
from warpsmith.ops.attention.sparse.layer import Indexer, IndexShape, SparseCache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.checks import kernels_for, packed, without_autocast

__all__ = ["IndexShape", "Indexer", "SparseCache", "append_sparse", "attend_sparse", "check_index_shape"]

MAX_INDEX_DIM = 512  # a warp holds 16 keys in its registers
MAX_TOP_GROUPS = 8192  # a block lists them in shared memory
MAX_SCORES = 1 << 25  # in memory at once: 128 MB
MAX_ROWS = 4096  # of one round of launches


@without_autocast
def attend_sparse(
    projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> Tensor:
    """As `attend`. Each row of `projected` has the indexer's columns after the usual ones."""
    return batch.map(lambda rows, part: _attend(packed(rows), layer, indexer, cache, part), projected)


def append_sparse(
    projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> None:
    """Only the first stage, for a layer whose output is not wanted."""
    for rows, part in batch.parts:
        launch.stages(_gpu_for(projected, layer, indexer, cache, part))[0](
            packed(projected[rows]), layer, indexer, cache, part
        )


def check_index_shape(shape: IndexShape) -> None:
    """Raises unless the kernels take an indexer of this shape."""
    if shape.head_dim > MAX_INDEX_DIM or shape.top_groups > MAX_TOP_GROUPS:
        raise ArgumentError(
            f"indexer has heads of {shape.head_dim} and chooses {shape.top_groups} groups; "
            f"on a GPU those should be at most {MAX_INDEX_DIM} and {MAX_TOP_GROUPS}"
        )


def _gpu_for(
    projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> jit.Gpu | None:
    gpu = kernels_for(projected, projected.dtype)
    if gpu is None or gpu.verified:
        return gpu
    return trial.checked(gpu, layer, indexer, projected.dtype, cache.keys.dtype, batch)


def _attend(
    projected: Tensor, layer: SelfAttention, indexer: Indexer, cache: SparseCache, batch: ForwardBatch
) -> Tensor:
    """For a batch of only decode rows or only prefill rows."""
    gpu, shape = _gpu_for(projected, layer, indexer, cache, batch), indexer.shape
    append, choose, attend = launch.stages(gpu)
    queries, index_queries = append(projected, layer, indexer, cache, batch)
    if batch.spans and all(span.stop <= shape.most_keys for span in batch.spans):
        # Every key is chosen, so the prefill kernel can share its reads among the tokens.
        return attend_on(gpu, projected[:, : -shape.columns], layer, cache.keys, cache.values, batch)

    size = max(min(MAX_SCORES // launch.score_columns(shape, batch), MAX_ROWS) // batch.width, 1) * batch.width
    outputs = []
    for first in range(0, len(projected), size):
        rows = slice(first, first + size)
        chosen = choose(index_queries, shape, cache, batch, range(len(projected))[rows])
        outputs.append(attend(queries[rows], projected[rows], layer, shape, cache, chosen))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)
