"""The weights that a ModelSpec calls for, and the interface of anything that supplies them."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from warpsmith.checkpoint.spec import AttentionSpec, DeltaSpec, LatentSpec, LayerSpec, MixtureSpec, ModelSpec
from warpsmith.formats import Weight

Shape = tuple[int, ...]
Roles = Iterator[tuple[str, Shape]]

# Like the norms' gains, these few numbers meet FP32 values.
_EXACT = ("sinks", "selection_offset", "convolution", "decay_rate", "decay_offset", "expert_scales", "stream_scale")
# Matrices that are applied head by head, and those of one row a head, which set how fast a state forgets.
_UNPACKED = ("key_up", "value_up", "delta_strength", "delta_decay")


class WeightName(NamedTuple):
    """A weight's place in the decoder, whatever a file calls it."""

    role: str
    layer: int | None = None
    mixture: int | None = None

    @property
    def is_exact(self) -> bool:
        """Whether it is held in FP32, whatever the model's type."""
        return self.role.endswith("_norm") or self.role in _EXACT

    @property
    def can_pack(self) -> bool:
        return not (self.is_exact or self.role.endswith("_bias") or self.role in _UNPACKED)

    @property
    def role_and_kind(self) -> tuple[str, str]:
        """A bias is named after its matrix."""
        return self.role.removesuffix("_bias"), "bias" if self.role.endswith("_bias") else "weight"


class Weights(Protocol):
    def format_of(self, name: WeightName) -> str | None:
        """The format in which the weight would stay packed, or None if it is plain."""

    def read_into(self, name: WeightName, destination: Weight) -> None:
        """Fill a view of the weight's shape, in any format, with no temporary of that size on any device."""


def weight_shapes(spec: ModelSpec) -> dict[WeightName, Shape]:
    """Every weight of the model. A mixture's weights lead with its experts, even if it has only one."""
    shapes: dict[WeightName, Shape] = {WeightName("embedding"): (spec.vocabulary, spec.hidden)}
    for index, layer in enumerate(spec.layers):
        for role, shape in _layer_shapes(layer, spec.hidden):
            shapes[WeightName(role, index)] = shape
        for place, mixture in enumerate(layer.mixtures):
            for role, shape in _mixture_shapes(mixture, spec.hidden, layer.sandwiched):
                shapes[WeightName(role, index, place)] = shape
    shapes[WeightName("final_norm")] = (spec.hidden,)
    if not spec.tied:
        shapes[WeightName("head")] = (spec.vocabulary, spec.hidden)
    return shapes


def _layer_shapes(spec: LayerSpec, hidden: int) -> Roles:
    yield "attention_norm", (hidden,)
    match spec.attention:
        case AttentionSpec():
            yield from _attention_shapes(spec.attention, hidden)
        case LatentSpec():
            yield from _latent_shapes(spec.attention, hidden)
        case DeltaSpec():
            yield from _delta_shapes(spec.attention, hidden)
    if spec.sandwiched:
        yield from (("after_attention_norm", (hidden,)), ("after_feed_forward_norm", (hidden,)), ("stream_scale", (1,)))
    else:
        yield "feed_forward_norm", (hidden,)


def _projection(role: str, rows: int, columns: int, bias: bool = False) -> Roles:
    yield role, (rows, columns)
    if bias:
        yield f"{role}_bias", (rows,)


def _attention_shapes(spec: AttentionSpec, hidden: int) -> Roles:
    queries, keys = spec.query_heads * spec.width, spec.key_value_heads * spec.width
    for role, rows in (("query", queries * (1 + spec.gated)), ("key", keys)):
        yield from _projection(role, rows, hidden, spec.qkv_bias)
        if spec.qk_norm:
            yield f"{role}_norm", (spec.width if spec.qk_norm == "head" else rows,)
    if not spec.keys_as_values:
        yield from _projection("value", keys, hidden, spec.qkv_bias)
    if spec.sinks:
        yield "sinks", (spec.query_heads,)
    yield from _projection("output", hidden, queries, spec.output_bias)


def _latent_shapes(spec: LatentSpec, hidden: int) -> Roles:
    queries = spec.heads * (spec.plain_width + spec.rotated_width)
    if spec.query_rank is None:
        yield "query", (queries, hidden)
    else:
        yield from _projection("query_down", spec.query_rank, hidden, spec.bias)
        yield "query_down_norm", (spec.query_rank,)
        yield "query_up", (queries, spec.query_rank)
    yield from _projection("latent", spec.rank + spec.rotated_width, hidden, spec.bias)
    yield "latent_norm", (spec.rank,)
    yield "key_up", (spec.heads, spec.rank, spec.plain_width)
    yield "value_up", (spec.heads, spec.value_width, spec.rank)
    yield from _projection("output", hidden, spec.heads * spec.value_width, spec.bias)


def _delta_shapes(spec: DeltaSpec, hidden: int) -> Roles:
    keys, values, heads = spec.keys, spec.values, spec.value_heads
    rows = {"query": keys, "key": keys, "value": values, "gate": values, "strength": heads, "decay": heads}
    yield from ((f"delta_{role}", (count, hidden)) for role, count in rows.items())
    yield "convolution", (2 * keys + values, spec.taps)
    yield from (("decay_rate", (heads,)), ("decay_offset", (heads,)), ("delta_norm", (spec.value_width,)))
    yield "output", (hidden, values)


def _mixture_shapes(spec: MixtureSpec, hidden: int, sandwiched: bool) -> Roles:
    if sandwiched:
        yield from (("before_norm", (hidden,)), ("after_norm", (hidden,)))
    if spec.scoring:
        yield from _projection("router", spec.experts, hidden, spec.router_bias)
        if spec.selection_bias:
            yield "selection_offset", (spec.experts,)
        if sandwiched:
            yield from (("router_norm", (hidden,)), ("expert_scales", (spec.experts,)))
    inner = spec.inner
    for role, rows, columns in (("gate", inner, hidden), ("up", inner, hidden), ("down", hidden, inner)):
        yield role, (spec.experts, rows, columns)
        if spec.bias:
            yield f"{role}_bias", (spec.experts, rows)
