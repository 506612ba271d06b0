"""The export of one call's CUDA graph. It runs in the solution's process."""

import ctypes
from collections.abc import Callable
from graphlib import TopologicalSorter
from typing import Any

import torch
from cuda.bindings import driver

from warpsmith.errors import DeviceError
from warpsmith.jit.nvidia import call_driver
from warpsmith.judge.memory import SharedMemory, share
from warpsmith.judge.replay.cubins import LoadedCubins
from warpsmith.judge.replay.recording import HEADER, SHARED, Address, Argument, Launch, Memcpy, Memset, Node, Recording

_EDGE_BYTES, _EDGE_TYPE, _PROGRAMMATIC = 8, 2, 1  # of CUgraphEdgeData
_BUFFER_POINTER = 1  # CU_LAUNCH_PARAM_BUFFER_POINTER


def record(call: Callable[[], list[torch.Tensor]], shared: torch.Tensor, cubins: LoadedCubins) -> SharedMemory:
    """Capture `call`, which returns dense outputs, and return new shared memory that holds the recording."""
    graph, stream = torch.cuda.CUDAGraph(keep_graph=True), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with torch.cuda.stream(stream):
        call()  # libraries set up a workspace for each stream, which is no part of a call
    with torch.cuda.graph(graph, stream=stream):
        outputs = call()
    reader = _GraphReader(shared, cubins)
    nodes = reader.nodes(graph.raw_cuda_graph())
    places = [(reader.require(x.data_ptr()) if x.numel() else (SHARED, 0), not x.is_contiguous()) for x in outputs]
    sizes = [size for _, size in reader.regions]
    text = Recording(nodes=nodes, outputs=places, cubins=list(map(len, reader.cubins)), regions=sizes).model_dump_json()
    head = bytearray().join([HEADER.pack(len(text.encode())), text.encode(), *reader.cubins])

    exported = share(len(head) + sum(sizes), shared.device)
    exported.data[: len(head)].copy_(torch.frombuffer(head, dtype=torch.uint8))
    target = exported.data.data_ptr() + len(head)
    for base, size in reader.regions:
        call_driver(driver.cuMemcpyDtoD, target, base, size)
        target += size
    torch.cuda.synchronize(shared.device)
    return exported


