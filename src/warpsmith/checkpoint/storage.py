"""The ways in which a file's tensors hold a weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warpsmith.checkpoint.spec import DeltaSpec, LatentSpec
from warpsmith.checkpoint.weights import Shape

DELTA_ROWS = ("delta_query", "delta_key", "delta_value", "delta_gate")
DELTA_RATES = ("delta_strength", "delta_decay")


class Share(NamedTuple):
    """A tensor's rows are runs of `sizes`, over and over. The weight is the run at `place` of each repeat."""

    sizes: tuple[int, ...]
    place: int


class Derived(NamedTuple):
    """A small weight that is a function of a whole tensor of `shape`, taken in FP32."""

    shape: Shape
    function: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Storage:
    pattern: str  # a tensor's name, with {} where an expert's number goes
    per_expert: bool = False  # a tensor for each expert, or for a dense MLP's only one
    share: Share | None = None
    derived: Derived | None = None
    transposed: bool = False  # unless it is MXFP4

    def tensors(self, experts: int) -> list[str]:
        return [self.pattern.format(expert) for expert in range(experts if self.per_expert else 1)]

    def shape(self, weight: Shape) -> Shape:
        """Of each of those tensors, once any transposition is undone."""
        if self.derived:
            return self.derived.shape
        if self.share:
            (*leading, rows, width), (sizes, place) = weight, self.share
            return (*leading, rows // sizes[place] * sum(sizes), width)
        return weight[1:] if self.per_expert else weight


def half(tensor: str, role: str, rows: int, *, transposed: bool = False) -> Storage:
    """Of gate and up, which take turns of so many `rows`."""
    return Storage(tensor, share=Share((rows, rows), ("gate", "up").index(role)), transposed=transposed)


def latent_half(tensor: str, role: str, spec: LatentSpec) -> Storage:
    """Of the matrix that expands a latent to each head's key and then its value."""

    def take(matrix: Tensor) -> Tensor:
        heads = matrix.view(spec.heads, -1, spec.rank)
        return heads[:, : spec.plain_width].mT if role == "key_up" else heads[:, spec.plain_width :]

    return Storage(tensor, derived=Derived((spec.heads * (spec.plain_width + spec.value_width), spec.rank), take))


def delta_in_turn(tensor: str, role: str, spec: DeltaSpec) -> Storage:
    """Of all the queries, then all the keys, then all the values."""
    return Storage(tensor, share=Share((spec.keys, spec.keys, spec.values), DELTA_ROWS.index(role)))


def delta_by_group(tensor: str, role: str, spec: DeltaSpec) -> Storage:
    """Of Qwen3-Next's two projections, in which a key head's rows are followed by those of its value heads."""
    group = spec.value_heads // spec.key_heads
    if role in DELTA_RATES:
        return Storage(tensor, share=Share((group, group), DELTA_RATES.index(role)))
    values = group * spec.value_width
    return Storage(tensor, share=Share((spec.key_width, spec.key_width, values, values), DELTA_ROWS.index(role)))
