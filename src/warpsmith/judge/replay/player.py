"""A recording as a function that launches its kernels. Its process has none of the solution's host code."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from cuda.bindings import driver

from warpsmith.jit.nvidia import call_driver
from warpsmith.judge.layout import TensorMeta
from warpsmith.judge.replay.recording import HEADER, Address, Launch, Memcpy, Memset, Recording, streams_of

_PORTABLE_CLUSTER = 8
_MEMSETS = {1: "cuMemsetD8Async", 2: "cuMemsetD16Async", 4: "cuMemsetD32Async"}

Step = Callable[[int], object]  # it takes a stream's handle


class Player:
    def __init__(self, exported: torch.Tensor, shared: torch.Tensor, outputs: Sequence[TensorMeta]) -> None:
        def to_host(data: torch.Tensor) -> bytes:
            return data.cpu().numpy().tobytes()

        start = HEADER.size + HEADER.unpack(to_host(exported[: HEADER.size]))[0]
        recording = Recording.model_validate_json(to_host(exported[HEADER.size : start]))
        pieces = torch.split(exported[start:], [*recording.cubins, *recording.regions])
        self._cubins = [to_host(piece) for piece in pieces[: len(recording.cubins)]]  # the driver may read them later
        self._modules = [call_driver(driver.cuModuleLoadData, cubin) for cubin in self._cubins]
        self._regions = [shared, *(piece.clone() for piece in pieces[len(recording.cubins) :])]
        self._outputs = [
            meta.view(self._regions[region][offset:], permuted)
            for meta, ((region, offset), permuted) in zip(outputs, recording.outputs, strict=True)
        ]
        self._nodes, self._streams = recording.nodes, streams_of(recording.nodes)
        self._steps = [self._step(node.work) for node in self._nodes]
        self._side_streams = [torch.cuda.Stream() for _ in range(max(self._streams, default=0))]  # type: ignore[no-untyped-call]

    def __call__(self, inputs: Sequence[Any], outputs: Sequence[torch.Tensor]) -> list[Any]:
        """Launch every node, and make the current stream wait for all of them."""
        streams = [torch.cuda.current_stream(), *self._side_streams]
        ended: list[torch.cuda.Event] = []
        for side in self._side_streams:
            side.wait_stream(streams[0])
        for node, step, number in zip(self._nodes, self._steps, self._streams, strict=True):
            for earlier in node.after:
                if self._streams[earlier] != number:
                    streams[number].wait_event(ended[earlier])
            step(streams[number].cuda_stream)
            if self._side_streams:
                ended.append(streams[number].record_event())
        for side in self._side_streams:
            streams[0].wait_stream(side)
        pairs = zip(self._outputs, outputs, strict=True)
        return [
            given if ours.data_ptr() == given.data_ptr() and ours.is_contiguous() else ours for ours, given in pairs
        ]

    def _step(self, work: Launch | Memset | Memcpy | None) -> Step:
        match work:
            case Launch():
                return self._launcher(work)
            case Memset():
                memset = getattr(driver, _MEMSETS[work.element_bytes])
                return functools.partial(call_driver, memset, self._resolve(work.target), work.value, work.count)
            case Memcpy():
                ends = self._resolve(work.target), self._resolve(work.source)
                return functools.partial(call_driver, driver.cuMemcpyDtoDAsync, *ends, work.nbytes)
        return lambda stream: None

    def _resolve(self, address: Address) -> int:
        region, offset = self._regions[address[0]], address[1]
        if not 0 <= offset <= len(region):
            raise ValueError("the recording points outside its memory")
        return region.data_ptr() + offset

    def _launcher(self, launch: Launch) -> Step:
        function = call_driver(driver.cuModuleGetFunction, self._modules[launch.cubin], launch.name.encode())

        def allow(setting: str, value: int) -> None:
            attribute = getattr(driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{setting}")
            if call_driver(driver.cuFuncGetAttribute, attribute, function) < value:
                call_driver(driver.cuFuncSetAttribute, function, attribute, value)

        allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", launch.shared_bytes)
        allow("PREFERRED_SHARED_MEMORY_CARVEOUT", launch.carveout)
        if math.prod(launch.cluster) > _PORTABLE_CLUSTER:
            allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        config, attributes = driver.CUlaunchConfig(), _attributes(launch)
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes, config.numAttrs = launch.shared_bytes, len(attributes)
        if attributes:
            config.attrs = attributes
        values = [argument.relocated(self._resolve) for argument in launch.arguments]
        buffers = [ctypes.create_string_buffer(value, len(value)) for value in values]
        pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))

        def step(stream: int) -> None:
            config.hStream = driver.CUstream(stream)
            call_driver(driver.cuLaunchKernelEx, config, function, ctypes.addressof(pointers) if buffers else 0, 0)

        return step


def _attributes(launch: Launch) -> list[Any]:
    attributes = []

    def add(name: str) -> Any:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if math.prod(launch.cluster) > 1:
        cluster = add("CLUSTER_DIMENSION").clusterDim
        cluster.x, cluster.y, cluster.z = launch.cluster
    if launch.cooperative:
        add("COOPERATIVE").cooperative = 1
    if launch.pdl:
        add("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    return attributes
