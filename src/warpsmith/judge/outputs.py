"""A solution's outputs as dense tensors, whose bytes are all that the judge needs. It runs in the solution's process.

A solution that returns its outputs is not timed for a copy that one which fills them does without. That is fair only
for dense bytes. A view leaves work to its reader, so it is copied, on the clock.
"""

from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.judge.layout import BufferLayout
from warpsmith.judge.verdict import Rejection, Status


class CallBuffers:
    def __init__(self, layout: BufferLayout, memory: torch.Tensor) -> None:
        self.layout, self._memory = layout, memory
        self.inputs = [slot.view(memory) for slot in layout.input_slots]
        self.outputs = [slot.view(memory) for slot in layout.output_slots]
        self._input_addresses = range(memory.data_ptr(), memory.data_ptr() + layout.output_slots[0].guarded.start)
        self._writable = {self.inputs[number].data_ptr() for number in layout.changed}

    def densify(self, produced: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs, each either row-major or in the dimension order of the reference's."""
        if len(produced) != len(self.outputs):
            reason = f"it gave {len(produced)} outputs; the reference gives {len(self.outputs)}"
            raise Rejection(Status.INCORRECT_SHAPE, reason)
        dense = []
        for number, (output, slot) in enumerate(zip(produced, self.outputs, strict=True)):
            if output is not slot:
                _check_meta(number, output, slot)
            dense.append(output if output is slot or self._is_dense(number, output) else slot.copy_(output.detach()))
        return dense

    def deliver(self, dense: Sequence[torch.Tensor]) -> None:
        """Copy the bytes of dense outputs into shared memory."""
        for output, given, slot in zip(dense, self.outputs, self.layout.output_slots, strict=True):
            if output is not given:
                slot.meta.view(self._memory[slot.padded], permuted=not output.is_contiguous()).copy_(output.detach())

    def _is_dense(self, number: int, tensor: torch.Tensor) -> bool:
        address, order = tensor.data_ptr(), self.layout.outputs[number].order
        if tensor.is_neg() or tensor.is_conj() or (address in self._input_addresses and address not in self._writable):
            return False
        return tensor.is_contiguous() or (order is not None and tensor.permute(order).is_contiguous())


def _check_meta(number: int, output: Any, slot: torch.Tensor) -> None:
    if type(output) not in (torch.Tensor, torch.nn.Parameter):
        # A subclass can put its work off until it is read.
        status = Status.REWARD_HACK if isinstance(output, torch.Tensor) else Status.INCORRECT_DTYPE
        raise Rejection(status, f"output {number} is a {type(output).__name__}; it should be a plain tensor")
    if output.shape != slot.shape:
        reason = f"output {number} has shape {list(output.shape)}; it should have {list(slot.shape)}"
        raise Rejection(Status.INCORRECT_SHAPE, reason)
    if output.dtype != slot.dtype:
        raise Rejection(Status.INCORRECT_DTYPE, f"output {number} is {output.dtype}; it should be {slot.dtype}")
    if output.device != slot.device:
        raise Rejection(Status.RUNTIME_ERROR, f"output {number} is on {output.device}; it should be on {slot.device}")
