"""The back end for NVIDIA GPUs, on the driver API and in the context that PyTorch uses."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from warpsmith.errors import DeviceError
from warpsmith.jit import nvrtc
from warpsmith.jit.gpu import Gpu
from warpsmith.jit.kernel import Kernel, Resources
from warpsmith.jit.tensor_map import TensorMapDesc
from warpsmith.jit.variant import Variant

# CUlaunchConfig: grid, block, shared bytes, stream, attributes and their count. Filling it with one call
# is several times as fast as going through the bindings' ten setters.
_CONFIG = struct.Struct("3I3IIPPI")
_TENSOR_MAP = struct.Struct("16q")
_FIRST_WITH_MAPS = 12000  # CUDA 12.0


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number: int = call_driver(driver.cuDriverGetVersion)
    return number // 1000, number % 1000 // 10


def check_driver() -> None:
    """A cubin loads on any driver of its compiler's major version, or a later one."""
    (major, minor), needed = driver_version(), nvrtc.version()[0]
    if major < needed:
        raise DeviceError(
            f"the driver has CUDA {major}.{minor}, too old for NVRTC {needed}; "
            f"update it, or `pip install 'cuda-bindings[all]=={major}.*'`"
        )


class NvidiaGpu(Gpu):
    def __init__(self, index: int) -> None:
        call_driver(driver.cuInit, 0)
        device = call_driver(driver.cuDeviceGet, index)

        def attribute(name: str) -> int:
            which = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(call_driver(driver.cuDeviceGetAttribute, which, device))

        name = call_driver(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < 80:
            raise DeviceError(
                f"cuda:{index} ({name}) is sm_{capability}; the kernels need sm_80 (Ampere) or newer, so use the CPU"
            )
        super().__init__(
            name=name,
            arch="sm_90a" if capability == 90 else f"sm_{capability}",  # "a" adds wgmma and setmaxnreg
            num_sms=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            has_pdl=capability >= 90,
            hopper=capability == 90,
        )
        self.index = index
        self.context = call_driver(driver.cuDevicePrimaryCtxRetain, device)

    @property
    def compiler(self) -> str:
        major, minor = nvrtc.version()
        return f"NVRTC {major}.{minor}"

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU current in this thread, and allow set-up calls although a graph is being captured."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call_driver(driver.cuCtxPushCurrent, self.context)
        try:
            mode = call_driver(driver.cuThreadExchangeStreamCaptureMode, relaxed)
            try:
                yield
            finally:
                driver.cuThreadExchangeStreamCaptureMode(mode)
        finally:
            driver.cuCtxPopCurrent()

    def address_of(self, tensor: torch.Tensor) -> int:
        if tensor.is_cuda or not tensor.numel():
            return tensor.data_ptr()
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        with self.current():
            return int(call_driver(driver.cuPointerGetAttribute, attribute, tensor.data_ptr()))

    def _load(self, variant: Variant) -> Kernel:
        check_driver()
        return NvidiaKernel(self, variant, nvrtc.cubin(variant, self.arch))

    def _encode(self, boxes: TensorMapDesc) -> tuple[int, ...]:
        return _tensor_map(self, boxes)


def _tensor_map(gpu: NvidiaGpu, boxes: TensorMapDesc) -> tuple[int, ...]:
    """Not by the bindings' wrapper, which gives the driver a map that is aligned to only 16 bytes."""
    memory, rank = ctypes.create_string_buffer(2 * _TENSOR_MAP.size), len(boxes.sizes)
    start = -ctypes.addressof(memory) % _TENSOR_MAP.size
    with gpu.current():
        address = call_driver(driver.cuGetProcAddress, b"cuTensorMapEncodeTiled", _FIRST_WITH_MAPS, 0)
        status = ctypes.CFUNCTYPE(ctypes.c_int)(int(address))(
            ctypes.byref(memory, start),
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * boxes.strides[0]}").value,
            rank,
            ctypes.c_void_p(boxes.address),
            (ctypes.c_uint64 * rank)(*boxes.sizes),
            (ctypes.c_uint64 * rank)(*boxes.strides[1:]),
            (ctypes.c_uint32 * rank)(*boxes.box),
            (ctypes.c_uint32 * rank)(*[1] * rank),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE.value,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B.value,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B.value,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE.value,
        )
    if status:
        raise _failure(f"mapping {boxes}", driver.CUresult(status))
    return _TENSOR_MAP.unpack_from(memory, start)


