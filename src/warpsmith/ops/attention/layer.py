"""The sizes, options and small weights of one attention layer."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.attention.params import AttentionShape
from warpsmith.ops.batch import PAGE_TOKENS
from warpsmith.ops.checks import FLOATS, check_tensor
from warpsmith.ops.norm import Norm

SPLIT_COUNTERS = 512  # one for each sequence and block of heads; more than that fill any GPU without splits


@dataclass(frozen=True)
class Heads:
    """How many heads there are of each kind, and their size.

    A token's projection is its queries, then its keys, then its values.
    """

    query: int
    key_value: int
    head_dim: int
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies that head's output
    values_from_keys: bool = False  # the projection has no values: they start as copies of the keys

    def __post_init__(self) -> None:
        if min(self.query, self.key_value, self.head_dim) < 1 or self.query % self.key_value or self.head_dim % 2:
            raise ArgumentError(f"{self} should have whole groups of query heads, and an even head_dim")

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.query // self.key_value

    @property
    def total(self) -> int:
        """The heads in a token's projection."""
        return self.query * (1 + self.gated) + self.key_value * (2 - self.values_from_keys)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Views of the queries, gates, keys and values, each [tokens, heads, head_dim]."""
        x, first_key = torch.unflatten(qkv, 1, (self.total, self.head_dim)), self.query * (1 + self.gated)
        queries, gates = x[:, : first_key : 1 + self.gated], x[:, 1:first_key:2] if self.gated else None
        return queries, gates, x[:, first_key : first_key + self.key_value], x[:, -self.key_value :]


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary position embedding. It rotates the first `dim` columns of a head, in pairs, and leaves the rest."""

    table: Tensor  # float32 [context, dim / 2, 2]: the cosine and sine of each pair's angle
    interleaved: bool = False  # pair i is (2i, 2i + 1), not (i, i + dim / 2)

    def __post_init__(self) -> None:
        table = self.table
        if table.dtype != torch.float32 or table.shape[2:] != (2,) or not table.is_contiguous():
            found = f"{table.dtype} {list(table.shape)}"
            raise ArgumentError(f"the RoPE table is {found}; it should be contiguous float32 [context, pairs, 2]")

    @property
    def context(self) -> int:
        return self.table.shape[0]

    @property
    def dim(self) -> int:
        return 2 * self.table.shape[1]


@dataclass(frozen=True, eq=False)
class SelfAttention:
    """A self-attention layer.

    It normalises queries, keys and values, clips them to ±`clip`, applies `rope` to the first two, and attends.
    A norm spans as many columns as its weight has: one head, or all the heads of its projection.
    A token sees the last `window` keys, its own included.
    """

    heads: Heads
    scale: float
    rope: Rope
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    clip: float | None = None
    window: int | None = None
    sinks: Tensor | None = None  # float32 [query heads]: a score that joins the softmax unscaled, and has no value
    value_epsilon: float | None = None  # of a norm over each head of values, which has no weight
    cache_scales: Tensor | None = None  # float32 [2, key_value heads]: FP8 keys and values are stored divided by these
    # The decode kernel counts finished splits here, and leaves zeros behind. So a graph needs no node to clear them,
    # but a layer's decode steps must not run on two streams at once.
    split_counters: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        head_dim, device = self.heads.head_dim, self.rope.table.device
        if not 0 < self.rope.dim <= head_dim:
            raise ArgumentError(f"rope rotates {self.rope.dim} columns; it should rotate 2 to {head_dim}")
        for name, limit in ("clip", self.clip), ("window", self.window):
            if limit is not None and limit <= 0:
                raise ArgumentError(f"{name} is {limit}; it should be positive or None")
        norms = (
            ("query_norm", self.query_norm, self.heads.query),
            ("key_norm", self.key_norm, self.heads.key_value),
        )
        for name, norm, heads in norms:
            if norm and (norm.weight.shape not in ((head_dim,), (heads * head_dim,)) or norm.weight.device != device):
                found = f"{list(norm.weight.shape)} weights on {norm.weight.device}"
                raise ArgumentError(f"{name} has {found}; it should have {head_dim} or {heads * head_dim} on {device}")
        for name, shape in ("sinks", [self.heads.query]), ("cache_scales", [2, self.heads.key_value]):
            if (x := getattr(self, name)) is not None:
                _check_dense(name, x, shape, device)
        object.__setattr__(self, "split_counters", torch.zeros(SPLIT_COUNTERS, dtype=torch.int32, device=device))

    def decode_shape(self, dtype: torch.dtype, kv_dtype: torch.dtype) -> AttentionShape:
        """The shape of its decode kernel, which has RoPE fused in."""
        heads = self.heads
        sizes = heads.query, heads.key_value, heads.head_dim, heads.head_dim
        return AttentionShape(dtype, kv_dtype, *sizes, PAGE_TOKENS, fused_rope=True)

    def scales_of(self, cache: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The factors that dequantise each head of cached keys, and of cached values."""
        scales = self.cache_scales
        return (None, None) if scales is None or cache.itemsize > 1 else (scales[0], scales[1])


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """DeepSeek's multi-head latent attention (MLA). A token is cached as one latent, and one RoPE key for all heads.

    A head's key is the normalised latent times its `key_up`, followed by the RoPE key. Its value is its `value_up`
    times the latent.
    """

    scale: float
    rope: Rope  # for the last `rope.dim` columns of a query
    latent_norm: Norm
    key_up: Tensor  # [heads, kv_lora_rank, qk_nope_dim]
    value_up: Tensor  # [heads, head_dim_v, kv_lora_rank]
    rope_key_scale: float = 1.0  # the cached RoPE key is divided by it, and the RoPE part of each query multiplied

    def __post_init__(self) -> None:
        device = self.rope.table.device
        heads, kv_lora_rank, _ = check_tensor(
            "key_up", self.key_up, ["heads", "kv_lora_rank", "qk_nope_dim"], FLOATS, device
        ).shape
        check_tensor("value_up", self.value_up, [heads, "head_dim_v", kv_lora_rank], [self.key_up.dtype], device)
        _check_dense("latent_norm", self.latent_norm.weight, [kv_lora_rank], device)

    @property
    def heads(self) -> int:
        return self.key_up.shape[0]

    @property
    def kv_lora_rank(self) -> int:
        return self.key_up.shape[1]


def _check_dense(name: str, value: Tensor, shape: list[int], device: torch.device) -> None:
    if not check_tensor(name, value, shape, [torch.float32], device).is_contiguous():
        raise ArgumentError(f"{name} has the strides {list(value.stride())}; it should be contiguous")
