"""The peak bandwidth and arithmetic rates of a device, as measured on it.

A ceiling that is too low would flatter every result, so the highest of several measurements counts.
"""

import functools
import platform
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.jit import cache
from warpsmith.measure.cache import cache_bytes
from warpsmith.measure.timer import compare
from warpsmith.measure.units import MATRIX_TYPES, Unit

FORMAT_VERSION = 2  # of the ceilings on disk; it rises whenever a unit is measured in another way
_RATE = struct.Struct("<d")
_MEASUREMENTS = 3  # on any one of them the machine may be busy, which can only lower a rate

# A matmul can always be done in a wider type, which is faster where the hardware lacks the narrow one.
_WIDER = {
    Unit.MATRIX_INT8: Unit.MATRIX_FP8,
    Unit.MATRIX_FP8: Unit.MATRIX_BF16,
    Unit.MATRIX_FP16: Unit.MATRIX_BF16,
}

_THREADS = 256
_LOADS = 8
TILE_BYTES = _THREADS * _LOADS * 16

# This takes over a millisecond to read on the fastest cards, which makes the launch and the last wave negligible.
_GPU_BUFFER_BYTES = 4 << 30

# From one resident wave of blocks to many short ones: which is fastest depends on the card.
_BLOCKS_PER_SM = (2, 4, 16, 64, 256)

CHAINS = 8
STEPS = 64
_ARITHMETIC_BLOCKS_PER_SM = 24  # whole waves, whether four, six or eight are resident
_VECTOR_ROUNDS, _SPECIAL_ROUNDS = 128, 16  # about 2 ms each

_GPU_SIDE = 8192
_GPU_FP64_SIDE = 2048  # most cards do FP64 at a sixty-fourth of their FP32 rate
_CPU_SIDE = 1024
_CPU_ELEMENTS_PER_THREAD = 1 << 16  # with their results, these stay in a core's own cache


def ceiling(unit: Unit, device: torch.device) -> float:
    """A unit's peak in bytes or operations a second. The first few processes to ask each measure it once."""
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
    while len(rates) < _MEASUREMENTS and not measured:
        key = [f"format {FORMAT_VERSION}", unit, identity, torch.__version__, f"occasion {len(rates)}"]
        rates += _RATE.unpack(cache.fetch("ceiling", key, measure))
    return max(rates)


def _measure(unit: Unit, device: torch.device) -> float:
    if unit is Unit.MEMORY:
        return read_bandwidth(device)
    if unit is Unit.VECTOR:
        return vector_rate(device)
    if unit is Unit.SPECIAL:
        return special_rate(device)
    wider = ceiling(_WIDER[unit], device) if unit in _WIDER else 0.0
    if device.type == "cpu" and wider:  # PyTorch's CPU matmuls of these types can take seconds
        return wider
    if device.type == "cpu" and unit is Unit.MATRIX_BF16:
        wider = ceiling(Unit.MATRIX_FP32, device)
    return max(wider, matrix_rate(MATRIX_TYPES[unit], device))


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


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    """The operations a second of PyTorch's matmul on large random matrices, or 0 if it has none for this type."""
    side = _CPU_SIDE if device.type == "cpu" else _GPU_FP64_SIDE if dtype == torch.float64 else _GPU_SIDE
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, side, side, device=device, generator=generator).mul_(16).to(dtype)
    matmul = functools.partial(torch.mm, a, b.T)
    if dtype == torch.int8:
        matmul = functools.partial(torch._int_mm, a, b.T)
    elif dtype.itemsize == 1:
        one = torch.ones((), device=device)
        matmul = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    with _tf32():
        try:
            return 2 * side**3 / _best_seconds(matmul, device, calls=1 if device.type == "cpu" else 2)
        except (RuntimeError, ValueError):
            if dtype.itemsize > 1:
                raise
            return 0.0


def vector_rate(device: torch.device) -> float:
    if device.type == "cpu":  # a matmul is PyTorch's best loop of multiply-adds
        return matrix_rate(torch.float32, device)
    return 2 * _instruction_rate(device, special=False, rounds=_VECTOR_ROUNDS)


def special_rate(device: torch.device) -> float:
    if device.type == "cuda":
        return _instruction_rate(device, special=True, rounds=_SPECIAL_ROUNDS)
    x, out = torch.linspace(-4, 4, 2 * _CPU_ELEMENTS_PER_THREAD * torch.get_num_threads()).view(2, -1)
    calls = (functools.partial(function, x, out=out) for function in (torch.exp, torch.exp2))
    return len(x) / min(_best_seconds(call, device, calls=16) for call in calls)


def run_chains(gpu: jit.Gpu, sums: torch.Tensor, *, special: bool, rounds: int) -> None:
    """For each element of `sums`, a thread takes CHAINS chains through `rounds` * STEPS steps."""
    kernel = gpu.kernel(Path(__file__).with_name("arithmetic.cu"), SPECIAL=special, CHAINS=CHAINS, STEPS=STEPS)
    kernel.launch(len(sums) // _THREADS, _THREADS, 1.0, rounds, sums)


def _instruction_rate(device: torch.device, *, special: bool, rounds: int) -> float:
    gpu = jit.gpu_for(device)
    assert gpu is not None
    sums = torch.empty(gpu.num_sms * _ARITHMETIC_BLOCKS_PER_SM * _THREADS, device=device)
    seconds = _best_seconds(lambda: run_chains(gpu, sums, special=special, rounds=rounds), device, calls=2)
    return len(sums) * CHAINS * STEPS * rounds / seconds


def _best_seconds(call: Callable[[], object], device: torch.device, *, calls: int) -> float:
    return compare({"peak": [call] * calls}, device, capture=False)["peak"].quickest


@contextmanager
def _tf32() -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
