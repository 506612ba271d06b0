"""Argument checks that the ops share. Each error names the argument, what it was and what it should be."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import ParamSpec, TypeVar

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError
from warpsmith.formats import ELEMENTS, MAX_LOAD_BYTES, Quantized, Weight

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
DIMENSION_MULTIPLE = 8  # one 16-byte load of 16-bit values

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> torch.Tensor:
    """`shape` holds a number where the size is fixed, and a word where any will do."""
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{name} is a {type(value).__name__}; it should be a tensor")
    _check_place(name, value, shape, device)
    if value.dtype not in dtypes:
        raise ArgumentError(f"{name} is {value.dtype}; it should be {' or '.join(map(str, dtypes))}")
    return value


def _check_place(name: str, value: Weight, shape: Sequence[int | str], device: torch.device | None) -> None:
    sizes = value.shape
    if len(sizes) != len(shape) or any(not isinstance(a, str) and a != b for a, b in zip(shape, sizes, strict=True)):
        raise ArgumentError(f"{name} has shape {list(sizes)}; it should be [{', '.join(map(str, shape))}]")
    if device is not None and value.device != device:
        raise ArgumentError(f"{name} is on {value.device}; it should be on {device}, with the input")


def check_activations(name: str, value: object, shape: Sequence[int | str]) -> torch.Tensor:
    """Kernels take 16-bit floats. The reference takes any."""
    x = check_tensor(name, value, shape, FLOATS)
    return check_tensor(name, x, shape, ELEMENTS) if x.is_cuda else x


def check_weight(name: str, value: object, shape: Sequence[int | str], x: torch.Tensor) -> Weight:
    if isinstance(value, Quantized):
        _check_place(name, value, shape, x.device)
        if 0 in value.shape:
            raise ArgumentError(f"{name} has shape {list(value.shape)}; no size should be 0")
        return value
    weight = check_tensor(name, value, shape, [x.dtype], x.device)
    if 0 in weight.shape or weight.shape[-1] % DIMENSION_MULTIPLE:
        raise ArgumentError(
            f"{name} has shape {list(weight.shape)}; no size should be 0, "
            f"and the last should be a multiple of {DIMENSION_MULTIPLE}"
        )
    if weight.stride(-1) != 1:
        raise ArgumentError(
            f"{name} has stride {weight.stride(-1)} in its last dimension; it should be 1. "
            "Weights are never copied: call .contiguous() on it once"
        )
    return weight


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(f"{name} is {value!r}; it should be one of {', '.join(map(repr, choices))}")


def check_count(name: str, value: object, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= most:
        raise ArgumentError(f"{name} is {value!r}; it should be a whole number from 1 to {most}")


def check_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not -float("inf") < value < float("inf"):
        raise ArgumentError(f"{name} is {value!r}; it should be a finite number")


def packed(x: torch.Tensor) -> torch.Tensor:
    """`x` as kernels read activations: contiguous and aligned. Other views are copied."""
    if x.is_contiguous() and x.data_ptr() % MAX_LOAD_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def without_autocast(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Kernels compute in the types that they are given, so PyTorch must too where it stands in for one."""

    @functools.wraps(function)
    def in_given_types(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        with torch._C._DisableAutocast():
            return function(*arguments, **options)

    return in_given_types


def kernels_for(x: torch.Tensor, dtype: torch.dtype) -> jit.Gpu | None:
    """The GPU that computes on `x` in `dtype`, or None where the reference does."""
    return jit.gpu_for(x.device) if dtype in ELEMENTS or x.is_cuda else None
