"""`warpsmith bench moe`: one BF16 MoE layer, after its router, at each token count."""

import functools
import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from warpsmith import measure, progress
from warpsmith.bench.moe_peers import Contender, Layer
from warpsmith.bench.report import OURS, Machine, Report, Row, Score
from warpsmith.bench.shapes import LayerShape
from warpsmith.errors import WarpsmithError
from warpsmith.ops.moe import moe

DTYPE = torch.bfloat16

# A lap reads at least this much on a GPU: about a millisecond, which hides the start of a graph's replay.
_LAP_BYTES = 3 << 30
_MOST_CALLS_A_LAP = 64

# A wrong answer gets no time. Rounding to BF16 at every stage gives a relative error of about 0.005.
_WRONG = 0.05


class Inputs(NamedTuple):
    """The arguments of one call, the same tensors for every contender."""

    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor


@torch.no_grad()
def run(shape: LayerShape, token_counts: Sequence[int], peers: Mapping[str, Contender], device: torch.device) -> Report:
    report = Report(f"MoE layer of {shape}, BF16", "tokens", "microseconds", Machine.of(device))
    generator = torch.Generator(device).manual_seed(0)
    with progress.task(f"Timing {shape.name}", total=len(token_counts)) as advance:
        sets = measure.sets_to_stay_cold(int(_bytes(shape, 1, shape.top_k)), device)
        weight_sets = [_random_experts(shape, generator) for _ in range(sets)]
        for tokens in token_counts:
            calls = _random_calls(shape, tokens, weight_sets, generator)
            report.rows.append(_race(report, shape, calls, peers))
            advance(1)
    return report


def _race(report: Report, shape: LayerShape, calls: list[Inputs], peers: Mapping[str, Contender]) -> Row:
    first = calls[0]
    tokens, device = len(first.x), first.x.device
    exact = _in_float32(*first)
    entries: list[tuple[str, Layer, float]] = [(OURS, moe, _distance(moe(*first), exact))]
    if not entries[0][2] < _WRONG:
        raise WarpsmithError(f"ws.moe is wrong at {tokens} tokens, with a relative error of {entries[0][2]:.2g}")
    for name, peer in peers.items():
        try:
            entries += [(name, layer, error) for layer, error in _working(peer(shape, tokens), first, exact)]
        except Exception as failure:
            report.leave_out(name, failure)

    laps = {entry: [functools.partial(entry[1], *inputs) for inputs in calls] for entry in entries}
    scores: dict[str, Score] = {}
    for (name, _, error), timing in measure.compare(laps, device).items():
        if name not in scores or timing.median * 1e6 < scores[name].value:
            scores[name] = Score(timing.median * 1e6, timing.spread, error)

    distinct = statistics.fmean(measure.distinct_experts(inputs.ids, shape.experts) for inputs in calls)
    floor = _bytes(shape, tokens, distinct) / report.machine.bytes_a_second
    host = measure.host_cost(laps[entries[0]][0], device).median * 1e6 if device.type == "cuda" else None
    return Row(tokens, distinct, floor * 1e6, scores, host)


def _working(layers: list[Layer], inputs: Inputs, exact: Tensor) -> list[tuple[Layer, float]]:
    """A peer's settings that run here, each with its error. One card's tiles may not fit another."""
    working = []
    failure: Exception = ValueError("it offers no tile choice")
    for layer in layers:
        try:
            error = _distance(layer(*inputs), exact)
            if not error < _WRONG:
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
                layer(*inputs)
            finally:
                torch.cuda.set_sync_debug_mode("default")


def _bytes(shape: LayerShape, tokens: int, distinct: float) -> float:
    return measure.moe_bytes(tokens, distinct, shape.hidden, shape.inner, DTYPE)


def _random_experts(shape: LayerShape, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    def matrices(rows: int, columns: int) -> Tensor:
        empty = torch.empty(shape.experts, rows, columns, dtype=DTYPE, device=generator.device)
        return empty.normal_(std=columns**-0.5, generator=generator)

    return matrices(2 * shape.inner, shape.hidden), matrices(shape.hidden, shape.inner)


def _random_calls(
    shape: LayerShape, tokens: int, weight_sets: list[tuple[Tensor, Tensor]], generator: torch.Generator
) -> list[Inputs]:
    """One lap: whole rotations over the weights, with new tokens and uniform routing in every call."""
    device = generator.device
    if device.type == "cuda":
        each = _bytes(shape, tokens, measure.expected_experts(tokens, shape.experts, shape.top_k))
        weight_sets = weight_sets * math.ceil(min(_LAP_BYTES / each, _MOST_CALLS_A_LAP) / len(weight_sets))
    draw = functools.partial(torch.randn, generator=generator, device=device)
    calls = []
    for gate_up, down in weight_sets:
        logits, ids = draw(tokens, shape.experts).topk(shape.top_k)
        calls.append(Inputs(draw(tokens, shape.hidden).to(DTYPE), gate_up, down, ids.int(), logits.softmax(-1)))
    return calls


def _in_float32(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The yardstick for errors. It shares no code with any contender, our CPU back end included."""
    result = torch.zeros_like(x, dtype=torch.float32)
    for expert in torch.unique(ids).tolist():
        token, slot = torch.where(ids == expert)
        gate, up = (x[token].float() @ gate_up[expert].float().T).chunk(2, dim=-1)
        inner = torch.nn.functional.silu(gate) * up * weights[token, slot, None]
        result.index_add_(0, token, inner @ down[expert].float().T)
    return result


def _distance(result: Tensor, exact: Tensor) -> float:
    return float(torch.dist(result.float(), exact) / torch.linalg.vector_norm(exact))
