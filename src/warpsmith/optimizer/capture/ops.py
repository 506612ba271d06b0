"""A winner as a `torch.library` operator."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warpsmith.jit.cache import fingerprint
from warpsmith.judge.problem import ExecBenchProblem, code
from warpsmith.judge.problem.base import flatten_outputs
from warpsmith.judge.problem.schema import DTYPES
from warpsmith.judge.solution import read_solution
from warpsmith.judge.solution.loading import load_solution

NAMESPACE = "warpsmith_winners"


def register(folder: Path, problem: ExecBenchProblem) -> str:
    """Define the operator for the winner in `folder`, unless this process has done so. Returns its name.

    The name holds a hash of the kernel and its problem, so compiled graphs and exported programs never meet another's.
    """
    digest = fingerprint([problem.definition.model_dump_json(), read_solution(folder).to_json()])
    name = f"{re.sub(r'^[^A-Za-z]+|[^A-Za-z0-9]', '_', problem.name)}_{digest[:12]}"
    if hasattr(getattr(torch.ops, NAMESPACE), name):
        return name
    qualified, kernel = f"{NAMESPACE}::{name}", load_solution(folder)
    reference = code.load_module(problem.source, str(folder)).run
    dtypes = [DTYPES[spec.dtype] for spec in problem.definition.outputs.values()]

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        produced = kernel(*inputs)
        return [produced.contiguous()] if len(dtypes) == 1 else [output.contiguous() for output in produced]

    def fake(inputs: Sequence[Tensor]) -> list[Tensor]:
        shapes = [tuple(x.shape) for x in inputs]
        sized = next(one for one in problem.resolved.values() if list(one.inputs.values()) == shapes)
        pairs = zip(sized.outputs.values(), dtypes, strict=True)
        return [inputs[0].new_empty(shape or (), dtype=dtype) for shape, dtype in pairs]

    def save(ctx: Any, inputs: tuple[Sequence[Tensor]], output: object) -> None:
        ctx.save_for_backward(*inputs[0])

    def backward(ctx: Any, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        return _gradients(reference, ctx.saved_tensors, ctx.needs_input_grad[0], gradients)

    # Autograd's wrapper costs more than a small kernel, so calls that need no gradient have an overload without it.
    for overload in (qualified, f"{qualified}.no_grad"):
        torch.library.define(overload, "(Tensor[] inputs) -> Tensor[]")
        torch.library.impl(overload, "default", run)
        torch.library.register_fake(overload, fake)
    torch.library.register_autograd(qualified, backward, setup_context=save)
    return name


def _gradients(
    reference: Callable[..., object], saved: Sequence[Tensor], needed: Sequence[bool], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """Run the reference and differentiate that, in operators that `torch.compile` can trace."""
    again = torch.is_grad_enabled()  # for a second derivative
    with torch.enable_grad():
        # Views tell apart one tensor that is given twice.
        inputs = [
            x.view_as(x) if again else x.detach().requires_grad_(needs) for x, needs in zip(saved, needed, strict=True)
        ]
        outputs = flatten_outputs(reference(*(x.contiguous() for x in inputs)))
    pairs = [(y, dy) for y, dy in zip(outputs, gradients, strict=True) if y.requires_grad and dy is not None]
    if not pairs:
        return [None] * len(inputs)
    (ys, dys), wanted = zip(*pairs, strict=True), [x for x, needs in zip(inputs, needed, strict=True) if needs]
    found = iter(torch.autograd.grad(ys, wanted, dys, create_graph=again, allow_unused=True))
    return [next(found) if needs else None for needs in needed]
