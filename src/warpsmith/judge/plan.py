"""What the judge learns about a workload from its reference, once, before it meets any solution."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from warpsmith import measure
from warpsmith.judge.accuracy import RELATIVE_ERROR, Standard
from warpsmith.judge.layout import Form, Layout, Scalars, split
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.verdict import Rejection, Status

_DRAWS = 3

# A longer batch leaves less room between the two clocks, but each call needs its own draw and its own answer.
_MOST_CALLS = 64
_PREPARING_SECONDS = 0.03
_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}


@dataclass(frozen=True, eq=False)
class Plan:
    """It holds no tensor, so a judge can keep many."""

    problem: Problem
    workload: Workload
    device: torch.device
    layout: Layout
    standards: tuple[Standard, ...]  # one an output
    protected: dict[int, int]  # the tensors that the reference leaves unchanged -> their places among the arguments
    scalars: Scalars  # of one draw
    capturable: bool  # on a GPU, with the same scalars in every draw: a graph would fix them
    limit: measure.Limit
    notes: tuple[str, ...]


def fresh_inputs(problem: Problem, workload: Workload, device: torch.device) -> list[Any]:
    return problem.draw(workload, device, secrets.randbits(63))


@contextmanager
def blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except (Rejection, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Rejection(Status.INVALID_REFERENCE, f"the reference failed: {error}") from error


def make_plan(problem: Problem, workload: Workload, device: torch.device) -> Plan:
    """Inputs that cannot be drawn are an error in a file. A reference that cannot be judged by is a `Rejection`."""
    reference = problem.reference(workload, device)
    answers, scalars, seconds = [], [], []
    for _ in range(_DRAWS):
        start = time.perf_counter()
        arguments = fresh_inputs(problem, workload, device)
        answer, after = _answer(reference, arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
        answers.append(answer)
        scalars.append(split(arguments)[1])

    stacks = [torch.stack(outputs) for outputs in zip(*answers, strict=True)]
    standards = tuple(Standard.fitted(stack, workload.tolerance) for stack in stacks)
    notes = []
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    repeated, _ = _answer(reference, arguments)
    if not torch.equal(state, generator.get_state()):
        notes.append("the reference draws random numbers, so even it may miss its own answers")
    for number, (standard, stack, again) in enumerate(zip(standards, stacks, repeated, strict=True)):
        require_finite(standard, stack, number)
        if wrong := standard.check(again[None], stack[-1:])[1]:
            reason = f"the reference is random: in a second run on the same inputs, output {number}: {wrong}"
            raise Rejection(Status.INVALID_REFERENCE, reason)
        if standard.deviation is not None:
            notes.append(
                f"the tolerance would pass a constant as output {number}, "
                f"so its error must also be under {RELATIVE_ERROR:.0%} of how much it varies"
            )
    if all(_same(stack[0], other) for stack in stacks for other in stack[1:]):
        notes.append("every draw gave the same outputs, so a solution that remembers them cannot be found out")
    del answers, stacks

    places = [place for place, argument in enumerate(arguments) if isinstance(argument, torch.Tensor)]
    protected = {number: place for number, place in enumerate(places) if _same(arguments[place], after[place])}
    one = Layout(tuple(Form.of(arguments[place]) for place in places), tuple(map(Form.of, answer)), calls=1)
    calls = max(1, min(_MOST_CALLS, int(_PREPARING_SECONDS / min(seconds)), _BATCH_BYTES[device.type] // one.nbytes))
    del after, answer

    work = problem.known_work(workload)
    work = work or measure.count_work(reference, arguments, fresh_inputs(problem, workload, device))
    if work.uncounted:
        notes.append(f"the speed of light leaves out {', '.join(work.uncounted)}")
    limit = measure.speed_of_light(work, device)
    limit = replace(limit, impossible_seconds=measure.impossible_seconds(work, device, calls))
    capturable = device.type == "cuda" and all(other == scalars[0] for other in scalars)
    layout = replace(one, calls=calls)
    return Plan(problem, workload, device, layout, standards, protected, scalars[0], capturable, limit, tuple(notes))


def require_finite(standard: Standard, expected: torch.Tensor, number: int) -> None:
    if not standard.admits(expected):
        raise Rejection(Status.INVALID_REFERENCE, f"the reference gave NaN or infinity in output {number}")


@blaming_the_reference()
def _answer(reference: Callable[..., list[torch.Tensor]], arguments: list[Any]) -> tuple[list[torch.Tensor], list[Any]]:
    """The reference's outputs for a copy of `arguments`, and that copy as it left it."""
    copies = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
    return [output.detach() for output in reference(*copies)], copies


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Bit for bit, so that NaN equals itself."""
    return torch.equal(
        *(tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for tensor in (a, b))
    )
