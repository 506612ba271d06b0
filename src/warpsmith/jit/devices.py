"""From PyTorch's devices to the GPUs behind them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.jit.gpu import PORTABLE_SHARED_BYTES, RTX_4090_SHARED_BYTES, Gpu

PORTABLE_SWITCH = "WARPSMITH_PORTABLE"  # at 1, any GPU takes the path of an AMD one, to test and time it
RTX_4090_SWITCH = "WARPSMITH_RTX4090"  # at 1, a GPU uses no feature and no shared memory that this card lacks

_gpus: dict[torch.device, Gpu | None] = {}


def gpu_for(device: torch.device) -> Gpu | None:
    """The GPU that runs kernels on tensors of this device, or None where the references run."""
    try:
        return _gpus[device]
    except KeyError:
        pass
    if device.type != "cuda":
        return _gpus.setdefault(device, None)
    if device.index is None:
        return gpu_for(resolve_device(device))
    return _gpus.setdefault(device, apply_switches(_open(device.index)))


def apply_switches(gpu: Gpu) -> Gpu:
    """Restricts a new `gpu` as the environment asks."""
    if os.environ.get(RTX_4090_SWITCH) == "1":
        gpu.restrict(RTX_4090_SHARED_BYTES, tensor_cores=True)
    if os.environ.get(PORTABLE_SWITCH) == "1":
        gpu.restrict(PORTABLE_SHARED_BYTES, tensor_cores=False)
    return gpu


@contextmanager
def standing_in(gpu: Gpu, device: torch.device) -> Iterator[None]:
    """Inside, `gpu` runs the kernels for tensors of `device`."""
    previous = gpu_for(device)
    _gpus[device] = gpu
    try:
        yield
    finally:
        _gpus[device] = previous


def resolve_device(device: str | torch.device | None = None) -> torch.device:
    """The CPU, or a GPU that exists, with its index. The default is the current GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    # Not `torch.device`, whose index is a byte: it reads "cuda:256" as "cuda:0".
    parsed = re.fullmatch(r"(cpu|cuda)(?::([0-9]+))?", str(device))
    if not parsed:
        raise ArgumentError(f"device is {str(device)!r}; it should be cpu, cuda or cuda:N")
    if parsed[1] == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ArgumentError(f"device is {str(device)!r}, but PyTorch sees no GPU; use cpu, or see `warpsmith doctor`")
    index = int(parsed[2]) if parsed[2] else torch.cuda.current_device()
    if index >= (count := torch.cuda.device_count()):
        raise ArgumentError(f"device is {str(device)!r}, but the last GPU is cuda:{count - 1}")
    return torch.device("cuda", index)


def _open(index: int) -> Gpu:
    if torch.version.hip:
        from warpsmith.jit.amd import AmdGpu

        return AmdGpu(index)
    try:
        from warpsmith.jit.nvidia import NvidiaGpu
    except ImportError as error:
        raise DeviceError("cuda-bindings is not installed; `pip install cuda-bindings` adds it") from error
    return NvidiaGpu(index)
