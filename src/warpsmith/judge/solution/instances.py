"""A solution that is called with many sets of constant inputs, such as the weights of each layer of a model.

`prepare` keeps its work in globals, so each set gets an instance of the solution's code to itself.
"""

import itertools
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch

from warpsmith.judge.problem import Input, Problem
from warpsmith.judge.solution.binding import Bound, bind
from warpsmith.judge.solution.building import Built

_numbers = itertools.count(1)


@dataclass
class _Instance:
    bound: Bound
    storages: list["weakref.ref[torch.UntypedStorage]"]  # of its constants; once one is freed, so is the instance
    versions: list[int] | None = None  # of its constants, when they were prepared
    dense: Sequence[Input] = ()  # copies of those that were not contiguous, to which `prepare` may have kept pointers

    @property
    def is_free(self) -> bool:
        return any(storage() is None for storage in self.storages)


class PreparedInstances:
    def __init__(self, built: Built, problem: Problem, device: torch.device) -> None:
        self._built, self._problem, self._device = built, problem, device
        self._instances: dict[Hashable, _Instance] = {}
        self._shared = bind(built, problem, problem.workloads[0], device)

    def bound_for(self, inputs: Sequence[Input]) -> Bound:
        """The instance that has prepared these constants, as they are now."""
        if not self._shared.prepares:
            return self._shared
        constants = [inputs[place] for place in self._problem.constant_inputs]
        tensors = [x for x in constants if isinstance(x, torch.Tensor)]
        key = tuple((x.data_ptr(), x.shape, x.stride()) if isinstance(x, torch.Tensor) else x for x in constants)
        instance = self._instances.get(key)
        if instance is None or instance.is_free:
            storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
            instance = self._instances[key] = _Instance(self._spare(), storages)
        # A tensor that was made in inference mode does not count its writes, so it may always have changed.
        versions = None if any(tensor.is_inference() for tensor in tensors) else [x._version for x in tensors]
        if versions is None or instance.versions != versions:
            dense = [x.detach().contiguous() if isinstance(x, torch.Tensor) else x for x in inputs]
            instance.bound.prepare(dense)
            copied = (place for place in self._problem.constant_inputs if not _is_contiguous(inputs[place]))
            instance.versions, instance.dense = versions, [dense[place] for place in copied]
        return instance.bound

    def _spare(self) -> Bound:
        for key, instance in self._instances.items():
            if instance.is_free:
                return self._instances.pop(key).bound
        return bind(self._built, self._problem, self._problem.workloads[0], self._device, next(_numbers))


def _is_contiguous(value: Input) -> bool:
    return not isinstance(value, torch.Tensor) or value.is_contiguous()
