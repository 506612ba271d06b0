"""What this device can do at best, measured on it. A ceiling that is too low would flatter every result."""

import functools
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.measure.cache import cache_bytes
from warpsmith.measure.timer import compare

_THREADS = 256
_LOADS = 8
TILE_BYTES = _THREADS * _LOADS * 16

# Over a millisecond of reading on the fastest cards, beside which the launch and the last blocks are nothing.
_GPU_BUFFER_BYTES = 4 << 30

# From one resident wave of blocks to many short ones: which is fastest depends on the card.
_BLOCKS_A_MULTIPROCESSOR = (2, 4, 16, 64, 256)


@functools.cache
def read_bandwidth(device: torch.device) -> float:
    """Bytes a second from the device's main memory: by our streaming kernel, or a reduction on the CPU."""
    if device.type == "cpu":
        data = torch.rand(2 * cache_bytes(device))  # four bytes each: eight times the cache
        return data.nbytes / compare({"sum": [data.sum]}, device)["sum"].median
    gpu = jit.gpu_for(device)
    assert gpu is not None
    free, _ = torch.cuda.mem_get_info(device)
    tiles = min(_GPU_BUFFER_BYTES, free // 2) // TILE_BYTES
    data = torch.empty(tiles, TILE_BYTES // 4, device=device).normal_()
    grids = [count * gpu.multiprocessors for count in _BLOCKS_A_MULTIPROCESSOR]
    timings = compare({grid: [functools.partial(stream, gpu, data, grid)] for grid in grids}, device)
    return data.nbytes / min(timing.median for timing in timings.values())


def stream(gpu: jit.Gpu, data: torch.Tensor, blocks: int) -> torch.Tensor:
    """Read `data`, a whole number of tiles; returns each warp's wrapping sum of its 32-bit words."""
    sums = torch.empty(blocks * _THREADS // 32, dtype=torch.int32, device=data.device)
    kernel = gpu.kernel(Path(__file__).with_name("stream.cu"), THREADS=_THREADS, LOADS=_LOADS)
    kernel.launch(blocks, _THREADS, data, data.nbytes // TILE_BYTES, sums)
    return sums
