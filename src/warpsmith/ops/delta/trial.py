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
_ACCEPTED = 2  # of the drafts in the second sequence's log
_WIDTH = 4


def checked(gpu: jit.Gpu, layer: GatedDelta, dtype: torch.dtype, decoding: bool, drafts: bool) -> jit.Gpu:
    heads, epsilon = layer.heads, layer.norm.epsilon

    def run(gpu: jit.Gpu | None, inputs: Inputs) -> list[Tensor]:
        convolution, decay_rate = inputs.normal(heads.channels, heads.conv_kernel), inputs.factors(heads.value) / -16
        norm = Norm(inputs.factors(heads.head_dim_v), epsilon)
        weights = GatedDelta(heads, convolution, decay_rate, inputs.normal(heads.value), norm)
        conv, ssm, log, lengths = ((len(_SLOTS) + 1, *shape) for shape, _ in heads.slot_layout(dtype))
        starts = [span.stop if decoding else span.start for span in _SPANS]
        state = DeltaState(
            inputs.normal(*conv, dtype=dtype),
            inputs.normal(*ssm, deviation=0.2),
            inputs.normal(*log, deviation=0.5),
            inputs.integers([starts[1] - _ACCEPTED, 0, starts[0]])[:, None].expand(lengths).contiguous(),
        )
        outputs = []
        for batch in _batches(inputs, decoding, drafts):
            arguments = inputs.normal(len(batch.positions), heads.columns, dtype=dtype), weights, state, batch
            outputs += [launch.gated_delta_rule(gpu, *arguments) if gpu else reference.gated_delta_rule(*arguments)]
        ends = state.lengths[:, :1].cpu() - torch.arange(1, heads.conv_kernel, device="cpu")  # the inputs that count
        windows = [ring[end % len(ring)] for ring, end in zip(state.conv_state.cpu(), ends, strict=True)]
        return [*outputs, *windows, state.ssm_state.flatten(2), state.lengths]

    key = "delta_step" if decoding else "delta_chunks and delta_scan", heads, dtype, epsilon, drafts
    trial = selfcheck.against_reference(run, 2 * selfcheck.BF16)  # a chunk's products round their operands in turn
    return selfcheck.passing("DeltaNet", gpu, layer.convolution.device, lambda _: key, trial)


def _batches(inputs: Inputs, decoding: bool, drafts: bool) -> list[ForwardBatch]:
    """With drafts, a second batch accepts some of those that the first has logged."""
    slots, page_table = inputs.integers(_SLOTS), inputs.integers([0] * len(_SLOTS))[:, None]
    if decoding:
        width, starts = (_WIDTH, (0, 1 + _ACCEPTED)) if drafts else (1, (0,))
        rows = ([span.stop + start + row for span in _SPANS for row in range(width)] for start in starts)
        return [ForwardBatch(inputs.integers(each), page_table, state_slots=slots, width=width) for each in rows]
    snapshots = [-1] * sum(span.length for span in _SPANS)
    snapshots[PAGE_TOKENS - 1] = _SNAPSHOT_SLOT
    return [ForwardBatch.of_spans(_SPANS, page_table, state_slots=slots, snapshots=inputs.integers(snapshots))]
