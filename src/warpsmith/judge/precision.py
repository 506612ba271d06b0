"""The reference in other arithmetic: in FP64, for the true values, and with noise, for how well conditioned they are.

A reference names its own types (`x.float()`, `.to(torch.bfloat16)`), so both intercept its operators one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from warpsmith.judge.problem.randomness import ORDINARY_FLOATS

Run = Callable[[list[Any]], list[torch.Tensor]]  # it may write the arguments that it is given


def in_fp64(run: Run, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
    """The results with every 16-bit and 32-bit float widened, or None if the reference cannot run so.

    Roundings to 8 bits or fewer are kept, since they are what a quantising problem asks for.
    """
    return _attempt(run, arguments, _Widening(), _widened)


def with_noise(run: Run, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
    """The results with each floating-point input and intermediate moved by up to one unit in the last place."""
    return _attempt(run, arguments, _Intercepting(_jittered), _jittered)


def _attempt(
    run: Run, arguments: Sequence[Any], mode: TorchDispatchMode, convert: Callable[[torch.Tensor], torch.Tensor]
) -> list[torch.Tensor] | None:
    try:
        converted = [convert(x.detach().clone()) if isinstance(x, torch.Tensor) else x for x in arguments]
        with mode:
            return run(converted)
    except Exception:  # an operator with no FP64 kernel, an assertion on a type, or too little memory
        return None


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double() if tensor.dtype in ORDINARY_FLOATS else tensor


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in ORDINARY_FLOATS or tensor.layout != torch.strided:
        return tensor
    limits = torch.finfo(tensor.dtype)
    moved = torch.addcmul(tensor, tensor, torch.empty_like(tensor).uniform_(-1, 1), value=limits.eps)
    return torch.where(moved.isfinite(), moved, tensor)  # a mask of -inf, or of the least number, stays as it is


class _Intercepting(TorchDispatchMode):
    """Converts each new tensor that an operator returns."""

    def __init__(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._convert = convert

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(returned.alias_info for returned in func._schema.returns):  # a view, or a write in place
            return result
        return tree_map_only(torch.Tensor, self._convert, result)


class _Widening(_Intercepting):
    def __init__(self) -> None:
        super().__init__(_widened)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.view.dtype and {args[0].dtype, args[1]}.intersection(ORDINARY_FLOATS):
            raise TypeError("the bits of a float have no FP64 counterpart")
        if not func.is_view and not func._schema.is_mutable:
            args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))  # constants that the module keeps
        args, kwargs = tree_map_only(
            torch.dtype, lambda t: torch.float64 if t in ORDINARY_FLOATS else t, (args, kwargs)
        )
        return super().__torch_dispatch__(func, types, args, kwargs)
