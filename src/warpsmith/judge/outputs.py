"""The copy of a solution's outputs into shared memory. It runs in the solution's process.

A solution that fills its outputs needs no copy, so a solution that returns them is not timed for its copy either. That
is fair only for a plain copy of bytes. A view leaves work to its reader, so copying a view is timed.
"""

from collections.abc import Sequence
from typing import Any

import torch

from warpsmith.judge.layout import BufferLayout
from warpsmith.judge.verdict import Rejection, Status

# These are bound before a solution can replace them, on the class or on a tensor.
_detach, _copy = torch.Tensor.detach, torch.Tensor.copy_


class OutputWriter:
    def __init__(self, layout: BufferLayout, memory: torch.Tensor) -> None:
        self._layout, self._memory = layout, memory
        self.inputs = self._by_call(layout.stacks(layout.inputs, memory))
        self._lay_out(permuted=())
        # The buffers that a solution may fill. The remaining ones receive the inputs that it writes in place.
        self.outputs = [slots[: len(slots) - len(layout.checked)] for slots in self._slots]
        self._input_addresses = range(memory.data_ptr(), memory.data_ptr() + layout.input_bytes)
        self._writable = {inputs[number].data_ptr() for inputs in self.inputs for number in layout.changed}

    def adapt_to(self, produced: Sequence[Any]) -> None:
        """Store an output in the reference's dimension order if the solution returns it in that order."""
        _check_meta(produced, self.outputs[0])
        permuted = []
        for number, (output, meta) in enumerate(zip(produced, self._layout.outputs, strict=False)):
            if meta.order and not output.is_contiguous() and output.permute(meta.order).is_contiguous():
                permuted.append(number)
        self._lay_out(permuted)

    def hold(self, call: int, produced: Sequence[Any], reused: bool = False) -> list[torch.Tensor]:
        """The timed half of the copy. It returns tensors that outlive the next call and need only a copy of bytes."""
        given, held = self.outputs[call], []
        if len(produced) != len(given):
            _check_meta(produced, given)
        for output, provided, slot, order in zip(produced, given, self._slots[call], self._orders, strict=False):
            if output is provided and not order:
                held.append(slot)
            elif not reused and type(output) is torch.Tensor and self._is_materialized(alias := _detach(output), order):
                held.append(alias)
            else:
                _check_meta(produced, given)
                held.append(_copy(slot, _detach(output)))
        return held

    def deliver(self, call: int, held: Sequence[torch.Tensor]) -> None:
        """The untimed half of the copy, which moves the held tensors into shared memory."""
        _check_meta(held, self.outputs[call])  # or the copy would broadcast and convert
        written = (_detach(self.inputs[call][number]) for number in self._layout.checked)
        for tensor, slot in zip((*held, *written), self._slots[call], strict=True):
            if tensor is not slot:
                _copy(slot, tensor)
        for tensor in self.inputs[call]:
            tensor.grad = None  # which a backward pass would add to in the next round

    def _is_materialized(self, tensor: torch.Tensor, order: tuple[int, ...] | None) -> bool:
        if tensor.is_neg() or tensor.is_conj():
            return False
        address = tensor.data_ptr()
        borrowed = address in self._input_addresses and address not in self._writable
        return not borrowed and (tensor.permute(order) if order else tensor).is_contiguous()

    def _lay_out(self, permuted: Sequence[int]) -> None:
        layout, self.permuted = self._layout, list(permuted)
        self._slots = self._by_call(layout.stacks(layout.outputs, self._memory[layout.input_bytes :], permuted))
        self._orders = [meta.order if number in permuted else None for number, meta in enumerate(layout.outputs)]

    def _by_call(self, stacks: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
        # `.data`, so that each has a version counter of its own: autograd would take one write as a change to all.
        return [[stack[call].data for stack in stacks] for call in range(self._layout.calls)]


def _check_meta(produced: Sequence[Any], slots: Sequence[torch.Tensor]) -> None:
    if len(produced) != len(slots):
        raise Rejection(Status.INCORRECT_SHAPE, f"it gave {len(produced)} outputs; the reference gives {len(slots)}")
    for number, (output, slot) in enumerate(zip(produced, slots, strict=True)):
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
            raise Rejection(
                Status.RUNTIME_ERROR, f"output {number} is on {output.device}; it should be on {slot.device}"
            )
