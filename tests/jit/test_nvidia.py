"""The back end's logic, against the bindings' real structures and a pretended driver."""

import ctypes
from pathlib import Path

import pytest
import torch
from cuda.bindings import driver

from warpsmith.errors import DeviceError
from warpsmith.jit import nvidia
from warpsmith.jit.tensor_map import TensorMapDesc

INCREMENT = Path(__file__).with_name("increment.cu")
OK = driver.CUresult.CUDA_SUCCESS
PRIMARY, OTHER, STREAM = 0x1000, 0x2000, 0x7F00_0000_3000
GLOBAL = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
ENCODE = ctypes.CFUNCTYPE(  # as in cuda.h
    *(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_uint32, ctypes.c_void_p),
    *[ctypes.POINTER(ctypes.c_uint64)] * 2,
    *[ctypes.POINTER(ctypes.c_uint32)] * 2,
    *[ctypes.c_int] * 4,
)


class Driver:
    def __init__(self, major=9, minor=0):
        self.facts = {"COMPUTE_CAPABILITY_MAJOR": major, "COMPUTE_CAPABILITY_MINOR": minor}
        self.contexts, self.mode = [PRIMARY], GLOBAL
        self.shared_allowed, self.launch_status, self.version = 48 << 10, OK, 13000

    def __getattr__(self, name):
        results = {
            "cuInit": (),
            "cuDriverGetVersion": (self.version,),
            "cuDeviceGet": (driver.CUdevice(0),),
            "cuDeviceGetName": (b"Pretended\0   ",),
            "cuDevicePrimaryCtxRetain": (driver.CUcontext(PRIMARY),),
            "cuModuleGetFunction": (driver.CUfunction(1),),
            "cuGetErrorString": (b"too many resources requested for launch",),
        }
        return getattr(driver, name) if name.startswith("CU") else lambda *_: (OK, *results[name])

    def cuDeviceGetAttribute(self, which, device):
        return OK, self.facts.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 200 << 10)

    def cuPointerGetAttribute(self, which, address):
        assert which is driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_POINTER
        return OK, address + (1 << 40)

    def cuCtxGetCurrent(self):
        return OK, driver.CUcontext(self.contexts[-1])

    def cuCtxPushCurrent(self, context):
        self.contexts.append(int(context))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, driver.CUcontext(self.contexts.pop())

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.mode, mode = mode, self.mode
        return OK, mode

    def cuModuleLoadData(self, cubin):
        assert self.contexts[-1] == PRIMARY
        assert self.mode != GLOBAL
        return OK, driver.CUmodule(1)

    def cuFuncGetAttribute(self, which, function):
        values = {"MAX_THREADS_PER_BLOCK": 1024, "MAX_DYNAMIC_SHARED_SIZE_BYTES": self.shared_allowed}
        return OK, values.get(which.name.removeprefix("CU_FUNC_ATTRIBUTE_"), 0)

    def cuFuncSetAttribute(self, function, which, value):
        self.shared_allowed = value
        return (OK,)

    def cuGetProcAddress(self, symbol, version, flags):
        assert (symbol, version) == (b"cuTensorMapEncodeTiled", 12000)
        self.encode = ENCODE(self.encode_tiled)
        return OK, ctypes.cast(self.encode, ctypes.c_void_p).value, None

    def encode_tiled(self, map, type, rank, address, sizes, strides, box, steps, *modes):
        if map % 64 or address % 16 or max(strides[: rank - 1]) >> 40:
            return driver.CUresult.CUDA_ERROR_INVALID_VALUE.value
        self.encoded = type, address, sizes[:rank], strides[: rank - 1], box[:rank], steps[:rank], modes
        (ctypes.c_int64 * 16).from_address(map)[:] = range(-8, 8)
        return OK.value

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        assert self.contexts[-1] == PRIMARY
        assert config.sharedMemBytes <= self.shared_allowed
        self.config = config
        self.first_argument = ctypes.POINTER(ctypes.c_uint64).from_address(parameters)[0]
        return (self.launch_status,)


@pytest.fixture
def pretend(monkeypatch):
    def install(*capability):
        monkeypatch.setattr(nvidia, "driver", Driver(*capability))
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: STREAM, raising=False)
        return nvidia.driver

    return install


