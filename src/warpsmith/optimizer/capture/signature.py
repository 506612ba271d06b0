"""The signature of a module's call: its arguments, with each tensor reduced to its shape, type and layout.

The guards run `describe` on every call, so it is plain Python that `torch.compile` can trace.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Signature = tuple[Any, ...]

SCALARS = (bool, int, float, str, type(None), torch.dtype, torch.device)
_TENSORS = (Tensor, torch.nn.Parameter)


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...] | None  # None if it is contiguous

    @property
    def order(self) -> tuple[int, ...]:
        """The dimensions in memory order, outermost first. Permuted so, a transposed tensor is contiguous."""
        dimensions, strides = range(len(self.shape)), self.strides
        if strides is None or 0 in strides:
            return tuple(dimensions)
        return tuple(sorted(dimensions, key=lambda dimension: -strides[dimension]))

    @property
    def dense_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[dimension] for dimension in self.order)


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(
        tuple(tensor.shape), tensor.dtype, tensor.device, None if tensor.is_contiguous() else tensor.stride()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether a kernel can read it through its pointer, unlike a sparse, nested, sharded or quantised tensor."""
    ordinary = type(tensor) in _TENSORS or torch.compiler.is_compiling()
    return ordinary and tensor.layout == torch.strided and not tensor.is_nested


def describe(value: object, tensors: list[Tensor]) -> Signature:
    """Returns the signature of nested arguments, and appends their tensors to `tensors`."""
    if isinstance(value, Tensor):
        if not is_plain(value):
            return ("opaque",)
        tensors.append(value)
        return "tensor", value.shape, value.dtype, value.device, None if value.is_contiguous() else value.stride()
    if isinstance(value, SCALARS):
        return "scalar", type(value).__name__, value
    if type(value) is tuple or type(value) is list:
        return type(value).__name__, *[describe(item, tensors) for item in value]
    if type(value) is dict:
        return "dict", *[(key, describe(item, tensors)) for key, item in value.items()]
    return ("opaque",)


class Opaque(Exception):
    """The signature has an object that is neither a tensor nor a constant, such as a cache."""


def rebuild(signature: Signature, tensor: Callable[[TensorSpec], object]) -> Any:
    """The inverse of `describe`. It calls `tensor` for each tensor, in order."""
    kind, items = signature[0], signature[1:]
    if kind == "tensor":
        return tensor(TensorSpec(tuple(items[0]), *items[1:]))
    if kind == "scalar":
        return items[1]
    if kind == "dict":
        return {key: rebuild(item, tensor) for key, item in items}
    if kind == "opaque":
        raise Opaque
    rebuilt = [rebuild(item, tensor) for item in items]
    return rebuilt if kind == "list" else tuple(rebuilt)


def to_memory_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == sorted(order) else tensor.permute(*order)


def from_memory_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return to_memory_order(tensor, [order.index(dimension) for dimension in range(len(order))])
