"""Which work of an output is done on the clock: all but a copy of its bytes."""

import itertools

import pytest
import torch

from warpsmith.judge.layout import BufferLayout, TensorMeta
from warpsmith.judge.outputs import CallBuffers
from warpsmith.judge.verdict import Rejection

SHAPE = (3, 4, 5)


def buffers_for(like, **fields):
    layout = BufferLayout((TensorMeta(SHAPE, torch.complex64),), (TensorMeta.of(like),), **fields)
    memory = layout.stage([fresh()], torch.device("cpu"))
    return CallBuffers(layout, memory), memory


def fresh():
    return torch.arange(1, 61).view(SHAPE) * (1 + 2j)


def stored_as(order):
    return fresh().permute(order).contiguous().permute([order.index(axis) for axis in range(3)])


def is_copied_on_the_clock(buffers, memory, output):
    [dense], [slot] = buffers.densify([output]), buffers.layout.output_slots
    buffers.deliver([dense])
    assert torch.equal(slot.meta.view(memory[slot.padded], permuted=not dense.is_contiguous()), output)
    return dense is not output


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: fresh()[:1].expand(SHAPE),
        lambda x: fresh().repeat(1, 1, 2)[..., ::2],
        lambda x: fresh()._neg_view(),
        lambda x: fresh().conj(),
        lambda x: stored_as((2, 1, 0)),
    ],
    ids=["input", "expanded", "gaps", "negated", "conjugated", "transposed"],
)
def test_a_view_is_copied_on_the_clock(view):
    buffers, memory = buffers_for(fresh())
    assert is_copied_on_the_clock(buffers, memory, view(buffers.inputs[0]))


@pytest.mark.parametrize("reference", list(itertools.permutations(range(3))), ids=str)
def test_only_row_major_and_the_references_order_are_copied_off_the_clock(reference):
    for order in itertools.permutations(range(3)):
        buffers, memory = buffers_for(stored_as(reference))
        assert is_copied_on_the_clock(buffers, memory, stored_as(order)) == (order not in (reference, (0, 1, 2)))


def test_the_stride_of_a_single_row_does_not_matter():
    buffers, memory = buffers_for(torch.empty(1, 3, 4, 5).permute(0, 3, 1, 2))
    output = torch.arange(1.0, 61).view(3, 1, 4, 5).permute(1, 3, 0, 2)
    assert not is_copied_on_the_clock(buffers, memory, output)


def test_an_input_that_the_reference_writes_may_be_returned():
    buffers, memory = buffers_for(fresh(), changed=(0,))
    assert not is_copied_on_the_clock(buffers, memory, buffers.inputs[0])


@pytest.mark.parametrize("output", [fresh()[:1], fresh().real.contiguous()], ids=["broadcast", "converted"])
def test_the_copy_does_no_work_for_a_timed_call(output):
    buffers, _ = buffers_for(fresh())
    with pytest.raises(Rejection, match="it should"):
        buffers.densify([output])
