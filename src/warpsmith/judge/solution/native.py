"""The caller's half of the plain calling convention; include/warpsmith_entry.h reads what is packed here."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.judge.problem import Input

RUN, PREPARE = "warpsmith_call_v1", "warpsmith_prepare_v1"  # the symbols that a library exports

# In the order of ws::DType.
_DTYPES = (
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float4_e2m1fn_x2,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint8,
    torch.bool,
)
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_INTEGER, _REAL = -1, -2  # a scalar has one of these where a tensor has its type
_AS_DOUBLE, _AS_WORD = struct.Struct("d"), struct.Struct("q")


class KernelError(WarpsmithError):
    """A compiled solution threw an exception, failed to launch, or does not take the problem's arguments."""


def native_call(
    library: ctypes.CDLL, symbol: str, device: torch.device
) -> Callable[[Sequence[Input], Sequence[torch.Tensor]], list[Any]]:
    entry = library[symbol]
    entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.c_int64, ctypes.c_void_p), ctypes.c_char_p
    gpu = None if device.type != "cuda" else torch.cuda.current_device() if device.index is None else device.index

    def call(inputs: Sequence[Input], outputs: Sequence[torch.Tensor]) -> list[Any]:
        words: list[int] = []
        arguments: list[Any] = [*inputs, *outputs]
        for index, value in enumerate(arguments):
            if isinstance(value, torch.Tensor) and value.dtype in _CODES:
                arguments[index] = value = value.contiguous()  # a copy has to outlive the call
                words += (_CODES[value.dtype], value.data_ptr(), value.ndim, *value.shape)
            elif isinstance(value, int):
                words += (_INTEGER, value, 0)
            elif isinstance(value, float):
                words += (_REAL, *_AS_WORD.unpack(_AS_DOUBLE.pack(value)), 0)
            else:
                kind = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
                raise ArgumentError(f"argument {index + 1} is a {kind}, which warpsmith.h has no type for")
        stream = None if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)
        if failure := entry(struct.pack(f"{len(words)}q", *words), len(arguments), stream):
            raise KernelError(failure.decode(errors="replace"))
        return arguments[len(inputs) :]

    return call
