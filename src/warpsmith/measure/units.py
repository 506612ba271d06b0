"""The hardware units that can be a kernel's bottleneck."""

from enum import StrEnum

import torch


class Unit(StrEnum):
    MEMORY = "memory"
    VECTOR = "vector"  # FP32 arithmetic outside the tensor cores
    SPECIAL = "special functions"  # exponentials, logarithms, roots, reciprocals and sines
    MATRIX_FP64 = "matrix fp64"
    MATRIX_FP32 = "matrix fp32"  # on a GPU, the tensor cores' TF32
    MATRIX_FP16 = "matrix fp16"
    MATRIX_BF16 = "matrix bf16"
    MATRIX_FP8 = "matrix fp8"
    MATRIX_INT8 = "matrix int8"


MATRIX_TYPES = {
    Unit.MATRIX_FP64: torch.float64,
    Unit.MATRIX_FP32: torch.float32,
    Unit.MATRIX_FP16: torch.float16,
    Unit.MATRIX_BF16: torch.bfloat16,
    Unit.MATRIX_FP8: torch.float8_e4m3fn,
    Unit.MATRIX_INT8: torch.int8,
}


def matrix_unit(dtype: torch.dtype) -> Unit:
    """The unit that multiplies matrices of this type."""
    if dtype.itemsize == 1:
        return Unit.MATRIX_FP8 if dtype.is_floating_point else Unit.MATRIX_INT8
    return next((unit for unit, native in MATRIX_TYPES.items() if native == dtype), Unit.MATRIX_FP32)
