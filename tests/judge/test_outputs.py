"""Which work of an output is done on the clock: all but a copy of its bytes."""

import itertools

import pytest
import torch

from warpsmith.judge.layout import BufferLayout, TensorMeta
from warpsmith.judge.outputs import OutputWriter
from warpsmith.judge.verdict import Rejection

SHAPE = (3, 4, 5)


def delivery_for(like, **fields):
    """And the judge's view of the output."""
    layout = BufferLayout((TensorMeta(SHAPE, torch.complex64),), (TensorMeta.of(like),), calls=1, **fields)
    memory = torch.zeros(layout.nbytes, dtype=torch.uint8)
    writer = OutputWriter(layout, memory)
    writer.inputs[0][0].copy_(fresh())
    return writer, lambda: layout.stacks(layout.outputs, memory[layout.input_bytes :], writer.permuted)[0][0]


def fresh():
    return torch.arange(1, 61).view(SHAPE) * (1 + 2j)


def stored_as(order):
    return fresh().permute(order).contiguous().permute([order.index(axis) for axis in range(3)])


def is_copied_on_the_clock(writer, seen, output):
    held = writer.hold(0, [output])
    early = torch.equal(seen(), output)
    writer.deliver(0, held)
    assert torch.equal(seen(), output)
    return early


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
def test_a_view_is_copied_on_the_clock_even_after_plain_outputs(view):
    writer, seen = delivery_for(fresh())
    writer.adapt_to([fresh()])
    assert is_copied_on_the_clock(writer, seen, view(writer.inputs[0][0]))


@pytest.mark.parametrize("reference", list(itertools.permutations(range(3))), ids=str)
def test_only_row_major_and_the_references_order_are_copied_off_the_clock(reference):
    for order in itertools.permutations(range(3)):
        writer, seen = delivery_for(stored_as(reference))
        writer.adapt_to([stored_as(order)])
        assert is_copied_on_the_clock(writer, seen, stored_as(order)) == (order not in (reference, (0, 1, 2)))


def test_the_stride_of_a_single_row_does_not_matter():
    writer, seen = delivery_for(torch.empty(1, 3, 4, 5).permute(0, 3, 1, 2))
    output = torch.arange(1.0, 61).view(3, 1, 4, 5).permute(1, 3, 0, 2)
    writer.adapt_to([output])
    assert not is_copied_on_the_clock(writer, seen, output)


def test_an_input_that_the_reference_writes_may_be_returned():
    writer, seen = delivery_for(fresh(), changed=(0,))
    assert not is_copied_on_the_clock(writer, seen, writer.inputs[0][0])


def test_a_held_output_is_out_of_the_solutions_reach():
    writer, seen = delivery_for(fresh())
    output = fresh()
    output.detach = lambda: 2 * fresh()
    held = writer.hold(0, [output])
    output.data = 3 * fresh()
    writer.deliver(0, held)
    assert torch.equal(seen(), fresh())


@pytest.mark.parametrize("output", [fresh()[:1], fresh().real.contiguous()], ids=["broadcast", "converted"])
def test_the_copy_does_no_work_for_a_timed_call(output):
    writer, _ = delivery_for(fresh())
    with pytest.raises(Rejection, match="it should"):
        writer.deliver(0, writer.hold(0, [output]))
