"""A solution computes only a forward pass. Its backward pass runs the problem's reference, and differentiates that."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from warpsmith.errors import ArgumentError
from warpsmith.judge.problem import Input, KernelBenchProblem, Problem, code
from warpsmith.judge.problem.base import flatten_outputs

_Solution = Callable[[Sequence[Input]], list[Any]]


@dataclass(frozen=True)
class Differentiable:
    problem: Problem
    device: torch.device

    def __call__(self, solution: _Solution, inputs: Sequence[Any], written: Sequence[int]) -> list[Any]:
        """Run `solution` under autograd, as a pure function followed by a copy into each `written` input."""
        before = [x.clone() if index in written else x for index, x in enumerate(inputs)]
        outputs = list(_Recomputed.apply(self, solution, written, *before))  # type: ignore[no-untyped-call]
        for index in reversed(written):
            inputs[index].copy_(outputs.pop())
        return outputs

    def reference(self, inputs: Sequence[Input]) -> list[Any]:
        function, before = self._function, self._random_state()
        with code.blaming(str(self.problem.path)):
            outputs = flatten_outputs(function(*inputs), self.problem.output_names)
        if not self._random_state().equal(before):
            raise self.refusal("draws random numbers, which would not be the solution's")
        return outputs

    def refusal(self, reason: str) -> ArgumentError:
        return ArgumentError(f"a solution of {self.problem.name} has no backward pass: the reference {reason}")

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """The reference with gradients on, even if a decorator turns them off."""
        module = code.load_module(self.problem.source, str(self.problem.path))
        if not isinstance(self.problem, KernelBenchProblem):
            run: Callable[..., Any] = module.run
            return run.__wrapped__ if _is_no_grad(run) else run  # type: ignore[attr-defined]

        def construct(*arguments: Any) -> nn.Module:
            model: nn.Module = module.Model(*arguments)
            model.forward = torch.enable_grad()(model.forward)
            return model

        return self.problem.function_of(construct, self.device)

    def _random_state(self) -> Tensor:
        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()


def _is_no_grad(function: Callable[..., Any]) -> bool:
    """Whether it is the wrapper of `torch.no_grad` or `torch.inference_mode`. Another, such as autocast, must stay."""
    factory = inspect.getclosurevars(function).nonlocals.get("ctx_factory") if inspect.isfunction(function) else None
    return factory is not None and isinstance(factory(), torch.no_grad | torch.inference_mode)


class _Recomputed(torch.autograd.Function):
    """An autograd function from the inputs to the outputs and the new values of the written inputs."""

    @staticmethod
    def forward(
        context: Any, owner: Differentiable, solution: _Solution, written: Sequence[int], *inputs: Any
    ) -> tuple[Any, ...]:
        context.owner, context.written = owner, written
        context.numbers = [None if isinstance(x, Tensor) else x for x in inputs]
        # A tensor that was made in inference mode cannot be saved.
        tensors = [x if isinstance(x, Tensor) else None for x in inputs]
        context.save_for_backward(*(x.clone() if x is not None and x.is_inference() else x for x in tensors))
        context.set_materialize_grads(False)
        copies = [x.clone() if index in written else x for index, x in enumerate(inputs)]
        results = [*solution(copies), *(copies[index] for index in written)]
        return tuple(y.detach() if isinstance(y, Tensor) else y for y in results)  # a view could not be changed later

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        owner, again = context.owner, torch.is_grad_enabled()
        wanted = [index for index, needs in enumerate(context.needs_input_grad[3:]) if needs]
        with torch.enable_grad():
            # Views tell apart one tensor that is given twice. Copies take whatever the reference writes.
            views: list[Any] = [x if x is None else x.view_as(x) for x in context.saved_tensors]
            copies = [number if x is None else x.clone() for x, number in zip(views, context.numbers, strict=True)]
            results = [*owner.reference(copies), *(copies[index] for index in context.written)]
        pairs = [(y, dy) for y, dy in zip(results, gradients, strict=True) if getattr(y, "requires_grad", False)]

        def pull_back(pairs: Sequence[tuple[Tensor, Tensor]], indices: Sequence[int]) -> dict[int, Tensor]:
            if not pairs or not indices:
                return {}
            (ys, dys), xs = zip(*pairs, strict=True), [views[index] for index in indices]
            dxs = torch.autograd.grad(ys, xs, dys, retain_graph=True, create_graph=again, allow_unused=True)
            return {index: dx for index, dx in zip(indices, dxs, strict=True) if dx is not None}

        found = pull_back([(y, dy) for y, dy in pairs if dy is not None], wanted)
        # An input may feed only outputs that the loss ignores. If it feeds none at all, the reference detached it.
        missing = [index for index in wanted if index not in found]
        ignored = pull_back([(y, torch.zeros_like(y)) for y, dy in pairs if dy is None], missing)
        if lost := [owner.problem.input_names[index] for index in missing if index not in ignored]:
            raise owner.refusal(f"gives no gradient for {', '.join(lost)}. Detach what should have none")
        return None, None, None, *(found.get(index) for index in range(len(views)))
