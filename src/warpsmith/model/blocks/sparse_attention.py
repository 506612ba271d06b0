"""Attention over the keys that an indexer chooses for each token."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import SparseAttentionSpec
from warpsmith.model.blocks.attention import Attention
from warpsmith.model.blocks.block import Declarations, norm_weight, projection
from warpsmith.model.cache import CacheSpec, LayerCache
from warpsmith.ops.attention.sparse import (
    Indexer,
    IndexShape,
    SparseCache,
    append_sparse,
    attend_sparse,
    check_index_shape,
)
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.linear import project
from warpsmith.ops.linear.launch import MAX_PARTS
from warpsmith.ops.norm import Norm

if TYPE_CHECKING:
    from warpsmith.model.load import Loader


@dataclass(frozen=True)
class SparseAttention(Attention):
    """The rows of `qkv` are those of attention, then the indexer's queries, then its key."""

    indexer: Indexer

    def mix(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        return attend_sparse(self._project(x, norm), self.attention, self.indexer, SparseCache(*cache), batch)

    def append(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> None:
        append_sparse(self._project(x, norm), self.attention, self.indexer, SparseCache(*cache), batch)

    def _project(self, x: Tensor, norm: Norm | None) -> Tensor:
        """A file may have these five matrices in more formats than one launch takes."""
        if not isinstance(self.qkv, tuple) or len(self.qkv) <= MAX_PARTS:
            return project(x, self.qkv, norm=norm, dtype=self.dtype)
        stacks = self.qkv[:MAX_PARTS], self.qkv[MAX_PARTS:]
        return torch.cat([project(x, stack, norm=norm, dtype=self.dtype) for stack in stacks], 1)

    @staticmethod
    def weights(spec: Any, hidden: int) -> Declarations:
        yield from Attention.weights(spec, hidden)
        yield from projection("indexer.query", spec.index_heads * spec.index_dim, hidden, group="attention.qkv")
        yield from projection("indexer.key", spec.index_dim, hidden, group="attention.qkv")
        yield "indexer.query_norm", norm_weight(spec.index_dim)
        yield "indexer.key_norm", norm_weight(spec.index_dim)

    @staticmethod
    def cache_spec(spec: Any, dtype: torch.dtype, cache_dtype: torch.dtype) -> CacheSpec:
        """The indexer's keys are never FP8, whose errors would change what is chosen."""
        plain = Attention.cache_spec(spec, dtype, cache_dtype)
        return plain._replace(tensors=(*plain.tensors, *((page, dtype) for page in index_shape(spec).page_shapes)))

    @staticmethod
    def check_for_kernels(spec: Any, cache_dtype: torch.dtype) -> None:
        Attention.check_for_kernels(spec, cache_dtype)
        check_index_shape(index_shape(spec))

    @classmethod
    def load(cls, load: "Loader", spec: Any) -> Self:
        indexer = Indexer(index_shape(spec), load.norm("indexer.query_norm"), load.norm("indexer.key_norm"))
        return cls(**vars(Attention.load(load, spec)), indexer=indexer)

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        return False


def index_shape(spec: SparseAttentionSpec) -> IndexShape:
    return IndexShape(spec.index_heads, spec.index_dim, spec.group_size, spec.top_groups)
