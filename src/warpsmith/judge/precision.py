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

_aten = torch.ops.aten
_ASSERTING = (_aten.binary_cross_entropy, _aten.multinomial, _aten._assert_async)


def in_fp64(run: Run, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
    """The results with every 16-bit and 32-bit float widened, or None if the reference cannot run so.

    Roundings to 8 bits or fewer are kept, since they are what a quantising problem asks for.
    """
    return _attempt(run, arguments, _Intercepting(_in_fp64), _widened)


def with_noise(run: Run, arguments: Sequence[Any]) -> list[torch.Tensor] | None:
    """The results with each floating-point input and intermediate moved by up to one unit in the last place."""
    return _attempt(run, arguments, _Intercepting(_with_noise), _jittered)


def without_gpu_assertions() -> TorchDispatchMode:
    """A mode for values that the reference may not expect. A failed assertion on a GPU would end the judge."""
    return _Intercepting(_guarded)


def _may_assert(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether an operator asserts on its floats, or turns them into what may be an index."""
    to_index = func is _aten._to_copy.default and kwargs.get("dtype") in (torch.int32, torch.int64)
    return func.overloadpacket in _ASSERTING or (to_index and args[0].is_floating_point())


def _attempt(
    run: Run, arguments: Sequence[Any], mode: TorchDispatchMode, convert: Callable[[torch.Tensor], torch.Tensor]
) -> list[torch.Tensor] | None:
    try:
        converted = [convert(x.detach().clone()) if isinstance(x, torch.Tensor) else x for x in arguments]
        with mode:
            return run(converted)
    except Exception:  # an operator with no FP64 kernel, an assertion on a type, or too little memory
        return None


def _guarded(func: Any, args: Any, kwargs: Any) -> Any:
    if _may_assert(func, args, kwargs) and args[0].is_cuda:
        raise ValueError(f"{func} is not safe on unexpected values")
    return func(*args, **kwargs)


def _with_noise(func: Any, args: Any, kwargs: Any) -> Any:
    return _converted(func, _guarded(func, args, kwargs), _jittered)


def _in_fp64(func: Any, args: Any, kwargs: Any) -> Any:
    if func is _aten.view.dtype and {args[0].dtype, args[1]}.intersection(ORDINARY_FLOATS):
        raise TypeError("the bits of a float have no FP64 counterpart")
    if not func.is_view and not func._schema.is_mutable:
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs))  # constants that the module keeps
    args, kwargs = tree_map_only(torch.dtype, _wide_type, (args, kwargs))
    return _converted(func, func(*args, **kwargs), _widened)


def _converted(func: Any, result: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """An operator's result with each new tensor converted. A view, or a write in place, makes none."""
    aliases = any(returned.alias_info for returned in func._schema.returns)
    return result if aliases else tree_map_only(torch.Tensor, convert, result)


def _wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype in ORDINARY_FLOATS else dtype


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_wide_type(tensor.dtype))


def _jittered(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.dtype not in ORDINARY_FLOATS or tensor.layout != torch.strided:
        return tensor
    moved = torch.addcmul(tensor, tensor, torch.empty_like(tensor).uniform_(-1, 1), value=torch.finfo(tensor.dtype).eps)
    return torch.where(moved.isfinite(), moved, tensor)  # a mask may hold -inf, or the least number


class _Intercepting(TorchDispatchMode):
    def __init__(self, dispatch: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(func, args, kwargs or {})
