"""The emulator as a back end of `warpsmith.jit`."""

import ctypes
import functools
import os
import threading

import numpy

from tests.emulator import build
from warpsmith.errors import DeviceError
from warpsmith.jit import Gpu, Kernel
from warpsmith.jit.kernel import Resources
from warpsmith.jit.signature import extents_of

MAX_THREADS = 1024
MAX_STATIC_SHARED = 48 * 1024
MAX_ACCESSES = 1 << 23
ACCESS = numpy.dtype(
    [("code", "u8"), ("phase", "u4"), ("offset", "u4"), ("bytes", "u4"), ("thread", "u2"), ("write", "u2")]
)


class KernelFault(DeviceError):
    """The kernel did something that is wrong on a GPU."""


class Range(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_size_t), ("end", ctypes.c_size_t))


class Image(ctypes.Structure):
    _fields_ = (("run", ctypes.c_void_p), ("constants", Range), ("static_shared", Range))


class Launch(ctypes.Structure):
    _fields_ = (
        ("image", ctypes.POINTER(Image)),
        ("arguments", ctypes.c_void_p),
        ("tensors", ctypes.POINTER(Range)),
        ("tensor_count", ctypes.c_uint),
        ("grid", ctypes.c_uint * 3),
        ("threads", ctypes.c_uint),
        ("shared_bytes", ctypes.c_uint),
        ("seed", ctypes.c_uint64),
        ("accesses", ctypes.c_void_p),
        ("access_room", ctypes.c_size_t),
        ("access_count", ctypes.c_size_t),
        ("failed_at", ctypes.c_size_t),
        ("failure", ctypes.c_char * 512),
    )


class EmulatedGpu(Gpu):
    """Few SMs keep persistent grids small; the shared memory is the least of any such target.

    With no tensor cores it runs `amd.cuh` itself, in place of primitives of its own.
    """

    def __init__(self, has_tensor_cores=True, hopper=False):
        super().__init__(
            name="emulator",
            arch="host",
            num_sms=4,
            shared_bytes=(227 if hopper else 99 if has_tensor_cores else 64) * 1024,
            l2_bytes=4 << 20,
            has_pdl=False,
            has_tensor_cores=has_tensor_cores,
            hopper=hopper,
            has_cublas=False,
        )
        self.seed = int(os.environ.get("WARPSMITH_EMULATOR_SEED", 0))  # of the order of blocks, warps, lanes
        self.trace = None  # a function here gets each launch's kernel and its accesses to shared memory

    compiler = "g++"
    verified = True

    def _load(self, variant):
        return EmulatedKernel(self, variant)

    def _encode(self, boxes):
        """A `Map` of asynchronous.h."""
        padding = (1,) * (4 - len(boxes.sizes))
        axes = (*boxes.sizes, *padding, *boxes.strides, *padding, *boxes.box, *padding)
        return (boxes.address, len(boxes.sizes), *axes, 0, 0)


class EmulatedKernel(Kernel):
    _one_at_a_time = threading.Lock()  # the runtime's state is global

    def __init__(self, gpu, variant):
        self._gpu = gpu
        self._run = runtime().emulator_run
        self._binary = build.kernel_binary(variant)
        library = build.load(self._binary)
        self._image = Image.in_dll(library, "emulator_image")
        shared = self._image.static_shared.end - self._image.static_shared.begin
        if shared > MAX_STATIC_SHARED:
            raise KernelFault(f"{variant} has {shared} bytes of static shared memory; 48 KB is the most")
        resources = Resources(
            registers=0,
            local_bytes=0,
            static_shared_bytes=shared,
            max_dynamic_shared_bytes=gpu.shared_bytes - shared,
            max_threads=min(library.emulator_launch_bound() or MAX_THREADS, MAX_THREADS),
        )
        super().__init__(variant, self._binary, resources)

    def launch(self, grid, threads, *arguments, **options):
        self._arguments.check(arguments)  # a GPU's launch can afford this only once
        with self._one_at_a_time:
            self._tensors = [Range(extent.start, extent.stop) for extent in extents_of(arguments)]
            super().launch(grid, threads, *arguments, **options)

    def prepare(self, grid, threads, *arguments, shared=0):
        prepared, fixed = super().prepare(grid, threads, *arguments, shared=shared), list(extents_of(arguments))

        def launch(tensors):
            with self._one_at_a_time:
                self._tensors = [Range(extent.start, extent.stop) for extent in (*fixed, *extents_of(tensors))]
                prepared(tensors)

        return launch

    def _submit(self, arguments, x, y, z, threads, shared, pdl):
        launch = Launch(
            image=ctypes.pointer(self._image),
            arguments=arguments,
            tensors=(Range * len(self._tensors))(*self._tensors),
            tensor_count=len(self._tensors),
            grid=(x, y, z),
            threads=threads,
            shared_bytes=shared,
            seed=self._gpu.seed,
        )
        if trace := self._gpu.trace:
            accesses = numpy.empty(MAX_ACCESSES, ACCESS)
            launch.accesses, launch.access_room = accesses.ctypes.data, len(accesses)
        if self._run(ctypes.byref(launch)):
            if trace:
                trace(self, accesses[: launch.access_count])
            return
        message = f"{self.variant}, {launch.failure.decode()}"
        if launch.failed_at:
            call = launch.failed_at - 1 - self._image.constants.begin  # the byte before the return address
            message += "".join(f"\n  at {line}" for line in build.source_lines(self._binary, call))
        raise KernelFault(message)

    def _resident_blocks(self, threads, shared):
        fits_twice = 2 * (shared + self.resources.static_shared_bytes) <= self._gpu.shared_bytes
        return 2 if fits_twice else 1


@functools.cache
def runtime():
    options = ["-DWS_PORTABLE_FIBERS"] if os.environ.get("WARPSMITH_EMULATOR_PORTABLE") else []
    library = build.load(build.runtime_binary(*options), ctypes.RTLD_GLOBAL)  # kernels link against it
    library.emulator_run.restype = ctypes.c_bool
    return library
