"""A dense product."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from warpsmith.formats.samples import file_bytes
from warpsmith.measure import Work
from warpsmith.ops.linear import project
from warpsmith.ops.linear.launch import MAX_PARTS
from warpsmith.ops.linear.reference import reference
from warpsmith.ops.linear.select import MAX_IMMA_TOKENS
from warpsmith.ops.norm import Norm
from warpsmith.optimizer.autotune.cases import base
from warpsmith.optimizer.autotune.cases.base import Formats, RandomInputs, Size, TuningCase
from warpsmith.optimizer.fields import ONE_OR_MANY

EPSILON = 1e-6


class Linear(TuningCase):
    kind: Literal["linear"] = "linear"
    rows: Annotated[tuple[Size, ...], ONE_OR_MANY, Field(min_length=1, max_length=MAX_PARTS)]
    width: Size
    format: Formats = ("BF16",)
    norm: bool = False  # whether a few tokens are normalised on the way in

    @model_validator(mode="after")
    def _is_whole_blocks(self) -> Self:
        for _, format in self._parts:
            base.check_width("width", self.width, format)
        return self

    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        steps, norm_weight = (
            base.steps_of(self._bytes),
            source.near_one(self.width) if self.norm and tokens <= MAX_IMMA_TOKENS else None,
        )
        x = source.normal(steps, tokens, self.width, dtype=self._dtype if norm_weight is None else torch.float32)
        parts = (source.weight((steps, rows, self.width), format) for rows, format in self._parts)
        return [x, norm_weight, *(value for part in parts for value in part)]

    def run(self, *inputs: Any) -> list[Tensor]:
        x, norm_weight, *flat = inputs
        parts, norm = list(base.weights_of(flat)), None if norm_weight is None else Norm(norm_weight, EPSILON)
        return [
            project(x[step], tuple(part[step] for part in parts), dtype=self._dtype, norm=norm)
            for step in range(len(x))
        ]

    def exact(self, *inputs: Any) -> list[Tensor]:
        x, norm_weight, *flat = inputs
        parts, x = list(base.weights_of(flat)), x.float() if norm_weight is None else normed(x, norm_weight)
        return [
            reference(x[step], tuple(part[step] for part in parts), None, torch.float32).to(self._dtype)
            for step in range(len(x))
        ]

    def work(self, tokens: int) -> Work:
        steps = base.steps_of(self._bytes)
        return base.work_of(steps * self._bytes, steps * tokens * sum(self.rows) * self.width, self._dtype)

    @property
    def _parts(self) -> list[tuple[int, str]]:
        return list(zip(self.rows, base.each_format(self.format, len(self.rows)), strict=True))

    @property
    def _bytes(self) -> float:
        return sum(rows * self.width * file_bytes(format) for rows, format in self._parts)

    @property
    def _dtype(self) -> torch.dtype:
        return base.dtype_of(self.format)


def normed(x: Tensor, norm_weight: Tensor) -> Tensor:
    return torch.rms_norm(x, norm_weight.shape, norm_weight, EPSILON)
