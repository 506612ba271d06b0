"""`warpsmith bench dequant`: packed weights to BF16, beside a plain copy of as many bytes."""

import functools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from warpsmith import jit, measure, progress
from warpsmith.bench.report import OURS, Machine, Report, Row, Score
from warpsmith.errors import ArgumentError, WarpsmithError
from warpsmith.formats import QUANT_FORMATS, Quantized, samples
from warpsmith.formats.quant_formats import NON_LINEAR
from warpsmith.formats.repack import GGUF_BLOCKS

DTYPE = torch.bfloat16
SCALAR = "scalar"

# On a GPU, the gate and up matrices of a Qwen3-30B layer: the result is many times the size of any L2.
SHAPES = {"cuda": (128, 1536, 2048), "cpu": (4, 256, 2048)}
_ROUNDS = {"cuda": 12, "cpu": 4}
_GPU_COPY_BYTES = 1 << 30
_THREADS = 256

Calls = dict[str, Callable[[], Tensor]]  # each contender's, on the same weights


def check(format: str) -> None:
    if format == "BF16":
        raise ArgumentError("the format is BF16, which is what the others are turned into; it should be another")


@torch.no_grad()
def run(format: str, device: torch.device) -> Report:
    check(format)
    shape, generator = SHAPES[device.type], torch.Generator(device).manual_seed(0)
    count = math.prod(shape)
    moved = count * (samples.file_bytes(format) + DTYPE.itemsize)
    with progress.task(f"Timing {format}"):
        machine = Machine.of(device, copying=copy_bandwidth(device))
        sets = [_random_calls(shape, format, generator) for _ in range(measure.sets_to_stay_cold(int(moved), device))]
        _require_exact(*sets[0])
        laps = {name: [calls[name] for _, calls in sets] for name in sets[0][1]}
        timings = measure.compare(laps, device, rounds=_ROUNDS[device.type])

    scores = {name: Score(timing.median * 1e6, timing.spread) for name, timing in timings.items()}
    row = Row(count, None, moved / machine.bytes_a_second * 1e6, scores)
    notes = [f"Warpsmith reads and writes {moved / timings[OURS].median / 1e9:,.1f} GB/s, and its result is exact."]
    if SCALAR in scores:
        notes.append("The scalar kernel has a thread for each weight and a table in memory, and gives the same result.")
    return Report(f"{format} {list(shape)} to BF16", "weights", "microseconds", machine, [row], notes=notes)


@functools.cache
def copy_bandwidth(device: torch.device) -> float:
    """Bytes read plus bytes written in a second, by the faster of PyTorch's two ways to move them."""
    size = _GPU_COPY_BYTES if device.type == "cuda" else 4 * measure.cache_bytes(device)
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)
    ways = {"copy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}
    timings = measure.compare({name: [way, way] for name, way in ways.items()}, device, rounds=_ROUNDS[device.type])
    return 2 * source.nbytes / min(timing.median for timing in timings.values())


def scalar(gpu: jit.Gpu, data: Tensor) -> Tensor:
    """IQ4_XS rows in a file's layout to BF16, by `scalar_iq4_xs.cu`."""
    blocks = data.shape[-1] // GGUF_BLOCKS["IQ4_XS"].nbytes
    result = data.new_empty((*data.shape[:-1], blocks * QUANT_FORMATS["IQ4_XS"].block), dtype=DTYPE)
    kernel = gpu.kernel(Path(__file__).with_name("scalar_iq4_xs.cu"), THREADS=_THREADS)
    kernel.launch(-(-result.numel() // _THREADS), _THREADS, data, _codebook(data.device), result.numel(), result)
    return result


@functools.cache
def _codebook(device: torch.device) -> Tensor:
    return torch.tensor(NON_LINEAR, dtype=torch.float32, device=device)


def _random_calls(shape: tuple[int, ...], format: str, generator: torch.Generator) -> tuple[Quantized, Calls]:
    peers: Calls = {}
    if format == "IQ4_XS" and (gpu := jit.gpu_for(generator.device)) is not None:
        data = samples.random_file_rows(shape, format, generator)
        weight, peers[SCALAR] = Quantized(data, format), functools.partial(scalar, gpu, data)
    else:
        weight = samples.random_packed(shape, format, generator)
    return weight, {OURS: functools.partial(weight.dequantize, DTYPE), **peers}


def _require_exact(weight: Quantized, calls: Calls) -> None:
    exact = samples.exact_values(weight).to(DTYPE)
    for name, call in calls.items():
        if not torch.equal(call(), exact):
            raise WarpsmithError(f"the {name} kernel decodes {weight.format} wrongly")
