"""The bytes and operations of a PyTorch function, counted by watching it run."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from warpsmith.measure.calls import OpCall, tensors_in
from warpsmith.measure.flops import FlopCounter
from warpsmith.measure.necessity import necessary_bytes
from warpsmith.measure.reads import ReadTracker
from warpsmith.measure.units import Unit


@dataclass(frozen=True)
class Work:
    """What one call asks of a device if it is fused perfectly, so that no intermediate reaches memory."""

    read_bytes: int = 0
    written_bytes: int = 0
    operations: Mapping[Unit, int] = field(default_factory=dict)  # a multiply-add is two
    necessary_bytes: int = 0  # of the inputs: no right solution reads fewer
    uncounted: tuple[str, ...] = ()  # operators with no rule, whose arithmetic is taken as free

    @property
    def amounts(self) -> dict[Unit, int]:
        """Bytes or operations, for each unit that has any."""
        amounts = {Unit.MEMORY: self.read_bytes + self.written_bytes, **self.operations}
        return {unit: amount for unit, amount in amounts.items() if amount}


def count_work(function: Callable[..., object], inputs: Sequence[Any], redrawn: Sequence[Any] | None = None) -> Work:
    """Run `function` on a copy of `inputs`, and count. What cannot be counted is left out, never an error.

    Bytes are proved necessary only given `redrawn`, a second draw of the same inputs, which shows what varies; and
    only on a GPU, since a CPU has no datasheet to hold them against.
    """
    try:
        copies = [value.detach().clone() if isinstance(value, torch.Tensor) else value for value in inputs]
        counter = _WorkCounter(tensors_in(copies))
        with torch.no_grad(), _unfused(), counter:
            outputs = tensors_in(function(*copies))
        for output in outputs:
            counter.reads.mark(output)
        read, written = counter.reads.total(), sum(output.nbytes for output in outputs)
    except Exception as error:  # the judge reports a broken reference when it runs it
        return Work(uncounted=(f"everything ({type(error).__name__}: {error})",))
    del copies, outputs
    necessary = 0
    if redrawn is not None and any(tensor.is_cuda for tensor in tensors_in(inputs)):
        necessary = min(read, necessary_bytes(function, inputs, redrawn))
    return Work(read, written, counter.flops.total(), necessary, tuple(sorted(counter.uncounted)))


class _WorkCounter(TorchDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads = ReadTracker(inputs)
        self.flops = FlopCounter()
        self.uncounted: set[str] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports the compiler at the first operator, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # only then do composites such as `linear` arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        try:
            call = OpCall.of(func, args, kwargs, result)
            if call.touches_values:
                self.reads.note(call)
                self.flops.note(call)
        except Exception:  # no rule, or an operand that the rule does not foresee, such as a sparse one
            self.uncounted.add(func.name())
        return result


@contextmanager
def _unfused() -> Iterator[None]:
    """Make operators arrive one by one, even from a compiled function or from PyTorch's fused encoder layer."""
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
