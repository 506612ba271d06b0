"""Drawing inputs and running the reference, to learn the outputs that it returns and the inputs that it writes."""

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

SCALAR_BYTES = 128 << 10  # they are sent in one message


def fresh_inputs(problem: Problem, workload: Workload, device: torch.device) -> list[Any]:
    """Draw new inputs. They are row-major, except that broadcast inputs keep their strides for the byte count."""
    drawn = problem.draw(workload, device, secrets.randbits(63))
    for place, value in enumerate(drawn):
        if isinstance(value, torch.Tensor) and (value.layout != torch.strided or value.is_nested or value.is_quantized):
            raise _unsupported(problem, place, "is sparse, nested or quantised; it should be a plain tensor")
    return [x.contiguous() if isinstance(x, torch.Tensor) and 0 not in x.stride() else x for x in drawn]


def row_major(inputs: Sequence[Any]) -> list[Any]:
    """The inputs as a solution gets them, with every tensor contiguous."""
    return [x.contiguous() if isinstance(x, torch.Tensor) else x for x in inputs]


def pack_scalars(problem: Problem, arguments: Sequence[Any]) -> bytes:
    """Pickle the arguments that are not tensors. Raises `FileError` if one cannot be pickled or is too large."""
    message = b""
    for place, value in split(arguments)[1].items():
        try:
            message += pickle.dumps({place: value})
        except Exception as error:
            raise _unsupported(problem, place, f"cannot be sent to a solution: {error}") from None
        if len(message) > SCALAR_BYTES:
            complaint = f"is over {SCALAR_BYTES >> 10} KiB; each of its arrays should be a tensor input of its own"
            raise _unsupported(problem, place, complaint)
    return message


def _unsupported(problem: Problem, place: int, complaint: str) -> FileError:
    return FileError(f"{problem.path}: {problem.input_label(place)} {complaint}")


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except (Rejection, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Rejection(Status.INVALID_REFERENCE, f"the reference failed: {error}") from error


@dataclass(frozen=True)
class ReferenceRun:
    """One run of the reference, on copies of its arguments. Tensors are numbered without the other arguments."""

    outputs: list[torch.Tensor]
    changed: dict[int, torch.Tensor]  # the inputs that it wrote, as it left them

    @classmethod
    @blaming_the_reference()
    @torch.inference_mode(False)  # inference tensors have no version counter
    def of(cls, reference: Reference, arguments: Sequence[Any]) -> Self:
        copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
        versions = [tensor._version for tensor in split(copies)[0]]
        outputs = [output.detach() for output in reference(*copies)]
        if any(output.layout != torch.strided or output.is_nested for output in outputs):
            raise ValueError("it should return plain tensors, and not sparse or nested ones")
        pairs = enumerate(zip(split(arguments)[0], split(copies)[0], strict=True))
        changed = {n: new.detach() for n, (old, new) in pairs if new._version > versions[n] or not same(old, new)}
        return cls(outputs, changed)

    def unreturned(self, inputs: Sequence[torch.Tensor]) -> list[int]:
        """The inputs that it wrote, except those that it also returned whole, which are checked as outputs."""
        shown = {(output.data_ptr(), output.nbytes) for output in self.outputs}
        return [
            number
            for number, new in self.changed.items()
            if (new.data_ptr(), new.nbytes) not in shown and new.shape == inputs[number].shape
        ]


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors are equal bit for bit, so that NaN equals itself."""
    return a.nbytes == b.nbytes and (not a.numel() or torch.equal(*map(_words, (a, b))))


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes, eight at a time if they divide so, since `torch.equal` takes as long for each element."""
    flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(torch.uint8 if flat.nbytes % 8 else torch.int64)
