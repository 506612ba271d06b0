"""Stress draws: inputs that the problem's generator would not give, but that a real model does.

Only plain random inputs are changed. One with structure, such as a mask or a triangular matrix, is left as drawn,
since a solution may rely on that structure.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from warpsmith.judge.problem import Problem
from warpsmith.judge.problem.randomness import ORDINARY_FLOATS

_SAMPLE, _MIN_VALUES = 1 << 14, 16
_MAX_STRESSED = 3  # such as Q, K and V; scaling every input of a deep network only overflows it
_WEIGHT = re.compile(r"weight|bias|proj|gamma|beta|scale|^w\d*$|^w_", re.IGNORECASE)
_ROUTING = re.compile(r"expert|top_?k|rout", re.IGNORECASE)
_DERIVED = re.compile(r"offset|indptr|count|size|len|sort|cu_|per_", re.IGNORECASE)  # from the routing, so it must fit

# An offset in standard deviations. A plain FP32 sum of a longer row would lose the deviations under a large one, and
# 16-bit inputs could not hold them.
_OFFSET, _MILD_OFFSET, _SHORT_OFFSET, _LONGEST_ROW = 1000, 100, 16, 1 << 14


class Stress(NamedTuple):
    description: str
    arguments: list[Any]


def stressable(problem: Problem, first: Sequence[Any], second: Sequence[Any]) -> tuple[int, ...]:
    """The places of the inputs to stress, given two draws: the plain random ones, and activations before weights."""
    places = [place for place, pair in enumerate(zip(first, second, strict=True)) if _is_plain_random(*pair)]
    activations = [p for p in places if p not in problem.constant_inputs and not _WEIGHT.search(problem.input_name(p))]
    return tuple((activations or places)[:_MAX_STRESSED])


def stresses(problem: Problem, places: Sequence[int], arguments: Sequence[Any]) -> Iterator[Iterator[Stress]]:
    """Yields each kind of stress as a ladder. The first rung on which the reference stays finite is the one to use."""

    def changed(how: str, chosen: Sequence[int], change: Callable[[torch.Tensor], torch.Tensor]) -> Stress:
        names = " and ".join(map(problem.input_name, chosen))
        return Stress(f"with {names} {how}", [change(x) if p in chosen else x for p, x in enumerate(arguments)])

    def scaled(factor: float) -> Stress:
        return changed(f"multiplied by {factor:g}", places, lambda x: x * factor)

    def shifted(offset: float) -> Stress:
        return changed(f"offset by {offset:.3g}", places[:1], lambda x: x + offset)

    if places:
        yield map(scaled, (1000, 30, 4))
        yield map(scaled, (0.001,))
        yield map(shifted, _offsets(arguments[places[0]]))
    if routed := _routed(problem, places, arguments):
        yield iter([changed("skewed so that every token takes the same experts", routed, _like_first_row)])


def _is_plain_random(first: object, second: object) -> bool:
    """Whether an input differs everywhere between two draws, and is centred on zero or uniform from 0 to 1."""
    if not isinstance(first, torch.Tensor) or not isinstance(second, torch.Tensor):
        return False
    if first.dtype not in ORDINARY_FLOATS or first.numel() < _MIN_VALUES:
        return False
    step = 1 + first.numel() // _SAMPLE | 1
    values, others = (x.detach().flatten()[::step].double() for x in (first, second))
    if not values.isfinite().all() or (values == others).double().mean() > 0.2:
        return False
    low, high, mean, deviation = (float(x) for x in (values.min(), values.max(), values.mean(), values.std()))
    noise = deviation * (0.1 + 5 / math.sqrt(len(values)))
    if low < 0 < high:
        return abs(mean) < noise
    sums_to_one = first.shape[-1] > 1 and bool(((first.detach().float().sum(-1) - 1).abs() < 0.01).all())
    return 0 <= low < high <= 1 and abs(mean - 0.5) < noise and len(torch.unique(values)) > 2 and not sums_to_one


def _offsets(x: torch.Tensor) -> tuple[float, float]:
    """Negative first, which also finds a running maximum that starts at zero."""
    row = x.numel() // len(x) if x.ndim > 1 else len(x)
    deviations = _SHORT_OFFSET if x.dtype.itemsize == 2 else _OFFSET if row <= _LONGEST_ROW else _MILD_OFFSET
    offset = deviations * float(x.flatten()[:_SAMPLE].float().std())
    return -offset, offset


def _routed(problem: Problem, places: Sequence[int], arguments: Sequence[Any]) -> list[int]:
    """The inputs that decide a token's experts: the indices if they are given, and otherwise the activations."""
    integers = [p for p, x in enumerate(arguments) if isinstance(x, torch.Tensor) and not x.dtype.is_floating_point]
    if any(_DERIVED.search(problem.input_name(place)) for place in integers):
        return []
    indices = [
        place
        for place in integers
        if _ROUTING.search(problem.input_name(place)) and arguments[place].ndim in (1, 2) and len(arguments[place]) > 1
    ]
    if indices or not _ROUTING.search(problem.source):
        return indices
    return [place for place in places if arguments[place].ndim > 1]


def _like_first_row(x: torch.Tensor) -> torch.Tensor:
    if not x.dtype.is_floating_point:
        return x[:1].expand_as(x).contiguous()
    return x.flatten(0, -2)[0] + 0.02 * x  # the rows still differ, so that one cannot stand in for another
