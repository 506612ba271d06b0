"""An MoE layer, or with one expert a dense MLP."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from warpsmith.formats import Weight, plain
from warpsmith.formats.samples import file_bytes
from warpsmith.measure import Work
from warpsmith.ops.moe import Experts, MoeLayer, feed_forward, moe
from warpsmith.ops.moe.reference import reference
from warpsmith.ops.norm import Norm
from warpsmith.ops.route import Routing, routing
from warpsmith.optimizer.autotune.cases import base
from warpsmith.optimizer.autotune.cases.base import Formats, RandomInputs, Size, TuningCase
from warpsmith.optimizer.autotune.cases.linear import EPSILON, normed
from warpsmith.optimizer.fields import Count

_UNCHOSEN = -2.0  # a logit so far below the chosen ones that no rounding changes the top-k
_WIDTH_A_TOKEN = 8  # with fewer, a router made for those tokens would magnify its rounding


class Moe(TuningCase):
    """Steps share one stack of experts, and no two read the same one."""

    # Those of the router.
    ignored_kernels: ClassVar[tuple[str, ...]] = ("gemv_linear", "imma_linear", "skinny_linear", "gemm_linear")
    kind: Literal["moe"] = "moe"
    experts: Annotated[Count, Field(le=routing.MAX_EXPERTS)]
    top_k: Annotated[Count, Field(le=routing.MAX_SLOTS)]
    hidden: Size
    inner: Size
    format: Formats = ("BF16",)
    norm: bool = False  # whether one token is normalised and routed on the way in
    shared: Size | None = None  # the inner width of an expert that every token takes, as only the engine has
    shared_format: Formats | None = None

    @model_validator(mode="after")
    def _is_a_layer(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError("its top_k should be at most its experts")
        if self.shared and max(self.tokens) > max(1, most := self.hidden // _WIDTH_A_TOKEN):
            raise ValueError(f"with a shared expert, its tokens should be at most {most}")
        for name, _, width, format in self._matrices():
            base.check_width(name, width, format)
        return self

    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        pattern, distinct, steps = self._pattern(tokens)
        names = source.shuffled(self.experts)[: steps * distinct].view(steps, distinct)
        ids, weights = names[:, pattern.to(source.device)], source.near_one(steps, tokens, self.top_k)
        x, dtype = source.normal(steps, tokens, self.hidden), base.dtype_of(self.format)
        flat: list[Any] = []
        for place, (_, height, width, format) in enumerate(self._matrices()):
            flat += source.weight((self.experts if place < 3 else steps, height, width), format)
        if not (self.shared or (self.norm and tokens == 1)):
            return [x.to(dtype), ids, weights * self.top_k**-0.5, None, None, *flat]
        norm_weight = source.near_one(self.hidden)
        rows, logits = normed(x, norm_weight), x.new_full((steps, tokens, self.experts), _UNCHOSEN)
        router = logits.scatter_(2, ids.long(), weights).mT @ torch.linalg.solve(rows @ rows.mT, rows)
        return [x, None, None, norm_weight, router.to(dtype), *flat]  # that router gives these tokens those logits

    def run(self, *inputs: Any) -> list[Tensor]:
        x, ids, weights, norm_weight, router, *flat = inputs
        gate, up, down, *shared = base.weights_of(flat)
        if norm_weight is None:
            return [moe(x[step], (gate, up), down, ids[step], weights[step]) for step in range(len(x))]
        outputs, experts = [], Experts(gate, up, down)
        options: dict[str, Any] = {"norm": Norm(norm_weight, EPSILON), "dtype": router.dtype, "scale": self._scale}
        for step, rows in enumerate(x):
            mixture = MoeLayer(experts, router[step], Routing(self.top_k)) if self.experts > 1 else MoeLayer(experts)
            always = MoeLayer(Experts(*(weight[step : step + 1] for weight in shared))) if shared else None  # type: ignore[arg-type]
            outputs.append(feed_forward(rows, mixture, residual=rows, shared=always, **options))
        return outputs

    def exact(self, *inputs: Any) -> list[Tensor]:
        x, ids, weights, norm_weight, router, *flat = inputs
        gate, up, down, *shared = base.weights_of(flat)
        if norm_weight is None:
            return list(_layer(x.float(), Experts(gate, up, down), ids, weights).to(x.dtype))
        rows = normed(x, norm_weight)
        ids, weights = routing.reference((rows @ router.float().mT).flatten(0, 1), Routing(self.top_k))
        y = _layer(rows, Experts(gate, up, down), ids, weights)
        if shared:
            step_ids = torch.arange(len(x), device=x.device).repeat_interleave(x.shape[1])
            y += _layer(rows, Experts(shared[0], shared[1], shared[2]), step_ids, torch.ones_like(step_ids))
        return list(x + self._scale * y)

    def work(self, tokens: int) -> Work:
        _, distinct, steps = self._pattern(tokens)
        products = steps * tokens * 3 * self.hidden * (self.top_k * self.inner + (self.shared or 0))
        return base.work_of(steps * self._step_bytes(distinct), products, base.dtype_of(self.format))

    @property
    def _scale(self) -> float:
        """Which brings the mean of so many experts back near 1."""
        return 1.0 if self.shared else float(self.top_k**0.5)

    def _matrices(self) -> Iterator[tuple[str, int, int, str]]:
        """Gate, up and down, and then a shared expert's: the field that is its width, its sizes and its format."""
        stacks = [("inner", self.inner, self.format)]
        stacks += [("shared", self.shared, self.shared_format or self.format)] if self.shared else []
        for name, inner, formats in stacks:
            gate, up, down = base.each_format(formats, 3)
            yield from (("hidden", inner, self.hidden, format) for format in (gate, up))
            yield name, self.hidden, inner, down

    def _pattern(self, tokens: int) -> tuple[Tensor, int, int]:
        """A step's routing, the experts in it, and the steps in a call."""
        pattern = _uniform_routing(self.experts, self.top_k, tokens)
        distinct = int(pattern.max()) + 1
        return pattern, distinct, min(self.experts // distinct, base.steps_of(self._step_bytes(distinct)))

    def _step_bytes(self, distinct: int) -> float:
        sizes = [rows * width * file_bytes(format) for _, rows, width, format in self._matrices()]
        return distinct * sum(sizes[:3]) + sum(sizes[3:])


@functools.cache
def _uniform_routing(experts: int, top_k: int, tokens: int) -> Tensor:
    """Numbered from 0 with no gaps. Draws differ only in the experts' names, or their times would differ by chance."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0), device="cpu")
    pattern: Tensor = scores.topk(top_k).indices.unique(return_inverse=True)[1]  # type: ignore[no-untyped-call]
    return pattern


def _layer(x: Tensor, experts: Experts, ids: Tensor, weights: Tensor) -> Tensor:
    """For all the steps at once."""
    rows = x.flatten(0, 1)
    return reference(rows, experts, ids.view(len(rows), -1), weights.view(len(rows), -1), _in_fp32).view(x.shape)


def _in_fp32(rows: Tensor, weight: Weight, ends: Tensor) -> Tensor:
    groups = enumerate(rows.tensor_split(ends[:-1].tolist()))
    return torch.cat([group @ plain(weight[expert], torch.float32).float().T for expert, group in groups if len(group)])
