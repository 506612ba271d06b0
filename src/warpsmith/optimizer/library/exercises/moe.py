"""An MoE layer, or with one expert a dense MLP."""

import functools
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from warpsmith.formats import Weight, plain
from warpsmith.formats.samples import file_bytes
from warpsmith.measure import Work
from warpsmith.ops.moe import Experts, Mixture, feed_forward, moe
from warpsmith.ops.moe.library import LIBRARY_PAIRS
from warpsmith.ops.moe.reference import reference
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing, routing
from warpsmith.optimizer.fields import Count
from warpsmith.optimizer.library.exercises import base
from warpsmith.optimizer.library.exercises.base import Exercise, Formats, Size, Source
from warpsmith.optimizer.library.exercises.linear import EPSILON, normed

_UNCHOSEN = -2.0  # a logit so far below the chosen ones that no rounding changes the top-k


class Moe(Exercise):
    """Steps share one stack of experts, and no two read the same one."""

    bystanders: ClassVar[tuple[str, ...]] = ("warp_linear",)  # the router
    kind: Literal["moe"] = "moe"
    experts: Annotated[Count, Field(le=routing.MOST_EXPERTS)]
    top_k: Annotated[Count, Field(le=routing.MOST_SLOTS)]
    hidden: Size
    inner: Size
    format: Formats = ("BF16",)
    norm: bool = False  # whether one token is normalised and routed on the way in

    @model_validator(mode="after")
    def _is_a_layer(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("its top_k should be at most its experts")
        for name, format in zip(("hidden", "hidden", "inner"), base.each_format(self.format, 3), strict=True):
            base.check_width(name, getattr(self, name), format)
        return self

    def draw(self, source: Source, tokens: int) -> list[Any]:
        pattern, distinct, steps = self._pattern(tokens)
        names = source.shuffled(self.experts)[: steps * distinct].view(steps, distinct)
        ids, weights = names[:, pattern.to(source.device)], source.near_one(steps, tokens, self.top_k)
        x, dtype = source.normal(steps, tokens, self.hidden), base.dtype_of(self.format)
        shapes = (self.inner, self.hidden), (self.inner, self.hidden), (self.hidden, self.inner)
        matrices = zip(shapes, base.each_format(self.format, 3), strict=True)
        flat = [value for shape, format in matrices for value in source.weight((self.experts, *shape), format)]
        if not (self.norm and tokens == 1):
            return [x.to(dtype), ids, weights * self.top_k**-0.5, None, None, *flat]
        gain = source.near_one(self.hidden)
        logits = x.new_full((steps, 1, self.experts), _UNCHOSEN).scatter_(2, ids.long(), weights)
        row = normed(x, gain)
        router = logits.mT * row / row.square().sum(2, keepdim=True)  # which gives this token those logits
        return [x, None, None, gain, router.to(dtype), *flat]

    def run(self, *inputs: Any) -> list[Tensor]:
        x, ids, weights, gain, router, *flat = inputs
        gate, up, down = base.weights_of(flat)
        if gain is None:
            return [moe(x[step], (gate, up), down, ids[step], weights[step]) for step in range(len(x))]
        experts, norm = Experts(gate, up, down), Norm(gain, EPSILON)
        mixtures = (
            Mixture(experts, own, Routing(self.top_k)) if self.experts > 1 else Mixture(experts) for own in router
        )
        return [
            feed_forward(own, mixture, norm=norm, residual=own, dtype=router.dtype, scale=self.top_k**0.5)
            for own, mixture in zip(x, mixtures, strict=True)
        ]

    def exact(self, *inputs: Any) -> list[Tensor]:
        x, ids, weights, gain, router, *flat = inputs
        gate, up, down = base.weights_of(flat)
        rows = x.flatten(0, 1).float() if gain is None else normed(x[:, 0], gain)
        if gain is not None:
            ids, weights = routing.reference((router.float() * rows[:, None]).sum(2), Routing(self.top_k))
        routes = ids.view(len(rows), -1), weights.view(len(rows), -1)
        y = reference(rows, Experts(gate, up, down), *routes, _in_fp32).view(x.shape)
        return list(y.to(x.dtype) if gain is None else x + self.top_k**0.5 * y)

    def work(self, tokens: int) -> Work:
        _, distinct, steps = self._pattern(tokens)
        products = steps * tokens * self.top_k * 3 * self.hidden * self.inner
        return base.work_of(steps * distinct * self._expert_bytes, products, base.dtype_of(self.format))

    def may_use_library(self, tokens: int) -> bool:
        return tokens * self.top_k > LIBRARY_PAIRS

    def _pattern(self, tokens: int) -> tuple[Tensor, int, int]:
        """A step's routing, the experts in it, and the steps in a call."""
        pattern = _uniform_routing(self.experts, self.top_k, tokens)
        distinct = int(pattern.max()) + 1
        return pattern, distinct, min(self.experts // distinct, base.steps_of(distinct * self._expert_bytes))

    @property
    def _expert_bytes(self) -> float:
        return self.hidden * self.inner * sum(map(file_bytes, base.each_format(self.format, 3)))


@functools.cache
def _uniform_routing(experts: int, top_k: int, tokens: int) -> Tensor:
    """Numbered from 0 with no gaps. Draws differ only in the experts' names, or their times would differ by chance."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0), device="cpu")
    pattern: Tensor = scores.topk(top_k).indices.unique(return_inverse=True)[1]  # type: ignore[no-untyped-call]
    return pattern


def _in_fp32(rows: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    groups = enumerate(rows.tensor_split(ends[:-1].tolist()))
    return torch.cat([group @ plain(weight[expert], torch.float32).float().T for expert, group in groups if len(group)])
