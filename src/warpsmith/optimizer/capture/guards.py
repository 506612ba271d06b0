"""The `forward` that stands in for a module's own, and calls a winner only where all is as it was traced.

This runs on every call, between kernels that leave the processor's caches cold, so it does as little as it can. It is
also what `torch.compile` traces, so it is plain Python.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_unflatten

from warpsmith.optimizer.capture.ops import NAMESPACE
from warpsmith.optimizer.capture.signature import Signature, TensorSpec, describe, from_memory_order, to_memory_order
from warpsmith.optimizer.capture.tracing import Trace, has_hooks, settings_of


class Case:
    """One signature of a module, and the operator that computes it."""

    def __init__(self, signature: Signature, traced: Trace, op: str) -> None:
        self.signature, self.trace = signature, traced
        packet = getattr(getattr(torch.ops, NAMESPACE), op)
        self._differentiable, self._no_grad = packet.default, packet.no_grad
        self._inputs, self._outputs = _permuted([operand.spec for operand in traced.inputs]), _permuted(traced.outputs)
        self._returns_one = traced.structure.is_leaf()
        self.device_type = traced.outputs[0].device.type

    def __deepcopy__(self, memo: object) -> "Case":
        return self

    def __call__(self, inputs: list[Tensor]) -> Any:
        for place, order in self._inputs:
            inputs[place] = to_memory_order(inputs[place], order)
        differentiable = torch.is_grad_enabled() or torch.compiler.is_compiling()
        outputs = (self._differentiable if differentiable else self._no_grad)(inputs)
        for place, order in self._outputs:
            outputs[place] = from_memory_order(outputs[place], order)
        if self._returns_one:
            return outputs[0]
        tensors = iter(outputs)
        return tree_unflatten(
            [next(tensors) if present else None for present in self.trace.present], self.trace.structure
        )


def _permuted(specs: Sequence[TensorSpec]) -> list[tuple[int, tuple[int, ...]]]:
    """The place and the memory order of each tensor that is not contiguous."""
    return [(place, spec.order) for place, spec in enumerate(specs) if spec.strides]


class GuardedForward:
    def __init__(self, module: nn.Module, cases: Sequence[Case]) -> None:
        self._original = module.forward
        self._modules = [
            (inner, list(settings_of(inner).items()), list(inner._modules.items())) for inner in module.modules()
        ]
        self._cases = [(case, _arguments(case.trace), _weights(case.trace, module)) for case in cases]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        signature = describe((args, kwargs), tensors)
        if not _has_dynamic_export(tensors):
            for case, arguments, weights in self._cases:
                if case.signature == signature and self._is_unchanged(case):
                    inputs = [tensors[place] for place in arguments]
                    for owner, name, described in weights:
                        weight = owner._parameters[name] if name in owner._parameters else getattr(owner, name)
                        if describe(weight, inputs) != described:
                            return self._original(*args, **kwargs)
                    return case(inputs)
        return self._original(*args, **kwargs)

    def _is_unchanged(self, case: Case) -> bool:
        """Whether the modules still compute the trace. Training goes to the original, whose backward is cheaper."""
        if torch.is_autocast_enabled(case.device_type) or forward_ad._current_level >= 0:
            return False
        for inner, settings, children in self._modules:
            if inner.training and (torch.is_grad_enabled() or not case.trace.in_training):
                return False
            for name, value in settings:
                if getattr(inner, name, None) != value:
                    return False
            for name, child in children:
                if inner._modules.get(name) is not child or (child is not None and has_hooks(child)):
                    return False
            if len(inner._modules) != len(children):
                return False
        return True


def _arguments(traced: Trace) -> list[int]:
    return [operand.origin for operand in traced.inputs if isinstance(operand.origin, int)]


def _weights(traced: Trace, module: nn.Module) -> list[tuple[nn.Module, str, Signature]]:
    """Where each weight is kept, and its signature. It is fetched on every call, since it may be replaced."""
    weights = []
    for operand in traced.inputs:
        if isinstance(operand.origin, str):
            path, _, name = operand.origin.rpartition(".")
            weights.append((module.get_submodule(path), name, ("tensor", *operand.spec)))
    return weights


def _has_dynamic_export(tensors: Sequence[Tensor]) -> bool:
    """An exported program has no guards, so a size that may vary there has to go to the original."""
    return torch.compiler.is_exporting() and any(isinstance(size, torch.SymInt) for x in tensors for size in x.shape)
