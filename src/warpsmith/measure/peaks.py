"""The highest rate of each arithmetic unit, in operations a second. Each takes a fraction of a second to measure."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from warpsmith import jit
from warpsmith.measure.timer import compare

CHAINS = 8
STEPS = 64
_THREADS = 256
_BLOCKS_PER_SM = 24  # whole waves, whether four, six or eight are resident
_VECTOR_ROUNDS, _SPECIAL_ROUNDS = 128, 16  # about 2 ms each

_GPU_SIDE = 8192
_GPU_FP64_SIDE = 2048  # most cards do FP64 at a sixty-fourth of their FP32 rate
_CPU_SIDE = 1024
_CPU_ELEMENTS_A_THREAD = 1 << 16  # with their results, these stay in a core's own cache


def matrix_rate(dtype: torch.dtype, device: torch.device) -> float:
    """By the library's product of two large random matrices; 0 if it has none for this type."""
    side = _CPU_SIDE if device.type == "cpu" else _GPU_FP64_SIDE if dtype == torch.float64 else _GPU_SIDE
    generator = torch.Generator(device).manual_seed(0)
    a, b = torch.randn(2, side, side, device=device, generator=generator).mul_(16).to(dtype)
    product = functools.partial(torch.mm, a, b.T)
    if dtype == torch.int8:
        product = functools.partial(torch._int_mm, a, b.T)
    elif dtype.itemsize == 1:
        one = torch.ones((), device=device)
        product = functools.partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    with _tf32():
        try:
            return 2 * side**3 / _best_seconds(product, device, calls=1 if device.type == "cpu" else 2)
        except (RuntimeError, ValueError):
            if dtype.itemsize > 1:
                raise
            return 0.0


def vector_rate(device: torch.device) -> float:
    if device.type == "cpu":  # a product is the library's best loop of multiply-adds
        return matrix_rate(torch.float32, device)
    return 2 * _instruction_rate(device, special=False, rounds=_VECTOR_ROUNDS)


def special_rate(device: torch.device) -> float:
    if device.type == "cuda":
        return _instruction_rate(device, special=True, rounds=_SPECIAL_ROUNDS)
    x, out = torch.linspace(-4, 4, 2 * _CPU_ELEMENTS_A_THREAD * torch.get_num_threads()).view(2, -1)
    calls = (functools.partial(function, x, out=out) for function in (torch.exp, torch.exp2))
    return len(x) / min(_best_seconds(call, device, calls=16) for call in calls)


def run_chains(gpu: jit.Gpu, sums: torch.Tensor, *, special: bool, rounds: int) -> None:
    """For each element of `sums`, a thread takes CHAINS chains through `rounds` * STEPS steps."""
    kernel = gpu.kernel(Path(__file__).with_name("arithmetic.cu"), SPECIAL=special, CHAINS=CHAINS, STEPS=STEPS)
    kernel.launch(len(sums) // _THREADS, _THREADS, 1.0, rounds, sums)


def _instruction_rate(device: torch.device, *, special: bool, rounds: int) -> float:
    gpu = jit.gpu_for(device)
    assert gpu is not None
    sums = torch.empty(gpu.num_sms * _BLOCKS_PER_SM * _THREADS, device=device)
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
