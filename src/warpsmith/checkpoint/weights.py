"""The weights that a ModelSpec calls for, and the interface of anything that supplies them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from warpsmith.checkpoint.spec import AttentionSpec, MixtureSpec, ModelSpec
from warpsmith.formats import Weight

Shape = tuple[int, ...]


class WeightName(NamedTuple):
    """A weight's place in the decoder, whatever a file calls it."""

    role: str
    layer: int | None = None
    mixture: int | None = None

    @property
    def is_matrix(self) -> bool:
        return not self.role.endswith(("_norm", "_bias"))


class Weights(Protocol):
    def format_of(self, name: WeightName) -> str | None:
        """The format in which the weight would stay packed, or None if it is plain."""

    def read_into(self, name: WeightName, destination: Weight) -> None:
        """Fill a view of the weight's shape, in any format, with no temporary of that size on any device."""


def weight_shapes(spec: ModelSpec) -> dict[WeightName, Shape]:
    """Every weight of the model. A mixture's weights lead with its experts, even if it has only one."""
    shapes: dict[WeightName, Shape] = {WeightName("embedding"): (spec.vocabulary, spec.hidden)}
    for index, layer in enumerate(spec.layers):
        for role, shape in _attention_shapes(layer.attention, spec.hidden):
            shapes[WeightName(role, index)] = shape
        shapes[WeightName("feed_forward_norm", index)] = (spec.hidden,)
        for place, mixture in enumerate(layer.mixtures):
            for role, shape in _mixture_shapes(mixture, spec.hidden):
                shapes[WeightName(role, index, place)] = shape
    shapes[WeightName("final_norm")] = (spec.hidden,)
    if not spec.tied:
        shapes[WeightName("head")] = (spec.vocabulary, spec.hidden)
    return shapes


def _attention_shapes(spec: AttentionSpec, hidden: int) -> Iterator[tuple[str, Shape]]:
    queries, keys = spec.query_heads * spec.width, spec.key_value_heads * spec.width
    yield "attention_norm", (hidden,)
    for role, rows in (("query", queries), ("key", keys), ("value", keys)):
        yield role, (rows, hidden)
        if spec.qkv_bias:
            yield f"{role}_bias", (rows,)
        if spec.qk_norm and role != "value":
            yield f"{role}_norm", (spec.width if spec.qk_norm == "head" else rows,)
    yield "output", (hidden, queries)
    if spec.output_bias:
        yield "output_bias", (hidden,)


def _mixture_shapes(spec: MixtureSpec, hidden: int) -> Iterator[tuple[str, Shape]]:
    if spec.scoring:
        yield "router", (spec.experts, hidden)
    inner = spec.inner
    for role, rows, columns in (("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)):
        yield role, (spec.experts, rows, columns)
        if spec.bias:
            yield f"{role}_bias", (spec.experts, rows)
