"""`warpsmith bench moe`: one MoE layer with BF16 activations, after its router, at each token count."""

import statistics
import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from warpsmith import measure, progress
from warpsmith.bench import moe_inputs
from warpsmith.bench.moe_inputs import Inputs
from warpsmith.bench.moe_peers import Contender, Layer
from warpsmith.bench.report import OURS, WRONG, Machine, Report, Row, Score, checked_error, relative_error
from warpsmith.bench.shapes import LayerShape
from warpsmith.errors import ArgumentError
from warpsmith.formats import width_multiple
from warpsmith.ops.moe import moe


def check(shape: LayerShape, format: str) -> None:
    multiple = width_multiple(format)
    if shape.hidden % multiple or shape.inner % multiple:
        raise ArgumentError(f"{shape} cannot be in {format}, whose rows are a multiple of {multiple} long")


@torch.no_grad()
def run(
    shape: LayerShape,
    token_counts: Sequence[int],
    peers: Mapping[str, Contender],
    device: torch.device,
    format: str = "BF16",
) -> Report:
    check(shape, format)
    report = Report(f"MoE layer of {shape}, {format}", "tokens", "microseconds", Machine.of(device))
    if peers and (format, shape.activation, shape.biases) != ("BF16", "silu", False):
        report.notes.append(f"Left out: {', '.join(peers)}. Peers are run only in BF16, with SiLU and no biases.")
        peers = {}
    generator = torch.Generator(device).manual_seed(0)
    with progress.task(f"Timing {shape.name} in {format}", total=len(token_counts)) as advance:
        layers = moe_inputs.random_layers(shape, format, generator)
        for tokens in token_counts:
            calls = moe_inputs.random_calls(shape, format, tokens, layers, generator)
            report.rows.append(_race(report, shape, format, calls, peers))
            advance(1)
    return report


def _race(report: Report, shape: LayerShape, format: str, calls: list[Inputs], peers: Mapping[str, Contender]) -> Row:
    first = calls[0]
    tokens, device = len(first.x), first.x.device
    exact = moe_inputs.in_float32(first)
    own_error = checked_error(relative_error(first.bound(moe)(), exact), f"ws.moe at {tokens} tokens")
    entries: list[tuple[str, Layer, float]] = [(OURS, moe, own_error)]
    for name, peer in peers.items():
        try:
            entries += [(name, layer, error) for layer, error in _working(peer(shape, tokens), first, exact)]
        except Exception as failure:
            report.leave_out(name, failure)

    laps = {entry: [inputs.bound(entry[1]) for inputs in calls] for entry in entries}
    scores: dict[str, Score] = {}
    for (name, _, error), timing in measure.compare(laps, device).items():
        if name not in scores or timing.median * 1e6 < scores[name].value:
            scores[name] = Score(timing.median * 1e6, timing.spread, error)

    distinct = statistics.fmean(measure.distinct_experts(inputs.ids, shape.experts) for inputs in calls)
    work = moe_inputs.traffic(shape, format, tokens, distinct), moe_inputs.operations(shape, tokens)
    floor = report.machine.min_seconds(*work, device)
    host = measure.host_cost(laps[entries[0]][0], device).median * 1e6 if device.type == "cuda" else None
    return Row(tokens, distinct, floor * 1e6, scores, host)


def _working(layers: list[Layer], inputs: Inputs, exact: Tensor) -> list[tuple[Layer, float]]:
    """A peer's settings that run here, each with its error. One card's tiles may not fit another."""
    working = []
    failure: Exception = ValueError("it offers no tile choice")
    for layer in layers:
        try:
            error = relative_error(inputs.bound(layer)(), exact)
            if not error < WRONG:
                raise ValueError(f"its answer is wrong, with a relative error of {error:.2g}")
            _require_no_waiting(layer, inputs)
            working.append((layer, error))
        except Exception as caught:
            failure = caught
    if not working:
        raise failure
    return working


def _require_no_waiting(layer: Layer, inputs: Inputs) -> None:
    """Raise if `layer` waits for the GPU, which inside a capture would spoil the stream for everyone."""
    if inputs.x.is_cuda:
        with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
            torch.cuda.set_sync_debug_mode("error")
            try:
                inputs.bound(layer)()
            finally:
                torch.cuda.set_sync_debug_mode("default")
