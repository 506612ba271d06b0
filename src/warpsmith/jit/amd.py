"""The back end for AMD GPUs, on HIP's module API. PyTorch calls them "cuda" devices too."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref

import torch

from warpsmith.errors import DeviceError
from warpsmith.jit import hip, hiprtc
from warpsmith.jit.gpu import PORTABLE_SHARED_BYTES, Gpu
from warpsmith.jit.kernel import Kernel, Resources
from warpsmith.jit.variant import Variant

_FAMILIES = ("gfx103", "gfx11", "gfx12")  # RDNA2 and later
_MAX_THREADS, _STATIC_SHARED_BYTES, _LOCAL_BYTES, _REGISTERS = 0, 1, 3, 4  # of hipFunction_attribute
_RELAXED = 2  # of hipStreamCaptureMode


class AmdGpu(Gpu):
    def __init__(self, index: int) -> None:
        # From PyTorch, because HIP's own numbers for a device's attributes have changed between releases.
        properties = torch.cuda.get_device_properties(index)
        arch = properties.gcnArchName.partition(":")[0]
        if properties.warp_size != 32 or not arch.startswith(_FAMILIES):
            lack = "no 4-byte dot product" if properties.warp_size == 32 else f"waves of {properties.warp_size} lanes"
            raise DeviceError(
                f"cuda:{index} ({properties.name}) is {arch}, with {lack}; the kernels need waves of 32 "
                "and RDNA2 (gfx1030) or newer, so use the CPU"
            )
        super().__init__(
            name=properties.name,
            arch=arch,
            num_sms=properties.multi_processor_count,
            shared_bytes=PORTABLE_SHARED_BYTES,
            l2_bytes=properties.L2_cache_size,
            has_pdl=False,
            has_tensor_cores=False,  # RDNA3's have another shape than `mma`
        )
        self.index = index
        self.runtime = hip.runtime()

    def current_index(self) -> int:
        index = ctypes.c_int()
        self.runtime.hipGetDevice(byref(index))
        return index.value

    @property
    def compiler(self) -> str:
        major, minor = hiprtc.version()
        return f"hiprtc {major}.{minor} of ROCm {torch.version.hip}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU current in this thread, and allow set-up calls although a graph is being captured."""
        previous, mode = self.current_index(), ctypes.c_int(_RELAXED)
        self.runtime.hipThreadExchangeStreamCaptureMode(byref(mode))
        try:
            self.runtime.hipSetDevice(self.index)
            yield
        finally:
            self.runtime.hipThreadExchangeStreamCaptureMode(byref(mode))
            self.runtime.hipSetDevice(previous)

    def _load(self, variant: Variant) -> Kernel:
        return AmdKernel(self, variant, hiprtc.code_object(variant, self.arch))


class AmdKernel(Kernel):
    def __init__(self, gpu: AmdGpu, variant: Variant, code: bytes) -> None:
        def attribute(which: int) -> int:
            value = ctypes.c_int()
            gpu.runtime.hipFuncGetAttribute(byref(value), which, self._function)
            return value.value

        module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        with gpu.current():
            # The module is never unloaded: a captured graph may outlive any Python object.
            gpu.runtime.hipModuleLoadData(byref(module), code)
            gpu.runtime.hipModuleGetFunction(byref(self._function), module, variant.name.encode())
            static_shared = attribute(_STATIC_SHARED_BYTES)
            resources = Resources(
                registers=attribute(_REGISTERS),
                local_bytes=attribute(_LOCAL_BYTES),
                static_shared_bytes=static_shared,
                max_dynamic_shared_bytes=gpu.shared_bytes - static_shared,
                max_threads=attribute(_MAX_THREADS),
            )
        super().__init__(variant, code, resources)
        self._gpu = gpu
        self._code = code  # a runtime that loads lazily may read it later
        self._launch = gpu.runtime.hipModuleLaunchKernel

    def _submit(self, arguments: int, x: int, y: int, z: int, threads: int, shared: int, pdl: bool) -> None:
        gpu = self._gpu
        stream = torch._C._cuda_getCurrentRawStream(gpu.index)
        launch = self._function, x, y, z, threads, 1, 1, shared, stream, arguments, None
        try:
            if gpu.current_index() == gpu.index:
                self._launch(*launch)
            else:
                with gpu.current():
                    self._launch(*launch)
        except DeviceError as error:
            raise DeviceError(f"launching {self.variant}: {error}") from error

    def _resident_blocks(self, threads: int, shared: int) -> int:
        blocks = ctypes.c_int()
        with self._gpu.current():
            occupancy = self._gpu.runtime.hipModuleOccupancyMaxActiveBlocksPerMultiprocessor
            occupancy(byref(blocks), self._function, threads, shared)
        return blocks.value
