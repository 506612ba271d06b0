"""What this device can do at best, measured on it. A ceiling that is too low would flatter every result."""

import functools
import platform
import struct
from contextlib import suppress
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.jit import cache
from warpsmith.measure import peaks
from warpsmith.measure.cache import cache_bytes
from warpsmith.measure.timer import compare
from warpsmith.measure.units import MATRIX_TYPES, Unit

FORMAT_VERSION = 2  # of the ceilings on disk; it rises whenever a unit is measured in another way
_RATE = struct.Struct("<d")
_OCCASIONS = 3  # on any one of them the machine may be busy, which can only lower a rate

# A product can always be done in a wider type, which is faster where the hardware lacks the narrow one.
_WIDER = {
    Unit.MATRIX_INT8: Unit.MATRIX_FP8,
    Unit.MATRIX_FP8: Unit.MATRIX_BF16,
    Unit.MATRIX_FP16: Unit.MATRIX_BF16,
}

_THREADS = 256
_LOADS = 8
TILE_BYTES = _THREADS * _LOADS * 16

# Over a millisecond of reading on the fastest cards, beside which the launch and the last blocks are nothing.
_GPU_BUFFER_BYTES = 4 << 30

# From one resident wave of blocks to many short ones: which is fastest depends on the card.
_BLOCKS_PER_SM = (2, 4, 16, 64, 256)


def ceiling(unit: Unit, device: torch.device) -> float:
    """Bytes or operations a second: the highest that the first few processes to ask have measured."""
    device = jit.resolve_device(device)
    return _highest(unit, device, _identity(device))


def datasheet_bandwidth(device: torch.device) -> float | None:
    """Bytes a second at the pins: two transfers a clock, over the whole bus. None if the driver does not say."""
    if device.type != "cuda":
        return None
    from cuda.bindings import driver

    driver.cuInit(0)
    _, handle = driver.cuDeviceGet(jit.resolve_device(device).index)
    attribute = driver.CUdevice_attribute
    _, kilohertz = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, handle)
    _, bits = driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, handle)
    return 2 * 1000 * int(kilohertz) * int(bits) / 8 if kilohertz and bits else None


@functools.cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second from the device's main memory: by our streaming kernel, or a reduction on the CPU."""
    if device.type == "cpu":
        data = torch.rand(2 * cache_bytes(device))  # four bytes each: eight times the cache
        return data.nbytes / compare({"sum": [data.sum]}, device)["sum"].quickest
    gpu = jit.gpu_for(device)
    assert gpu is not None
    free, _ = torch.cuda.mem_get_info(device)
    tiles = min(_GPU_BUFFER_BYTES, free // 2) // TILE_BYTES
    data = torch.empty(tiles, TILE_BYTES // 4, device=device).normal_()
    grids = [count * gpu.num_sms for count in _BLOCKS_PER_SM]
    timings = compare({grid: [functools.partial(stream, gpu, data, grid)] for grid in grids}, device)
    return data.nbytes / min(timing.median for timing in timings.values())


def stream(gpu: jit.Gpu, data: torch.Tensor, blocks: int) -> torch.Tensor:
    """Read `data`, a whole number of tiles; returns each warp's wrapping sum of its 32-bit words."""
    sums = torch.empty(blocks * _THREADS // 32, dtype=torch.int32, device=data.device)
    kernel = gpu.kernel(Path(__file__).with_name("stream.cu"), THREADS=_THREADS, LOADS=_LOADS)
    kernel.launch(blocks, _THREADS, data, data.nbytes // TILE_BYTES, sums)
    return sums


@functools.cache
def _highest(unit: Unit, device: torch.device, identity: str) -> float:
    """Reads the measurements in the kernel cache's folder, and adds one if there are too few."""
    measured = False

    def measure() -> bytes:
        nonlocal measured
        measured = True
        return _RATE.pack(_measure(unit, device))

    rates: list[float] = []
    while len(rates) < _OCCASIONS and not measured:
        key = [f"format {FORMAT_VERSION}", unit, identity, torch.__version__, f"occasion {len(rates)}"]
        rates += _RATE.unpack(cache.fetch("ceiling", key, measure))
    return max(rates)


def _measure(unit: Unit, device: torch.device) -> float:
    if unit is Unit.MEMORY:
        return read_bandwidth(device)
    if unit is Unit.VECTOR:
        return peaks.vector_rate(device)
    if unit is Unit.SPECIAL:
        return peaks.special_rate(device)
    wider = ceiling(_WIDER[unit], device) if unit in _WIDER else 0.0
    if device.type == "cpu" and wider:  # PyTorch's own products of these types can take seconds
        return wider
    if device.type == "cpu" and unit is Unit.MATRIX_BF16:
        wider = ceiling(Unit.MATRIX_FP32, device)
    return max(wider, peaks.matrix_rate(MATRIX_TYPES[unit], device))


def _identity(device: torch.device) -> str:
    if device.type == "cuda":
        return str(torch.cuda.get_device_properties(device).uuid)
    return f"{_processor()}, {torch.get_num_threads()} threads"


@functools.cache
def _processor() -> str:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        return "\n".join(line for line in first.splitlines() if line.startswith(("model", "flags", "CPU", "Features")))
    return platform.processor()
