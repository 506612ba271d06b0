"""A record of one call to a PyTorch operator, for the counters of bytes and operations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils._pytree import tree_leaves

COPIES = frozenset({"_to_copy", "clone"})
_UNMARKED_VIEWS = frozenset({"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set", "resize"})


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@dataclass(frozen=True)
class OpCall:
    name: str  # without the namespace, the overload, or the underscore of an in-place form
    arguments: Mapping[str, Any]  # by their names in the operator's schema; those left at their defaults are absent
    operands: Sequence[torch.Tensor]  # the tensors among them, but for `out`
    results: Sequence[torch.Tensor]
    operator: Any

    @classmethod
    def of(cls, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: object) -> Self:
        names = (argument.name for argument in operator._schema.arguments)
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        operands = tensors_in([value for name, value in arguments.items() if name != "out"])
        name = operator.overloadpacket.__name__
        name = name.strip("_").removeprefix("i") if name.startswith("__") else name.removesuffix("_")
        return cls(name, arguments, operands, tensors_in(result), operator)

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def result(self) -> torch.Tensor:
        return self.results[0]

    @property
    def touches_values(self) -> bool:
        """False for a view, and for an operator that makes a tensor from a shape."""
        view = self.operator.is_view or torch.Tag.inplace_view in self.operator.tags or self.name in _UNMARKED_VIEWS
        return bool(self.operands) and not (view or self.name.endswith("_like") or self.name.startswith("new_"))

    @property
    def elementwise(self) -> bool:
        """Whether each element of the result comes from the same element of each operand, after broadcasting."""
        tagged = torch.Tag.pointwise in self.operator.tags and bool(self.results)
        return tagged or self.name in COPIES or self.name in ("masked_fill", "where", "floor_divide", "rsub")

    @property
    def in_place(self) -> bool:
        return bool(self.operator._schema.is_mutable)
