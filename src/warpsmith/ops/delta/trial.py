"""The self-check of a Gated DeltaNet layer, with weights and a state that are made up."""

import torch
from torch import Tensor

from warpsmith import jit
from warpsmith.jit import selfcheck
from warpsmith.jit.selfcheck import Inputs
from warpsmith.ops.batch import PAGE_TOKENS, ForwardBatch, Span
from warpsmith.ops.delta import launch, reference
from warpsmith.ops.delta.layer import DeltaState, GatedDelta
from warpsmith.ops.norm import Norm

_SPANS = Span(0, 2 * PAGE_TOKENS + 5), Span(PAGE_TOKENS - 3, 9)
_SLOTS, _SNAPSHOT_SLOT = (2, 0), 1


def checked(gpu: jit.Gpu, layer: GatedDelta, dtype: torch.dtype, decoding: bool) -> jit.Gpu:
    heads, epsilon = layer.heads, layer.norm.epsilon

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
        convolution, decay_rate = inputs.normal(heads.channels, heads.conv_kernel), inputs.factors(heads.value) / -16
        norm = Norm(inputs.factors(heads.head_dim_v), epsilon)
        weights = GatedDelta(heads, convolution, decay_rate, inputs.normal(heads.value), norm)
        conv_shape, ssm_shape = heads.state_shapes(len(_SLOTS) + 1)
        state = DeltaState(inputs.normal(*conv_shape, dtype=dtype), inputs.normal(*ssm_shape, deviation=0.2))
        batch = _batch(inputs, decoding)
        arguments = inputs.normal(len(batch.positions), heads.columns, dtype=dtype), weights, state, batch
        output = launch.gated_delta_rule(gpu, *arguments) if gpu else reference.gated_delta_rule(*arguments)
        return [output, state.conv_state, state.ssm_state.flatten(2)]

    key = "delta_step" if decoding else "delta_chunks and delta_scan", heads, dtype, epsilon
    trial = selfcheck.against_reference(run, 2 * selfcheck.BF16)  # a chunk's products round their operands in turn
    return selfcheck.passing("DeltaNet", gpu, layer.convolution.device, lambda _: key, trial)


def _batch(inputs: Inputs, decoding: bool) -> ForwardBatch:
    slots, page_table = inputs.integers(_SLOTS), inputs.integers([0] * len(_SLOTS))[:, None]
    if decoding:
        return ForwardBatch(inputs.integers([span.stop for span in _SPANS]), page_table, state_slots=slots)
    snapshots = [-1] * sum(span.length for span in _SPANS)
    snapshots[PAGE_TOKENS - 1] = _SNAPSHOT_SLOT
    return ForwardBatch.of_spans(_SPANS, page_table, state_slots=slots, snapshots=inputs.integers(snapshots))
