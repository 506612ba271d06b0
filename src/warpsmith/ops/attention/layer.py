"""What a model says about one self-attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.checks import FLOATS, check_tensor
from warpsmith.ops.norm import Norm


@dataclass(frozen=True)
class Heads:
    """How many heads there are of each kind, and the values in each.

    A token's projection is its queries, then its keys, then its values.
    """

    query: int
    key_value: int
    width: int
    gated: bool = False  # each query is followed by a gate, whose sigmoid multiplies that head's output
    values_from_keys: bool = False  # the projection has no values: they start as copies of the keys

    def __post_init__(self) -> None:
        if min(self.query, self.key_value, self.width) < 1 or self.query % self.key_value or self.width % 2:
            raise ArgumentError(f"{self} should have whole groups of query heads, and an even width")

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.query // self.key_value

    @property
    def total(self) -> int:
        """The heads in a token's projection."""
        return self.query * (1 + self.gated) + self.key_value * (2 - self.values_from_keys)

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        """Views of the queries, gates, keys and values, each [tokens, heads, width]."""
        x, first_key = torch.unflatten(qkv, 1, (self.total, self.width)), self.query * (1 + self.gated)
        queries, gates = x[:, : first_key : 1 + self.gated], x[:, 1:first_key:2] if self.gated else None
        return queries, gates, x[:, first_key : first_key + self.key_value], x[:, -self.key_value :]


@dataclass(frozen=True, eq=False)
class Rope:
    """Rotary positions. They turn the first `rotated` values of a head, in pairs, and leave the rest."""

    table: Tensor  # float32 [context, rotated / 2, 2]: the cosine and sine of each pair's angle
    interleaved: bool = False  # pair i is (2i, 2i + 1), not (i, i + rotated / 2)

    def __post_init__(self) -> None:
        table = self.table
        if table.dtype != torch.float32 or table.shape[2:] != (2,) or not table.is_contiguous():
            found = f"{table.dtype} {list(table.shape)}"
            raise ArgumentError(f"the RoPE table is {found}; it should be contiguous float32 [context, pairs, 2]")

    @property
    def context(self) -> int:
        return self.table.shape[0]

    @property
    def rotated(self) -> int:
        return 2 * self.table.shape[1]


@dataclass(frozen=True, eq=False)
class SelfAttention:
    """Normalise queries, keys and values, clip them to ±`clip`, apply `rope` to the first two, and attend.

    A norm spans as many values as it has gains: one head, or all the heads of its projection.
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
    value_epsilon: float | None = None  # of a norm over each head of values, which has no gains
    cache_scales: Tensor | None = None  # float32 [2, key_value heads]: FP8 keys and values are stored divided by these

    def __post_init__(self) -> None:
        width, device = self.heads.width, self.rope.table.device
        if not 0 < self.rope.rotated <= width:
            raise ArgumentError(f"rope turns {self.rope.rotated} values; it should turn 2 to {width}")
        for name, limit in ("clip", self.clip), ("window", self.window):
            if limit is not None and limit <= 0:
                raise ArgumentError(f"{name} is {limit}; it should be positive or None")
        norms = (
            ("query_norm", self.query_norm, self.heads.query),
            ("key_norm", self.key_norm, self.heads.key_value),
        )
        for name, norm, heads in norms:
            if norm and (norm.weight.shape not in ((width,), (heads * width,)) or norm.weight.device != device):
                found = f"{list(norm.weight.shape)} gains on {norm.weight.device}"
                raise ArgumentError(f"{name} has {found}; it should have {width} or {heads * width} on {device}")
        for name, shape in ("sinks", [self.heads.query]), ("cache_scales", [2, self.heads.key_value]):
            if (x := getattr(self, name)) is not None:
                _check_dense(name, x, shape, device)

    def scales_of(self, cache: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """What each head of stored keys, and of stored values, is to be multiplied by."""
        scales = self.cache_scales
        return (None, None) if scales is None or cache.itemsize > 1 else (scales[0], scales[1])

    def first_visible(self, position: int) -> int:
        return 0 if self.window is None else max(position + 1 - self.window, 0)


@dataclass(frozen=True, eq=False)
class LatentAttention:
    """DeepSeek's multi-head latent attention. A token is cached as one latent, and one turned key for all heads.

    A head's key is the normalised latent times its `key_up`, followed by the turned key. Its value is its `value_up`
    times the latent.
    """

    scale: float
    rope: Rope  # turns the last `rope.rotated` values of a query
    latent_norm: Norm
    key_up: Tensor  # [heads, rank, the values of a key that are not turned]
    value_up: Tensor  # [heads, value width, rank]
    rope_key_scale: float = 1.0  # the cached RoPE key is divided by it, and the RoPE part of each query multiplied

    def __post_init__(self) -> None:
        device = self.rope.table.device
        heads, rank, _ = check_tensor("key_up", self.key_up, ["heads", "rank", "width"], FLOATS, device).shape
        check_tensor("value_up", self.value_up, [heads, "width", rank], [self.key_up.dtype], device)
        _check_dense("latent_norm", self.latent_norm.weight, [rank], device)

    @property
    def heads(self) -> int:
        return self.key_up.shape[0]

    @property
    def rank(self) -> int:
        return self.key_up.shape[1]


def _check_dense(name: str, value: Tensor, shape: list[int], device: torch.device) -> None:
    if not check_tensor(name, value, shape, [torch.float32], device).is_contiguous():
        raise ArgumentError(f"{name} has the strides {list(value.stride())}; it should be contiguous")