def attributes_of(config):
    """The bindings show only attributes that were set through them, so find where they keep the pointer."""
    model = driver.CUlaunchConfig()
    model.attrs = [driver.CUlaunchAttribute()]
    slots = [(ctypes.c_uint64 * 7).from_address(each.getPtr()) for each in (model, config)]
    [address] = (ours for theirs, ours in zip(*slots, strict=True) if theirs)
    return address


def increment():
    return nvidia.NvidiaGpu(0).kernel(INCREMENT, STEP=1)


@pytest.mark.parametrize(
    ("capability", "arch", "pdl"),
    [((8, 0), "sm_80", False), ((8, 9), "sm_89", False), ((9, 0), "sm_90a", True), ((12, 0), "sm_120", True)],
)
def test_the_capability_decides_the_target_and_dependent_launch(pretend, capability, arch, pdl):
    fake = pretend(*capability)
    gpu = nvidia.NvidiaGpu(0)
    assert (gpu.name, gpu.arch, gpu.has_pdl) == ("Pretended", arch, pdl)
    gpu.kernel(INCREMENT, STEP=1).launch(1, 32, None)
    assert fake.config.numAttrs == pdl


def test_a_gpu_before_ampere(pretend):
    pretend(7, 5)
    with pytest.raises(DeviceError, match=r"Pretended\) is sm_75; the kernels need sm_80"):
        nvidia.NvidiaGpu(0)


def test_the_bindings_read_back_what_was_packed(pretend):
    fake, values, kernel = pretend(), torch.zeros(1), increment()
    kernel.launch((2, 3, 4), 96, values, shared=100 << 10)
    config = fake.config
    assert (config.gridDimX, config.gridDimY, config.gridDimZ) == (2, 3, 4)
    assert (config.blockDimX, config.blockDimY, config.blockDimZ) == (96, 1, 1)
    assert (config.sharedMemBytes, int(config.hStream)) == (100 << 10, STREAM)
    attribute = driver.CUlaunchAttribute(attributes_of(config))
    assert attribute.id == driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    assert attribute.value.programmaticStreamSerializationAllowed == 1
    assert fake.first_argument == values.data_ptr()
    kernel.launch(1, 32, values, pdl=False)
    assert fake.config.numAttrs == 0


@pytest.mark.parametrize("current", [0, OTHER])
def test_the_threads_context_is_borrowed_and_given_back(pretend, current):
    fake = pretend()
    fake.contexts = [current]
    increment().launch(7, 32, None)
    assert (fake.config.gridDimX, fake.contexts, fake.mode) == (7, [current], GLOBAL)


def test_a_failed_launch_names_the_kernel_and_the_reason(pretend):
    pretend().launch_status = driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(DeviceError, match=r"launching increment.cu\(STEP=1\) failed: too many resources"):
        increment().launch(1, 32, None)


def test_a_tensor_map_is_made_at_an_aligned_address(pretend):
    fake, gpu = pretend(), nvidia.NvidiaGpu(0)
    up = torch.empty(4, 144, 136, dtype=torch.bfloat16)[:, 72:]
    assert gpu.tensor_map(up, 1, 128) == tuple(range(-8, 8))
    assert fake.encoded == (1, up.data_ptr(), [136, 72, 4], [272, 144 * 272], [64, 128, 1], [1, 1, 1], (0, 3, 3, 0))
    with pytest.raises(DeviceError, match=r"mapping .* failed: .*INVALID_VALUE"):
        gpu._encode(TensorMapDesc(up.data_ptr(), (64, 2), (2, 1 << 40), (64, 8)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_without_a_driver():
    with pytest.raises(DeviceError):
        nvidia.NvidiaGpu(99)


def test_a_driver_that_is_older_than_nvrtc_is_told_the_remedy(pretend):
    pretend().version = 12080
    with pytest.raises(DeviceError, match=r"CUDA 12.8, too old for NVRTC 13.*cuda-bindings\[all\]==12"):
        nvidia.NvidiaGpu(0).kernel(INCREMENT)


def test_the_driver_says_where_pinned_memory_is(pretend):
    pretend()
    host = torch.empty(8)
    assert nvidia.NvidiaGpu(0).address_of(host[2:]) == host.data_ptr() + 8 + (1 << 40)
