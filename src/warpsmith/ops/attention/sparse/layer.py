"""The sizes and small weights of a layer of sparse attention, and its cache."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention.layer import SelfAttention
from warpsmith.ops.attention.params import AttentionParams
from warpsmith.ops.batch import PAGE_TOKENS
from warpsmith.ops.norm import Norm


class IndexShape(NamedTuple):
    heads: int  # of queries; they share one key
    head_dim: int
    group_size: int  # the neighbouring tokens that are scored and chosen together
    top_groups: int

    @property
    def columns(self) -> int:
        """Of a token's projection: the queries, then the key."""
        return (self.heads + 1) * self.head_dim

    @property
    def most_keys(self) -> int:
        """That a token attends to. One with no more before it sees them all."""
        return (self.top_groups + 1) * self.group_size - 1

    @property
    def page_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """Of the last two tensors of a `SparseCache`."""
        return (PAGE_TOKENS, self.head_dim), (PAGE_TOKENS // self.group_size, self.head_dim)


@dataclass(frozen=True, eq=False)
class Indexer:
    """Chooses the keys that a token attends to: the `top_groups` best whole groups, and any unfinished one.

        group's key = rope(key_norm(mean of its tokens' keys)), at the position of its first token
        score       = sum over the heads of relu(rope(query_norm(query)) . group's key)

    Of equal scores, the earlier group wins. RoPE is that of the attention.
    """

    shape: IndexShape
    query_norm: Norm  # over one head
    key_norm: Norm

    def __post_init__(self) -> None:
        if PAGE_TOKENS % self.shape.group_size:
            raise ArgumentError(f"groups have {self.shape.group_size} tokens; that should divide {PAGE_TOKENS}")


class SparseCache(NamedTuple):
    """A group's key is made whenever its last token is added. So, as with plain attention, any prefix is valid."""

    keys: Tensor  # [pages, heads, PAGE_TOKENS, head_dim], as plain attention has them
    values: Tensor
    token_keys: Tensor  # [pages, PAGE_TOKENS, the indexer's head_dim], as projected
    group_keys: Tensor  # [pages, PAGE_TOKENS / group_size, the indexer's head_dim]


class Chosen(NamedTuple):
    """What each token attends to, as a page table of its own in which a page is one group. The groups are in order."""

    table: Tensor  # int32 [tokens, top_groups + 1]: where each begins in the cache of head 0, counted in groups
    lengths: Tensor  # int32 [tokens]: the keys, which are none for a padding row
    starts: Tensor  # int32 [tokens]: how many of those lie before the batch's `first_key`, and are not seen

    def params(self, queries: Tensor, layer: SelfAttention, cache: SparseCache, group_size: int) -> AttentionParams:
        """Decode attention over those pages, for queries of [tokens, heads, head_dim]."""
        pages, heads, _, head_dim = cache.keys.shape
        shape = ((pages - 1) * heads + 1) * PAGE_TOKENS // group_size, heads, group_size, head_dim
        strides = group_size * head_dim, PAGE_TOKENS * head_dim, head_dim, 1
        k, v = (x.as_strided(shape, strides) for x in (cache.keys, cache.values))
        k_scale, v_scale = layer.scales_of(cache.keys)
        params = AttentionParams(queries[:, :, None], k, v, layer.scale, k_scale=k_scale, v_scale=v_scale)
        return params._replace(page_table=self.table, kv_starts=self.starts, kv_lengths=self.lengths)
