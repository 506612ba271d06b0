"""The calls that `warpsmith bench attention` times, and the work in each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from warpsmith.errors import ArgumentError

TYPES = ("BF16", "FP16", "FP8")


@dataclass(frozen=True)
class Shape:
    batch: int
    context: int  # keys a sequence
    heads: int
    width: int
    kv_heads: int | None = None  # as many as `heads`
    value_width: int | None = None  # `width`
    queries: int | None = None  # a sequence: `context`
    causal: bool = False
    dtype: str = "BF16"
    latent: bool = False  # `mla_decode`, whose values are part of its keys

    @property
    def sizes(self) -> tuple[tuple[int, int, int, int], ...]:
        """Of q, k and v."""
        cache = self.batch, self.kv_heads or self.heads, self.context
        q = self.batch, self.heads, self.queries or self.context, self.width
        return q, (*cache, self.width), (*cache, self.value_width or self.width)

    @property
    def exponentials(self) -> int:
        """One for each query and each key that it sees."""
        batch, heads, queries, _ = self.sizes[0]
        return batch * heads * (queries * self.context - self.causal * queries * (queries - 1) // 2)

    @property
    def operations(self) -> int:
        return 2 * self.exponentials * (self.width + self.sizes[2][3])

    @property
    def moved(self) -> int:
        """The bytes of the inputs and the output."""
        (batch, heads, queries, width), _, (_, kv_heads, keys, value_width) = self.sizes
        inputs = heads * queries * width + kv_heads * keys * (width + (0 if self.latent else value_width))
        return batch * (inputs * (1 if self.dtype == "FP8" else 2) + 2 * heads * queries * value_width)

    def __str__(self) -> str:
        (_, _, queries, _), _, (_, kv_heads, _, value_width) = self.sizes
        asking = "" if queries == self.context else f"{queries:,} {'query' if queries == 1 else 'queries'} over "
        heads = f"{self.heads}{'' if kv_heads == self.heads else f'/{kv_heads}'} heads of {self.width}"
        heads += "" if value_width == self.width else f"/{value_width}"
        kind = f"{'Causal a' if self.causal else 'Latent a' if self.latent else 'A'}ttention"
        return f"{kind} in {self.dtype}: batch {self.batch}, {asking}{self.context:,} tokens, {heads}"


_PREFILL = Shape(2, 8192, 16, 128)
_SMALL = Shape(1, 512, 4, 64, causal=True)

CASES = {
    "prefill": [
        replace(shape, causal=causal) for shape in (_PREFILL, Shape(2, 8192, 32, 64)) for causal in (False, True)
    ],
    "fp8": [replace(_PREFILL, causal=causal, dtype="FP8") for causal in (False, True)],
    "decode": [Shape(batch, context, 32, 128, 4, queries=1) for batch, context in ((1, 1024), (1, 32768), (32, 4096))],
    "mla": [Shape(32, 4096, 16, 576, 1, 512, queries=1, latent=True)],
    "long": [Shape(1, 131072, 8, 128, causal=True)],
    "small": [_SMALL, Shape(2, 2048, 8, 64, 2, queries=1)],
}


def chosen(names: Sequence[str], on_gpu: bool, **options: Any) -> list[Shape]:
    """The named cases, changed by the options that are not None. With options and no name, they change one shape."""
    changes = {name: value for name, value in options.items() if value is not None}
    for name in names:
        if name not in CASES:
            raise ArgumentError(f"the case is {name!r}, and should be one of {', '.join(CASES)}")
    if changes and not names:
        shapes = [_PREFILL if on_gpu else replace(_SMALL, causal=False)]
    else:
        usual = [name for name in CASES if (name != "small") == on_gpu]
        shapes = [shape for name in names or usual for shape in CASES[name]]
    return list(dict.fromkeys(_changed(shape, changes) for shape in shapes))


def _changed(shape: Shape, changes: dict[str, Any]) -> Shape:
    for name, value in changes.items():
        option = f"--{name.replace('_', '-')}"
        if type(value) is int and value < 1:
            raise ArgumentError(f"{option} is {value}, and should be at least 1")
        if shape.latent and name not in ("batch", "context", "heads", "dtype"):
            raise ArgumentError(f"{option} is given, but mla takes only --batch, --context, --heads and --dtype")
    shape = replace(shape, **changes | {"dtype": changes.get("dtype", shape.dtype).upper()})
    (_, heads, queries, _), (_, kv_heads, keys, _), _ = shape.sizes
    if shape.dtype not in TYPES:
        raise ArgumentError(f"--dtype is {changes['dtype']!r}, and should be one of {', '.join(TYPES)}")
    if heads % kv_heads:
        raise ArgumentError(f"--heads is {heads}, and should be a multiple of --kv-heads, which is {kv_heads}")
    if shape.causal and queries > keys:
        raise ArgumentError(f"--queries is {queries}, and with --causal should be at most --context, which is {keys}")
    return shape
