"""The engine's ops as native code for the CPU. They read weights as those lie in memory, and compute in FP32.

`kernels.cpp` is the entry, and `matmul.h` the place to start reading.
"""

import functools
import logging
import os

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.jit.cpu import NATIVE
from warpsmith.ops.cpu.kernels import DENSE, Cpu

__all__ = ["Cpu", "cpu_for"]

SWITCH = "WARPSMITH_CPU"
TARGETS = {"native": NATIVE, "avx2": ("-march=haswell",), "plain": ("-DWS_PLAIN",), "reference": None}

_log = logging.getLogger(__name__)


def cpu_for(device: torch.device, dtype: torch.dtype = torch.float32) -> Cpu | None:
    """The kernels for a model of this type on this device, or None where a GPU's or the references run."""
    if device.type != "cpu" or dtype not in DENSE or jit.gpu_for(device) is not None:
        return None
    return _open(os.environ.get(SWITCH) or "native")


@functools.cache
def _open(target: str) -> Cpu | None:
    if target not in TARGETS:
        raise ArgumentError(f"{SWITCH} is {target!r}; it should be one of {', '.join(TARGETS)}")
    if (options := TARGETS[target]) is None:
        return None
    try:
        return Cpu(options)
    except DeviceError as error:
        _log.warning("The CPU runs slowly, in plain PyTorch, since %s. Its kernels need g++ or clang++.", error)
        return None
