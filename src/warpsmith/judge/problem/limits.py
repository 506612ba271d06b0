"""The limits on the sizes of files and tensors, which are checked before memory is allocated."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch
from torch.overrides import TorchFunctionMode

from warpsmith.errors import CapacityError

MAX_FILE_BYTES = 16 << 20
MAX_TENSOR_BYTES = 32 << 30
MAX_DIMENSIONS = 16

# Inputs exist at once in two draws, in the staged buffer of each, and in the memory of the candidate and the baseline.
# Outputs also have a copy in each of three processes, and the one that the judge takes.
_INPUT_COPIES, _OUTPUT_COPIES = 6, 10


def readable(size: int) -> str:
    if size >= 1 << 60:
        return "over 1 EiB"
    return f"{size / 2**30:,.1f} GiB" if size >= 1 << 30 else f"{size / 2**20:,.1f} MiB"


class MemoryBudget:
    """Adds up tensors that are about to be made, and refuses the first that would not fit."""

    def __init__(self, owner: str, device: torch.device) -> None:
        self._owner, self._device, self._used = owner, device, 0
        if device.type == "cuda":
            self._memory = torch.cuda.get_device_properties(device).total_memory
        else:
            self._memory = psutil.virtual_memory().available

    def take(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> int:
        """Count one tensor, and return its bytes."""
        # An empty tensor still has strides, which overflow if its other sizes are absurd.
        extent = math.prod(max(size, 1) for size in shape) * dtype.itemsize
        if extent > MAX_TENSOR_BYTES:
            raise CapacityError(
                f"{self._owner}: {name} of shape {list(shape)} takes {readable(extent)}; "
                f"a tensor may take {readable(MAX_TENSOR_BYTES)}"
            )
        size = extent if all(shape) else 0
        self._used += size
        self._require(f"with {name} of shape {list(shape)} the tensors", self._used)
        return size

    def require_room_to_judge(self, input_bytes: int, output_bytes: int) -> None:
        self._require("the judge's copies of the tensors", _INPUT_COPIES * input_bytes + _OUTPUT_COPIES * output_bytes)

    def _require(self, what: str, size: int) -> None:
        if size > self._memory:
            raise CapacityError(
                f"{self._owner}: {what} take {readable(size)}, "
                f"and {self._device} has {readable(self._memory)}; use smaller sizes"
            )


class AllocationGuard(TorchFunctionMode):
    """Charges a budget for each tensor that PyTorch's factories make, for code that declares no shapes."""

    def __init__(self, budget: MemoryBudget) -> None:
        super().__init__()
        self._budget = budget

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SHAPE_OF:
            shape = kwargs["size"] if "size" in kwargs else _SHAPE_OF[func](args)
            if all(isinstance(size, int) for size in shape):
                usual = torch.int64 if func in (torch.randint, torch.randperm, torch.arange) else torch.float32
                self._budget.take(f"a torch.{func.__name__}", shape, kwargs.get("dtype") or usual)
        return func(*args, **kwargs)


def _sequence_among(arguments: Sequence[Any]) -> Sequence[Any]:
    return next((argument for argument in arguments if isinstance(argument, tuple | list)), arguments)


def _range_shape(arguments: Sequence[Any]) -> Sequence[Any]:
    start, stop, step = (0, *arguments, 1) if len(arguments) == 1 else (*arguments, 1, 1, 1)[:3]
    return [(stop - start) // step] if step else []


_SHAPE_OF: dict[Callable[..., Any], Callable[[Sequence[Any]], Sequence[Any]]] = {
    **dict.fromkeys((torch.empty, torch.zeros, torch.ones, torch.full), _sequence_among),
    **dict.fromkeys((torch.rand, torch.randn, torch.randint, torch.randperm), _sequence_among),
    torch.eye: lambda arguments: (*arguments, *arguments)[:2],
    torch.arange: _range_shape,
}
