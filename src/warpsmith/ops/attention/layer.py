"""What a model says about one self-attention layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warpsmith.errors import ArgumentError
from warpsmith.ops.norm import Norm


@dataclass(frozen=True)
class Heads:
    """How many heads there are of each kind, and the values in each."""

    query: int
    key_value: int
    width: int

    def __post_init__(self) -> None:
        if min(self.query, self.key_value, self.width) < 1 or self.query % self.key_value or self.width % 2:
            raise ArgumentError(f"{self} should have whole groups of query heads, and an even width")

    @property
    def group(self) -> int:
        """The query heads that share one head of keys and values."""
        return self.query // self.key_value

    @property
    def total(self) -> int:
        """The heads in a token's projection: its queries, then its keys, then its values."""
        return self.query + 2 * self.key_value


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
    """Normalise queries and keys, clip them and the values to ±`clip`, apply `rope`, and attend.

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
            if norm and (norm.gain.shape not in ((width,), (heads * width,)) or norm.gain.device != device):
                found = f"{list(norm.gain.shape)} gains on {norm.gain.device}"
                raise ArgumentError(f"{name} has {found}; it should have {width} or {heads * width} on {device}")

    def first_visible(self, position: int) -> int:
        return 0 if self.window is None else max(position + 1 - self.window, 0)
