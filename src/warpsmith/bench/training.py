"""One MoE layer's forward and backward pass in BF16, for the input, both matrices and the routing weights."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from warpsmith import measure, progress
from warpsmith.bench import moe_inputs
from warpsmith.bench.moe_inputs import Inputs
from warpsmith.bench.moe_peers import Contender
from warpsmith.bench.report import OURS, Machine, Report, Row, Score, checked_error, peak_bytes, relative_error
from warpsmith.bench.shapes import LayerShape
from warpsmith.ops.moe import moe

_PASSES = 3  # over each weight: forward, for the input's gradient, and for its own


def run(shape: LayerShape, token_counts: Sequence[int], peers: Mapping[str, Contender], device: torch.device) -> Report:
    report = Report(f"MoE layer of {shape}, forward and backward", "tokens", "microseconds", Machine.of(device))
    report.notes.append("The error is the largest of the four gradients', against FP32 autograd.")
    if peers and (shape.activation, shape.biases) != ("silu", False):
        report.notes.append(f"Left out: {', '.join(peers)}. Peers are run only with SiLU and no biases.")
        peers = {}
    generator = torch.Generator(device).manual_seed(0)
    with progress.task(f"Timing the training of {shape.name}", total=len(token_counts)) as advance:
        layers = moe_inputs.random_layers(shape, "BF16", generator)[:1]  # a pass writes as much as it reads
        for tokens in token_counts:
            inputs = moe_inputs.random_calls(shape, "BF16", tokens, layers, generator)[0]
            dy = torch.randn(inputs.x.shape, generator=generator, device=device).to(inputs.x.dtype)
            distinct = measure.distinct_experts(inputs.ids, shape.experts)
            work = moe_inputs.traffic(shape, "BF16", tokens, distinct), moe_inputs.operations(shape, tokens)
            floor = _PASSES * report.machine.min_seconds(*work, device)
            report.rows.append(Row(tokens, distinct, floor * 1e6, _race(report, shape, inputs, dy, peers)))
            advance(1)
    return report


def _race(
    report: Report, shape: LayerShape, inputs: Inputs, dy: Tensor, peers: Mapping[str, Contender]
) -> dict[str, Score]:
    exact = _gradients(_in_float32, inputs, dy, torch.float32)

    def tried(layer: Callable[..., Tensor]) -> tuple[Callable[[], object], float, int | None]:
        step = functools.partial(_gradients, lambda tensors: tensors.bound(layer)(), inputs, dy, dy.dtype)
        return step, max(map(relative_error, step(), exact)), peak_bytes(step, dy.device) if dy.is_cuda else None

    entries = {OURS: tried(moe)}
    checked_error(entries[OURS][1], f"ws.moe's gradient at {len(dy)} tokens")
    for name, peer in peers.items():
        try:
            entries[name] = tried(peer(shape, len(dy))[0])
        except Exception as failure:
            report.leave_out(name, failure)
    timings = measure.compare({name: [entry[0]] * 2 for name, entry in entries.items()}, dy.device, capture=False)
    return {name: Score(timing.median * 1e6, timing.spread, *entries[name][1:]) for name, timing in timings.items()}


def _gradients(layer: Callable[[Inputs], Tensor], inputs: Inputs, dy: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    tensors: Any = inputs.x, *inputs.experts[:2]
    leaves = [leaf.detach().requires_grad_() for leaf in (*(tensor.to(dtype) for tensor in tensors), inputs.weights)]
    y = layer(Inputs(leaves[0], inputs.experts._replace(gate_up=leaves[1], down=leaves[2]), inputs.ids, leaves[3]))
    return torch.autograd.grad(y, leaves, dy.to(dtype))


def _in_float32(inputs: Inputs) -> Tensor:
    """With the experts apart, or autograd would make a whole stack of zeros for each one's gradient."""
    gate_up, down = (torch.unbind(stack) for stack in inputs.experts[:2])  # type: ignore[arg-type]
    return moe_inputs.in_float32(inputs._replace(experts=inputs.experts._replace(gate_up=gate_up, down=down)))  # type: ignore[arg-type]
