"""The base class of the tuning cases, and what they share."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar

import torch
from pydantic import AfterValidator, Field
from torch import Tensor

from warpsmith import formats
from warpsmith.errors import ArgumentError
from warpsmith.formats import Weight, samples
from warpsmith.measure import Work
from warpsmith.measure.units import matrix_unit
from warpsmith.ops.checks import DIMENSION_MULTIPLE
from warpsmith.optimizer.fields import ONE_OR_MANY, Count, Fields

META = torch.device("meta")

# One launch is too short to time well, and would not overlap a neighbour as it does in a model. So a call of an
# case is a few steps, each on weights of its own.
_CALL_BYTES = 256 << 20
_MAX_STEPS = 16


def as_advice(check: Callable[[str], str]) -> Callable[[str], str]:
    """Turns a check into a validator, whose complaint follows the field's name and value."""

    def validate(name: str) -> str:
        try:
            return check(name)
        except ArgumentError as error:
            raise ValueError(f"it should{str(error).rpartition('should')[2]}") from None

    return validate


Size = Annotated[Count, Field(le=1 << 20)]
Tokens = Annotated[tuple[Annotated[Count, Field(le=1 << 14)], ...], ONE_OR_MANY, Field(min_length=1)]
Formats = Annotated[tuple[Annotated[str, AfterValidator(as_advice(samples.format_named))], ...], ONE_OR_MANY]


class RandomInputs:
    """Random inputs, or on the meta device only their shapes."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = None if device == META else torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(generator=self._generator)

    def near_one(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(0.5, 1.5, generator=self._generator)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, dtype=torch.int32, device=self.device, generator=self._generator)

    def weight(self, shape: Sequence[int], format: str) -> tuple[Any, ...]:
        """A weight as a flat tuple, since the judge passes only tensors and scalars. `weights_of` rebuilds it."""
        if self._generator:
            return *formats.flatten(samples.random_weight(shape, format, self._generator)), shape[-1]
        return *formats.flatten(formats.empty(shape, format, self.device)), shape[-1]


def weights_of(flat: Sequence[Any]) -> Iterator[Weight]:
    return (formats.unflatten(*flat[start : start + 4]) for start in range(0, len(flat), 4))


class TuningCase(Fields):
    """One op at one shape. Its outputs should be near 1 in size, since all cases share a tolerance."""

    ignored_kernels: ClassVar[tuple[str, ...]] = ()  # kernels that it launches but does not tune
    tokens: Tokens = (1,)

    @abstractmethod
    def draw(self, source: RandomInputs, tokens: int) -> list[Any]:
        """The arguments of `run` and `exact`. The first is a tensor."""

    @abstractmethod
    def run(self, *inputs: Any) -> list[Tensor]:
        """The outputs by the kernels. It must not look at the values."""

    @abstractmethod
    def exact(self, *inputs: Any) -> list[Tensor]:
        """The outputs by the op's reference in FP32, rounded to the types that `run` gives."""

    @abstractmethod
    def work(self, tokens: int) -> Work: ...


def steps_of(step_bytes: float) -> int:
    return max(1, min(int(_CALL_BYTES / step_bytes), _MAX_STEPS))


def work_of(read_bytes: float, multiplications: int, dtype: torch.dtype) -> Work:
    return Work(math.ceil(read_bytes), operations={matrix_unit(dtype): 2 * multiplications})


def dtype_of(weights: Sequence[str]) -> torch.dtype:
    """The type of the activations beside weights of these formats."""
    return torch.float16 if set(weights) == {"F16"} else torch.bfloat16


def each_format(given: tuple[str, ...], parts: int) -> tuple[str, ...]:
    if len(given) not in (1, parts):
        raise ValueError(f"it should have one format, or one for each of its {parts} matrices")
    return given * (parts // len(given))


def check_width(name: str, width: int, format: str) -> None:
    if width % (multiple := max(formats.width_multiple(format), DIMENSION_MULTIPLE)):
        raise ValueError(f"its {name} should be a multiple of {multiple}, for {format}")
