"""`warpsmith bench exp`: powers of two a second, from the hardware's instruction, a polynomial, and both at once."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import jit, measure, progress
from warpsmith.bench.report import Machine, Race, Row, Score

CHAINS = 16  # a thread of exponentials.cu
THREADS = 256
LARGEST = 12  # errors are for powers down to minus this, below which a weight no longer counts in BF16
BF16_ROUNDING = 2.0**-8

_BLOCKS_PER_SM = 24  # whole waves, whether four, six or eight are resident
_STEPS = 512  # about 2 ms
_CPU_VALUES, _CPU_STEPS = 1 << 15, 8


class Way(NamedTuple):
    dtype: torch.dtype = torch.float32
    sixteenths: int = 0  # that take the polynomial

    def name(self, source: str) -> str:
        if self.sixteenths:
            return "polynomial" if self.sixteenths == CHAINS else f"mix, {self.sixteenths}/16 polynomial"
        return f"{source}, {'FP32' if self.dtype == torch.float32 else 'FP16' if self.dtype == torch.half else 'BF16'}"


PLAIN = Way()
MIXES = tuple(Way(sixteenths=count) for count in (2, 4, 6, 7, 8, 10))
WAYS = (PLAIN, Way(torch.float16), Way(torch.bfloat16), Way(sixteenths=CHAINS), *MIXES)


@torch.no_grad()
def run(device: torch.device) -> Race:
    gpu = jit.gpu_for(device)
    count = _CPU_VALUES if gpu is None else gpu.num_sms * _BLOCKS_PER_SM * THREADS * CHAINS
    iterate: Callable[[Way, Tensor, int], Tensor] = reference if gpu is None else functools.partial(launch, gpu)
    steps, source = (_CPU_STEPS, "library") if gpu is None else (_STEPS, "hardware")
    x = torch.linspace(0, LARGEST, count, device=device)
    with progress.task("Timing exponentials"):
        machine = Machine.of(device)
        errors = {way: float((iterate(way, x.to(way.dtype), 1) * x.double().exp2() - 1).abs().max()) for way in WAYS}
        timings = measure.compare(
            {way: [functools.partial(iterate, way, x.to(way.dtype), steps)] for way in WAYS}, device
        )

    scores = {
        way: Score(count * steps / timing.median / 1e9, timing.spread, errors[way]) for way, timing in timings.items()
    }
    row = Row(count * steps, None, scores[PLAIN].value, {way.name(source): score for way, score in scores.items()})
    best = max(MIXES, key=lambda way: scores[way].value)
    notes = [
        f"The error is the largest relative one from 2^-{LARGEST} to 1, the exponent's rounding included.",
        "On the CPU each operation is a pass of PyTorch's, so the polynomial shows only its error."
        if gpu is None
        else f"The best mix, {best.sixteenths}/16, is {scores[best].value / row.limit:.2f}× the hardware alone. "
        f"Its error is {errors[best] / BF16_ROUNDING:.1%} of BF16's rounding.",
    ]
    return Race("Powers of two", "exponentials", "billions a second", machine, [row], notes=notes)


def launch(gpu: jit.Gpu, way: Way, x: Tensor, steps: int) -> Tensor:
    """x -> 2^-x, `steps` times over. x fills whole blocks."""
    kernel = gpu.kernel(Path(__file__).with_name("exponentials.cu"), TYPE=way.dtype, SIXTEENTHS=way.sixteenths)
    y = torch.empty_like(x)
    kernel.launch(len(x) // (THREADS * CHAINS), THREADS, x, steps, y)
    return y


def reference(way: Way, x: Tensor, steps: int) -> Tensor:
    """`launch` in plain PyTorch."""
    chosen = [chain for chain in range(CHAINS) if chain * way.sixteenths % CHAINS < way.sixteenths]
    x = x.view(-1, CHAINS)
    for _ in range(steps):
        exponents = -x
        x = exponents.exp2()
        if chosen:
            whole = exponents[:, chosen].round()
            rest = exponents[:, chosen] - whole
            x[:, chosen] = (((0.0550089512 * rest + 0.24221101) * rest + 0.69328293) * rest + 1).ldexp(whole)
    return x.flatten()
