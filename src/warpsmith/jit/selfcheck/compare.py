"""A trial's random inputs, and the comparison of its results with the reference's."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith.jit.sizes import ceil_div

BF16 = 2.0**-8  # the most that rounding to it moves a value, relative to that value
# The rounding that a result of each type may have met. Kernels are as accurate as BF16 in either 16-bit type, and the
# fast exponentials and long sums of FP32 cost it some bits. Integers are exact.
ROUNDING = defaultdict(float, {torch.bfloat16: BF16, torch.float16: BF16, torch.float32: 2.0**-16})
ROUNDING[torch.float8_e4m3fn] = 2.0**-5  # on average over a row

ROW_ROUNDINGS = 4  # that a row may err by. Each costs under half of its worst case, and they add as squares.
VALUE_ROUNDINGS = 32  # that a single value may err by, since one wrong value hardly moves a long row
MIN_ROWS, MAX_ROWS = 8, 32  # that are compared, if each takes a pass over the weights


class Inconclusive(Exception):
    """The layer's weights give results that say nothing about a kernel: NaN, out of range or all zero."""


class Inputs:
    """Seeded random tensors, which are drawn on the CPU so that they are the same for any device."""

    def __init__(self, device: torch.device, seed: int) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(seed)

    def on_cpu(self) -> "Inputs":
        """A source of the same tensors that this one gives next."""
        twin = Inputs(torch.device("cpu"), 0)
        twin._generator.set_state(self._generator.get_state())
        return twin

    def normal(
        self, *shape: int, dtype: torch.dtype = torch.float32, mean: float = 0.0, deviation: float = 1.0
    ) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32).normal_(mean, deviation, generator=self._generator)
        return values.to(dtype).to(self.device)

    def factors(self, *shape: int) -> Tensor:
        """float32 values from 0.5 to 1.5, such as a norm's weights."""
        return torch.empty(shape, dtype=torch.float32).uniform_(0.5, 1.5, generator=self._generator).to(self.device)

    def choices(self, rows: int, count: int, among: int) -> Tensor:
        """int32 [rows, count]: in each row, different numbers below `among`."""
        order = torch.rand(rows, among, generator=self._generator).argsort(1)
        return order[:, :count].int().contiguous().to(self.device)

    def integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


class Comparison(NamedTuple):
    """A kernel's result and the reference's. Their last dimension is a row."""

    actual: Tensor
    expected: Tensor
    rounding: float  # relative, of the coarsest type on the way; 0 asks for equality

    def error(self) -> float:
        """The largest error as a share of its bound, so that up to 1 passes."""
        actual, expected = (x.cpu().double().reshape(-1, x.shape[-1]) for x in (self.actual, self.expected))
        if not self.rounding:
            return 0.0 if torch.equal(actual, expected) else math.inf
        errors = (actual - expected).masked_fill_(actual == expected, 0).square_()
        # A value or a row may be small by cancellation, so each is measured by its neighbours too.
        sizes = expected.nan_to_num(0, 0, 0).square_().add_(torch.finfo(torch.float64).tiny)
        rows, columns = sizes.mean(1, keepdim=True), sizes.mean(0, keepdim=True)
        by_row = (errors.mean(1, keepdim=True) / rows.clamp(min=rows.mean())).max().sqrt() / ROW_ROUNDINGS
        by_value = (errors / sizes.maximum(rows).maximum(columns)).max().sqrt() / VALUE_ROUNDINGS
        worst = float(by_row.maximum(by_value)) / self.rounding
        return math.inf if math.isnan(worst) else worst


def require_signal(expected: Tensor, dtype: torch.dtype) -> float:
    """The RMS of what the reference made of real weights. It raises `Inconclusive` unless `dtype` holds that well."""
    limits, rms = torch.finfo(dtype), float(expected.double().square().mean().sqrt())
    if not (rms >= limits.tiny and float(expected.abs().max()) <= limits.max / 4):
        raise Inconclusive
    return rms


def some_rows(count: int) -> list[int]:
    """Up to `MAX_ROWS` rows, with the last among them. Their step is odd, so they meet every row of an MMA's tile."""
    step = (max(count // MAX_ROWS, 1) - 1) | 1
    return list(range(count - 1, -1, -step))[:MAX_ROWS]


def repeated(tokens: int, draw: Callable[[], list[Comparison]]) -> list[Comparison]:
    """The results of enough calls with so many tokens to tell a row's usual size."""
    draws = [draw() for _ in range(ceil_div(MIN_ROWS, tokens))]
    return [
        Comparison(torch.cat([c.actual for c in same]), torch.cat([c.expected for c in same]), same[0].rounding)
        for same in zip(*draws, strict=True)
    ]