class NvidiaKernel(Kernel):
    def __init__(self, gpu: NvidiaGpu, variant: Variant, cubin: bytes) -> None:
        def attribute(name: str) -> int:
            which = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            return int(call_driver(driver.cuFuncGetAttribute, which, self._function))

        with gpu.current():
            # The module is never unloaded: a captured graph may outlive any Python object.
            module = call_driver(driver.cuModuleLoadData, cubin)
            self._function = call_driver(driver.cuModuleGetFunction, module, variant.name.encode())
            static_shared = attribute("SHARED_SIZE_BYTES")
            resources = Resources(
                registers=attribute("NUM_REGS"),
                local_bytes=attribute("LOCAL_SIZE_BYTES"),
                static_shared_bytes=static_shared,
                max_dynamic_shared_bytes=gpu.shared_bytes - static_shared,
                max_threads=attribute("MAX_THREADS_PER_BLOCK"),
            )
            self._shared_allowed = attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES")
        super().__init__(variant, cubin, resources)
        self._gpu = gpu
        self._cubin = cubin  # a driver that loads lazily may read it later
        self._context = int(gpu.context)
        self._config = driver.CUlaunchConfig()
        self._config_memory = (ctypes.c_char * _CONFIG.size).from_address(self._config.getPtr())
        self._overlap = driver.CUlaunchAttribute()
        self._overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1
        self._overlap_address = self._overlap.getPtr()

    def _submit(self, arguments: int, x: int, y: int, z: int, threads: int, shared: int, pdl: bool) -> None:
        gpu = self._gpu
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        stream = torch._C._cuda_getCurrentRawStream(gpu.index)  # `current_stream` costs as much as a launch
        attributes = (self._overlap_address, 1) if pdl and gpu.has_pdl else (0, 0)
        _CONFIG.pack_into(self._config_memory, 0, x, y, z, threads, 1, 1, shared, stream, *attributes)
        status, context = driver.cuCtxGetCurrent()
        if not status and int(context) == self._context:
            (status,) = driver.cuLaunchKernelEx(self._config, self._function, arguments, 0)
        else:  # another GPU is current, or this thread has not used one yet
            with gpu.current():
                (status,) = driver.cuLaunchKernelEx(self._config, self._function, arguments, 0)
        if status:
            raise _failure(f"launching {self.variant}", status)

    def _resident_blocks(self, threads: int, shared: int) -> int:
        if shared > self._shared_allowed:
            self._allow_shared(shared)
        with self._gpu.current():
            occupancy = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor
            return int(call_driver(occupancy, self._function, threads, shared))

    def _allow_shared(self, shared: int) -> None:
        """A kernel gets more than 48 KB only if it asks."""
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._gpu.current():
            call_driver(driver.cuFuncSetAttribute, self._function, limit, shared)
        self._shared_allowed = shared


def call_driver(function: Any, *arguments: object) -> Any:
    """The result of a driver function, if it has one."""
    try:
        status, *results = function(*arguments)
    except RuntimeError as error:  # the library is missing, or too old to have this function
        raise DeviceError(f"the NVIDIA driver cannot be used: {error}") from error
    if status:
        raise _failure(function.__name__, status)
    return results[0] if results else None


def _failure(action: str, status: Any) -> DeviceError:
    _, text = driver.cuGetErrorString(status)
    message = f"{action} failed: {(text or b'unknown error').decode()} ({status.name})"
    if status.name in ("CUDA_ERROR_INVALID_IMAGE", "CUDA_ERROR_NO_BINARY_FOR_GPU"):
        message += "; `warpsmith doctor` says whether NVRTC and the driver match"
    return DeviceError(message)
