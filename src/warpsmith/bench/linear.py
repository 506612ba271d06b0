"""`warpsmith bench linear`: dense products in BF16, beside PyTorch's."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from warpsmith import measure, progress
from warpsmith.bench.report import OURS, Machine, Report, Row, Score, checked_error, relative_error
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight, width_multiple
from warpsmith.formats.samples import exact_values, file_bytes, random_weight
from warpsmith.ops.linear import linear

DTYPE = torch.bfloat16
_CHECKED_ROWS = 256  # spread over the result
_MAX_COPIES = 256  # of the weights, to take in turn


def check(width: int, format: str) -> None:
    if width % (multiple := width_multiple(format)):
        raise ArgumentError(f"K is {width}; in {format} it should be a multiple of {multiple}")


@torch.no_grad()
def run(height: int, width: int, token_counts: Sequence[int], device: torch.device, format: str, peers: bool) -> Report:
    report = Report(f"Product with {height} by {width} weights, {format}", "tokens", "microseconds", Machine.of(device))
    products: dict[str, Callable[[Tensor, Tensor], Tensor]] = {OURS: linear}
    if peers and format == "BF16":
        products["cuBLAS" if device.type == "cuda" and not torch.version.hip else "PyTorch"] = (
            torch.nn.functional.linear
        )
    generator = torch.Generator(device).manual_seed(0)
    weight_bytes = height * width * file_bytes(format)
    with progress.task(f"Timing {height} by {width} in {format}", total=len(token_counts)) as advance:
        copies = measure.sets_to_stay_cold(int(weight_bytes), device)
        weights = [random_weight((height, width), format, generator) for _ in range(min(copies, _MAX_COPIES))]
        if copies > _MAX_COPIES:
            report.notes.append("The weights are so small that they stay in the cache.")
        for tokens in token_counts:
            moved = weight_bytes + tokens * (height + width) * DTYPE.itemsize
            calls = [
                (torch.randn(tokens, width, generator=generator, device=device).to(DTYPE), weight) for weight in weights
            ]
            floor = report.machine.min_seconds(moved, 2 * tokens * height * width, device)
            report.rows.append(Row(tokens, None, floor * 1e6, _race(products, calls)))
            advance(1)
    return report


def _race(products: Mapping[str, Callable[..., Tensor]], calls: list[tuple[Tensor, Weight]]) -> dict[str, Score]:
    x, weight = calls[0]
    rows = torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_ROWS), device=x.device).long()
    exact = x[rows].float() @ exact_values(weight).T
    errors = {name: relative_error(product(x, weight)[rows], exact) for name, product in products.items()}
    checked_error(errors[OURS], f"ws.linear at {len(x)} tokens")
    laps = {name: [functools.partial(product, *call) for call in calls] for name, product in products.items()}
    timings = measure.compare(laps, x.device)
    return {name: Score(timing.median * 1e6, timing.spread, errors[name]) for name, timing in timings.items()}
