"""The interface of a problem, whichever format it was read from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import AliasChoices, Field, model_validator

from warpsmith.judge.problem.documents import NOT_BOOLEAN, Schema
from warpsmith.measure import Work

Input = torch.Tensor | int | float | bool
Size = int | float | tuple[int, ...]

_Bound = Annotated[float, Field(ge=0, allow_inf_nan=False), NOT_BOOLEAN]
_RATIO_SPELLINGS = ("required_matched_ratio", "required_match_ratio")


class Tolerance(Schema):
    """An element matches when |got - expected| <= max_atol + max_rtol * |expected|."""

    max_atol: _Bound = 1e-2
    max_rtol: _Bound = 1e-2
    required_matched_ratio: _Bound = Field(default=0.99, le=1, validation_alias=AliasChoices(*_RATIO_SPELLINGS))
    max_error_cap: _Bound | None = None
    allow_negative_inf: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _spellings_agree(cls, fields: Any, validate: Callable[[Any], Self]) -> Self:
        tolerance = validate(fields)
        ratios = [fields[name] for name in _RATIO_SPELLINGS if name in fields] if isinstance(fields, dict) else []
        if ratios and ratios[0] != ratios[-1]:
            raise ValueError(f"{' and '.join(_RATIO_SPELLINGS)} are one setting, and should not differ")
        return tolerance


@dataclass(frozen=True)
class Workload:
    uuid: str
    axes: dict[str, int]  # the axes that differ between the problem's workloads
    tolerance: Tolerance
    record: dict[str, Any]  # as a line of workload.jsonl


@dataclass(frozen=True)
class Problem(ABC):
    """A problem holds only plain data, so that it can be pickled for another process."""

    name: str
    path: Path
    source: str  # the reference, in Python
    workloads: tuple[Workload, ...]
    _: KW_ONLY
    modules: dict[str, str] = field(default_factory=dict)  # the sources that it imports from beside it, by name
    constant_inputs: tuple[int, ...] = ()  # the places of the inputs that a solution may prepare once, such as weights
    scratch_inputs: Sequence[int] = ()  # those that a solution may leave in any state

    takes_stress: ClassVar[bool] = True
    trusts_solutions: ClassVar[bool] = False  # whether they are our own code, which may time itself on a GPU

    @property
    @abstractmethod
    def input_names(self) -> tuple[str, ...]:
        """The name of each value that `draw` returns."""

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs, or nothing if the format does not name them."""
        return ()

    @abstractmethod
    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        """Draw inputs, which depend only on `seed`. Sizes past the limits are refused before anything is allocated."""

    @abstractmethod
    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        """Returns the function from what `draw` returns to the right outputs."""

    def input_name(self, place: int) -> str:
        return self.input_names[place] if place < len(self.input_names) else f"input {place}"

    def input_label(self, place: int) -> str:
        """How a message names an input."""
        return f"input {place}" + (f" ({self.input_names[place]})" if place < len(self.input_names) else "")

    def at_unlisted_size(self, workload: Workload) -> "Problem | None":
        """The problem with one workload, which differs from this one in a size that no workload lists."""
        return None

    def as_published(self) -> Self:
        """The problem with its inputs drawn as its own harness draws them."""
        return self

    def declared_bytes(self, workload: Workload, device: torch.device) -> tuple[int, int]:
        """The bytes of the inputs and of the outputs, as far as they are known before a draw.

        Sizes past the limits are refused, as in `draw`.
        """
        return 0, 0

    def output_mismatches(self, workload: Workload, outputs: Sequence[torch.Tensor]) -> Iterable[str]:
        """A note for each of the reference's outputs that is not what the problem declares."""
        return ()

    def known_work(self, workload: Workload) -> Work | None:
        """The bytes and operations of a call, or None to count those of the reference."""
        return None


def flatten_outputs(returned: object, names: Sequence[str] = ()) -> list[Any]:
    """One value, nested sequences or a dictionary by output name, as a flat list. The items are not checked."""
    if isinstance(returned, tuple | list):
        return [item for part in returned for item in flatten_outputs(part)]
    if isinstance(returned, Mapping):
        return flatten_outputs([returned.get(name) for name in names or returned])
    return [returned]
