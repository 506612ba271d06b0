"""Compile, cache and launch device code.

    gpu = jit.gpu_for(x.device)
    kernel = gpu.kernel(Path(__file__).with_name("scale.cu"), ELEMENT=x.dtype, HIDDEN=2048)
    kernel.launch(tokens, 256, x, out, 0.5)

A back end is a subclass of `Gpu` and one of `Kernel`; `nvidia` is the one for CUDA, and `amd` the one for HIP.
"""

from warpsmith.jit.devices import gpu_for, resolve_device
from warpsmith.jit.gpu import Gpu
from warpsmith.jit.kernel import Grid, Kernel
from warpsmith.jit.signature import Argument, Fields, Later
from warpsmith.jit.tensor_map import can_map
from warpsmith.jit.tuning import tuned
from warpsmith.jit.variant import Constant

__all__ = [
    "Argument",
    "Constant",
    "Fields",
    "Gpu",
    "Grid",
    "Kernel",
    "Later",
    "can_map",
    "gpu_for",
    "resolve_device",
    "tuned",
]