class _GraphReader:
    def __init__(self, shared: torch.Tensor, loaded: LoadedCubins) -> None:
        self.cubins: list[bytes] = []
        self.regions: list[tuple[int, int]] = []  # the base and size of each allocation that a node points into
        self._shared, self._loaded = range(shared.data_ptr(), shared.data_ptr() + len(shared)), loaded

    def nodes(self, graph: int) -> list[Node]:
        count = _results(driver.cuGraphGetNodes, graph, 0)[1]
        handles = [int(node) for node in _results(driver.cuGraphGetNodes, graph, count)[0]] if count else []
        edges = {node: _dependencies(node) for node in handles}
        numbers = {node: number for number, node in enumerate(TopologicalSorter(edges).static_order())}
        return [
            Node(after=[numbers[earlier] for earlier in edges[node]], work=self._work(node, any(edges[node].values())))
            for node in numbers
        ]

    def locate(self, pointer: int) -> Address | None:
        if pointer in self._shared:
            return SHARED, pointer - self._shared.start
        status, base, size = driver.cuMemGetAddressRange(pointer)
        if status:
            return None
        if (region := (int(base), int(size))) not in self.regions:
            self.regions.append(region)
        return 1 + self.regions.index(region), pointer - int(base)

    def require(self, pointer: int) -> Address:
        if address := self.locate(pointer):
            return address
        raise DeviceError("it copies to or from the host")

    def _work(self, node: int, pdl: bool) -> Launch | Memset | Memcpy | None:
        kind = call_driver(driver.cuGraphNodeGetType, node).name.removeprefix("CU_GRAPH_NODE_TYPE_")
        if kind == "KERNEL":
            return self._launch(node, pdl)
        if kind == "MEMSET" and (fill := call_driver(driver.cuGraphMemsetNodeGetParams, node)).height == 1:
            target = self.require(int(fill.dst))
            return Memset(target=target, value=fill.value, element_bytes=fill.elementSize, count=fill.width)
        if kind == "MEMCPY" and (copy := call_driver(driver.cuGraphMemcpyNodeGetParams, node)).Height * copy.Depth == 1:
            target, source = int(copy.dstDevice) + copy.dstXInBytes, int(copy.srcDevice) + copy.srcXInBytes
            return Memcpy(target=self.require(target), source=self.require(source), nbytes=copy.WidthInBytes)
        if kind == "EMPTY":
            return None
        raise DeviceError(f"its graph has a {kind.lower()} node of a kind that is not recorded")

    def _launch(self, node: int, pdl: bool) -> Launch:
        launch = call_driver(driver.cuGraphKernelNodeGetParams, node)
        function = launch.func if int(launch.func) else call_driver(driver.cuKernelGetFunction, launch.kern)
        name = call_driver(driver.cuFuncGetName, function)
        cubin = self._loaded.find(name, int(call_driver(driver.cuFuncGetModule, function)))
        if cubin not in self.cubins:
            self.cubins.append(cubin)
        names = driver.CUlaunchAttributeID
        cluster, cooperative = (
            driver.cuGraphKernelNodeGetAttribute(node, attribute)[1]  # None where the GPU has no such feature
            for attribute in (names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE)
        )
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        return Launch(
            cubin=self.cubins.index(cubin),
            name=name.decode(),
            grid=(launch.gridDimX, launch.gridDimY, launch.gridDimZ),
            block=(launch.blockDimX, launch.blockDimY, launch.blockDimZ),
            cluster=(cluster.clusterDim.x, cluster.clusterDim.y, cluster.clusterDim.z) if cluster else (0, 0, 0),
            shared_bytes=launch.sharedMemBytes,
            carveout=call_driver(driver.cuFuncGetAttribute, carveout, function),
            cooperative=bool(cooperative and cooperative.cooperative),
            pdl=pdl,
            arguments=[Argument.of(data, self.locate) for data in _arguments(launch, function)],
        )


def _arguments(launch: Any, function: Any) -> list[bytes]:
    """A launch has either a pointer to each argument, or one buffer with all of them."""
    places: list[tuple[int, int]] = []  # each one's offset and size
    while not (info := driver.cuFuncGetParamInfo(function, len(places)))[0]:
        places.append(info[1:])
    pointers = ctypes.cast(int(launch.kernelParams) or int(launch.extra), ctypes.POINTER(ctypes.c_uint64))
    if int(launch.kernelParams) or not places:
        return [ctypes.string_at(pointers[number], size) for number, (_, size) in enumerate(places)]
    buffer = pointers[1] if pointers[0] == _BUFFER_POINTER else pointers[3]
    return [ctypes.string_at(buffer + offset, size) for offset, size in places]


def _dependencies(node: int) -> dict[int, bool]:
    """The nodes that one waits for, and whether by PDL. Not by the bindings, whose releases differ here."""
    query, count = ctypes.CDLL("libcuda.so.1").cuGraphNodeGetDependencies_v2, ctypes.c_size_t()
    status = query(ctypes.c_void_p(node), None, None, ctypes.byref(count))
    nodes, edges = (ctypes.c_uint64 * count.value)(), ctypes.create_string_buffer(_EDGE_BYTES * count.value)
    if status or (count.value and (status := query(ctypes.c_void_p(node), nodes, edges, ctypes.byref(count)))):
        raise DeviceError(f"cuGraphNodeGetDependencies failed with error {status}")
    return {earlier: edges.raw[_EDGE_BYTES * n + _EDGE_TYPE] == _PROGRAMMATIC for n, earlier in enumerate(nodes)}


def _results(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status:
        raise DeviceError(f"{function.__name__} failed: {status.name}")
    return list(results)
