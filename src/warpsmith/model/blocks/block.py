"""A block, and what it asks of its body.

The residual stream is FP32. A body is handed the norm before it and the residual after it, rather than their results,
because its kernels apply the first as a prologue and add the second as an epilogue.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.checkpoint import WeightDef
from warpsmith.checkpoint.random_weights import RESIDUAL_WRITE
from warpsmith.formats import Weight
from warpsmith.model.cache import CacheSpec, LayerCache
from warpsmith.ops.batch import ForwardBatch
from warpsmith.ops.linear import Stack, project
from warpsmith.ops.norm import Branches, Norm, add_normed

if TYPE_CHECKING:
    from warpsmith.model.load import Loader

Declarations = Iterator[tuple[str, WeightDef]]  # each weight's role, and its definition


@dataclass(frozen=True)
class Body(ABC):
    """The part of a block between its norms. The static methods answer from a spec, before anything is loaded."""

    dtype: torch.dtype  # of the activations between ops

    @staticmethod
    @abstractmethod
    def weights(spec: Any, hidden: int) -> Declarations: ...

    @staticmethod
    @abstractmethod
    def check_for_kernels(spec: Any, cache_dtype: torch.dtype) -> None:
        """Raise ArgumentError for sizes that the kernels cannot take. `forward` launches them unchecked."""

    @classmethod
    @abstractmethod
    def load(cls, load: "Loader", spec: Any) -> Self: ...

    @abstractmethod
    def forward(
        self,
        x: Tensor,
        norm: Norm | None,
        batch: ForwardBatch,
        cache: LayerCache,
        residual: Tensor | None,
        scale: float,
    ) -> Tensor:
        """Return residual + scale * body(norm(x)). All are float32 [tokens, hidden], but x is `dtype` with no norm."""

    def update(self, x: Tensor, norm: Norm, batch: ForwardBatch, cache: LayerCache) -> Tensor | Branches:
        """Return body(norm(x)) for a post-norm, whose kernel can also normalise and add up two branches."""
        return self.forward(x, norm, batch, cache, None, 1.0)


@dataclass(frozen=True)
class Mixer(Body):
    """A body through which tokens see earlier ones. It has a cache, and a projection on either side."""

    OUTPUT: ClassVar[str]  # the role of `output`

    qkv: Stack  # the first projection, which reads the stream
    output: Weight
    output_bias: Tensor | None

    @staticmethod
    @abstractmethod
    def cache_spec(spec: Any, dtype: torch.dtype, cache_dtype: torch.dtype) -> CacheSpec: ...

    @abstractmethod
    def mix(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        """Return the input of the output projection, and add the tokens to `cache`."""

    def forward(
        self,
        x: Tensor,
        norm: Norm | None,
        batch: ForwardBatch,
        cache: LayerCache,
        residual: Tensor | None,
        scale: float,
    ) -> Tensor:
        mixed, bias = self.mix(x, norm, batch, cache), self.output_bias
        return project(
            mixed, self.output, bias, residual=residual, scale=scale, dtype=self.dtype, out_dtype=torch.float32
        )

    def append(self, x: Tensor, norm: Norm | None, batch: ForwardBatch, cache: LayerCache) -> None:
        """Only add the tokens to `cache`."""
        self.mix(x, norm, batch, cache)

    def with_kv_scales(self, norm: Norm) -> Self:
        """Return the mixer ready for an FP8 cache. `norm` is the one before it."""
        return self

    def needs_spans(self, gpu: jit.Gpu) -> bool:
        """Whether it prefills a long context slowly unless the host knows the length, as it does not in a graph."""
        return False


BodyT = TypeVar("BodyT", bound=Body, covariant=True)


@dataclass(frozen=True)
class Block(Generic[BodyT]):
    """A body between its norms, and the update of the residual stream.

    x + residual_scale * body(pre_norm(x))                 without a post-norm
    stream_scale * (x + post_norm(body(pre_norm(x))))      with one
    """

    pre_norm: Norm
    body: BodyT
    post_norm: Norm | None = None
    residual_scale: float = 1.0
    stream_scale: float = 1.0

    def forward(self, x: Tensor, batch: ForwardBatch, cache: LayerCache) -> Tensor:
        if self.post_norm is None:
            return self.body.forward(x, self.pre_norm, batch, cache, x, self.residual_scale)
        return add_normed(x, self.body.update(x, self.pre_norm, batch, cache), self.post_norm, self.stream_scale)

    def input_of(self, x: Tensor) -> tuple[Tensor, Norm | None]:
        """What the body is given for this stream."""
        return x, self.pre_norm

    @property
    def bounding_norm(self) -> Norm:
        """A norm whose outputs can project to values as large as the body's inputs can."""
        return self.pre_norm


# ---- Definitions that several bodies use


def norm_weight(size: int) -> WeightDef:
    return WeightDef((size,), torch.float32, random=1.0)


def projection(role: str, rows: int, columns: int, bias: bool = False, group: str | None = None) -> Declarations:
    """A matrix and perhaps its bias. The biases of a group are the group GROUP_bias."""
    yield role, WeightDef((rows, columns), quantizable=True, group=group)
    if bias:
        yield f"{role}_bias", WeightDef((rows,), group=group and f"{group}_bias")


def output_projection(role: str, hidden: int, columns: int, bias: bool = False) -> Declarations:
    yield role, WeightDef((hidden, columns), quantizable=True, random=RESIDUAL_WRITE)
    if bias:
        yield f"{role}_bias", WeightDef((hidden,))
