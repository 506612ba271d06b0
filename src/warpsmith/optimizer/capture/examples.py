"""The example inputs on which a model is profiled and checked."""

import io
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from warpsmith.errors import ArgumentError, FileError, shown

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Examples:
    """Calls of a model, or a function that runs it."""

    calls: tuple[Call, ...] = ()
    function: Callable[[nn.Module], object] | None = None

    @classmethod
    def of(cls, given: object) -> Self:
        """A tensor, a tuple of arguments, a mapping of keywords, a list of tuples or mappings, or a function."""
        if callable(given):
            return cls(function=given)
        several = isinstance(given, list) and given and all(isinstance(item, tuple | Mapping) for item in given)
        return cls(tuple(map(_call, given if several and isinstance(given, list) else [given])))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.of_saved(path.read_bytes())
        except (OSError, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, TypeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is damaged, or its device is missing"
            raise FileError(f"{path} cannot be read: {reason}. Pass example_inputs") from None

    @classmethod
    def of_saved(cls, saved: bytes) -> Self:
        calls = torch.load(io.BytesIO(saved), weights_only=True)
        return cls(tuple((tuple(args), dict(kwargs)) for args, kwargs in calls))

    def saved(self) -> bytes | None:
        """The calls as a file, or None if loading that would have to run code."""
        if self.function:
            return None
        file = io.BytesIO()
        try:
            torch.save(self._copies(), file)
            self.of_saved(file.getvalue())
        except (pickle.PickleError, AttributeError, TypeError):
            return None
        return file.getvalue()

    def run(self, model: nn.Module) -> list[object]:
        """Run the model on copies of the tensors, and with the same random numbers every time."""
        with torch.no_grad(), torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):  # type: ignore[no-untyped-call]
            if self.function:
                return [self.function(model)]
            return [model(*args, **kwargs) for args, kwargs in self._copies()]

    def _copies(self) -> tuple[Call, ...]:
        copies: tuple[Call, ...] = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), self.calls)
        return copies


def _call(given: object) -> Call:
    if isinstance(given, Mapping):
        return (), dict(given)
    if isinstance(given, torch.Tensor | tuple | list):
        return (given,) if isinstance(given, torch.Tensor) else tuple(given), {}
    raise ArgumentError(
        f"example_inputs is {shown(given)}; it should be a tensor, a tuple of arguments, a dictionary of keyword "
        "arguments, a list of those, or a function that takes the model and runs it",
        "example_inputs",
    )
