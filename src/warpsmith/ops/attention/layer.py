"""What a model says about one self-attention layer."""

from dataclasses import dataclass

from torch import Tensor

from warpsmith.ops.norm import Norm


@dataclass(frozen=True)
class Heads:
    """How many heads there are of each kind, and the values in each."""

    query: int
    key_value: int
    width: int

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

    def first_visible(self, position: int) -> int:
        return 0 if self.window is None else max(position + 1 - self.window, 0)
