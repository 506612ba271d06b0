"""Fresh inputs, and what the reference makes of them: the outputs that it returns, and the inputs that it writes."""

import io
import pickle
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch

from warpsmith.errors import FileError
from warpsmith.judge.layout import split
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.verdict import Rejection, Status

Reference = Callable[..., list[torch.Tensor]]

SCALAR_BYTES = 128 << 10  # of a whole batch, which travel in one message


def fresh_inputs(problem: Problem, workload: Workload, device: torch.device) -> list[Any]:
    """As the problem makes them, perhaps transposed or broadcast."""
    drawn = problem.draw(workload, device, secrets.randbits(63))
    for place, value in enumerate(drawn):
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested or value.is_quantized):
            raise _unsupported(problem, place, "is sparse, nested or quantised; it should be a plain tensor")
    return drawn


def row_major(inputs: Sequence[Any]) -> list[Any]:
    """As a solution gets them."""
    return [value.contiguous() if isinstance(value, torch.Tensor) else value for value in inputs]


def scalar_bytes(problem: Problem, arguments: Sequence[Any]) -> int:
    """The size in a message of the arguments that are not tensors. Refuses any that a message cannot carry."""
    message = io.BytesIO()
    for place, value in split(arguments)[1].items():
        try:
            _WithoutTensors(message).dump({place: value})
        except Exception as error:
            raise _unsupported(problem, place, f"cannot be sent to a solution: {error}") from None
        if message.tell() > SCALAR_BYTES:
            raise _unsupported(problem, place, f"is over {SCALAR_BYTES >> 10} KiB; it should be a tensor")
    return message.tell()


class _WithoutTensors(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if isinstance(value, torch.Tensor):
            raise ValueError("it holds tensors, and each should be an input of its own")
        return NotImplemented


def _unsupported(problem: Problem, place: int, complaint: str) -> FileError:
    return FileError(f"{problem.path}: {input_name(problem, place)} {complaint}")


def input_name(problem: Problem, place: int) -> str:
    names = problem.input_names
    return f"input {place}" + (f" ({names[place]})" if place < len(names) else "")


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except (Rejection, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Rejection(Status.INVALID_REFERENCE, f"the reference failed: {error}") from error


@dataclass(frozen=True)
class Answer:
    """One run of the reference, on copies of its arguments. Tensors are numbered without the other arguments."""

    outputs: list[torch.Tensor]
    changed: dict[int, torch.Tensor]  # the inputs that it wrote, as it left them

    @classmethod
    @blaming_the_reference()
    def of(cls, reference: Reference, arguments: Sequence[Any]) -> Self:
        copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
        outputs = [output.detach() for output in reference(*copies)]
        if any(output.layout != torch.strided or output.is_nested for output in outputs):
            raise ValueError("it should return plain tensors, and not sparse or nested ones")
        pairs = enumerate(zip(split(arguments)[0], split(copies)[0], strict=True))
        return cls(
            outputs, {n: after.detach() for n, (before, after) in pairs if after._version or not same(before, after)}
        )

    def side_effects(self) -> list[int]:
        """The changed inputs that no output shows whole."""
        shown = {(output.data_ptr(), output.nbytes) for output in self.outputs}
        return [number for number, after in self.changed.items() if (after.data_ptr(), after.nbytes) not in shown]

    def with_inputs(self, numbers: Sequence[int], arguments: Sequence[Any]) -> list[torch.Tensor]:
        """The outputs, and then these inputs as it left them."""
        tensors = split(arguments)[0]
        return [*self.outputs, *(self.changed.get(number, tensors[number]) for number in numbers)]


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    return torch.equal(_bits(a), _bits(b))


def share_that_differs(a: torch.Tensor, b: torch.Tensor) -> float:
    return int((_bits(a) != _bits(b)).view(-1, a.itemsize).any(1).sum()) / max(a.numel(), 1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
