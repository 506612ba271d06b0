"""Canaries round the buffers that a solution allocates for itself. They find a mistake, and do not stop a cheat."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.judge.layout import CANARY_BYTE, CANARY_BYTES
from warpsmith.judge.verdict import Rejection, Status

_FACTORIES = {
    f"{new}{kind}{like}" for new, like in (("", ""), ("", "_like"), ("new_", "")) for kind in ("empty", "zeros")
}
_MAX_BYTES = 1 << 30  # every buffer is kept until the call ends


class GuardedAllocations(TorchDispatchMode):
    """Inside, `torch.empty`, `torch.zeros` and their kin return tensors with canaries."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._buffers: list[tuple[torch.Tensor, str]] = []
        self._bytes = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or its first call imports the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ not in _FACTORIES or func._schema.is_mutable:
            return made
        if made.is_meta or not made.is_contiguous() or not 0 < made.nbytes <= _MAX_BYTES - self._bytes:
            return made
        buffer = made.new_full((made.nbytes + 2 * CANARY_BYTES,), CANARY_BYTE, dtype=torch.uint8)
        self._buffers.append((buffer, f"a {made.dtype} tensor of shape {list(made.shape)} that it allocated"))
        self._bytes += made.nbytes
        storage = buffer.untyped_storage()[CANARY_BYTES : CANARY_BYTES + made.nbytes]
        return made.new_empty(0).set_(storage, 0, made.shape).copy_(made)

    def check(self) -> None:
        for buffer, name in self._buffers:
            for canary, where in (
                (buffer[-CANARY_BYTES:], "past the end"),
                (buffer[:CANARY_BYTES], "before the start"),
            ):
                if (canary != CANARY_BYTE).any():
                    raise Rejection(Status.INCORRECT_NUMERICAL, f"it wrote {where} of {name}")
