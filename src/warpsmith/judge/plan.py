"""The plan for judging one workload. It is made once, by running the reference, and serves every solution."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from warpsmith import measure
from warpsmith.judge.accuracy import RELATIVE_ERROR, AccuracyCheck
from warpsmith.judge.layout import BufferLayout, Scalars, TensorMeta, split
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.problem.limits import MemoryBudget
from warpsmith.judge.reference import (
    SCALAR_BYTES,
    Reference,
    ReferenceRun,
    fresh_inputs,
    input_name,
    pack_scalars,
    row_major,
    same,
)
from warpsmith.judge.verdict import Rejection, Status

_DRAWS = 3

# A longer batch makes the outer clock more precise, but each call needs a new draw and a run of the reference.
_MAX_CALLS = 64
_DRAW_SECONDS = 0.03
_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}

SHAPES_VARY = "the problem's shapes or types change from draw to draw"


@dataclass(frozen=True, eq=False)
class WorkloadPlan:
    """The buffer layout, accuracy checks and speed of light of a workload.

    It holds no tensor, so a judge keeps many.
    """

    problem: Problem
    workload: Workload
    device: torch.device
    layout: BufferLayout
    checks: tuple[AccuracyCheck, ...]  # one for each output
    updates: dict[str, AccuracyCheck]  # one for each of the layout's checked inputs, by its name
    protected: dict[int, int]  # the tensors that the reference leaves unchanged -> their places among the arguments
    scalars: Scalars  # of one draw
    capturable: bool  # whether every draw has the same scalars, which a graph would fix
    limit: measure.Limit
    notes: tuple[str, ...]


def make_plan(problem: Problem, workload: Workload, device: torch.device) -> WorkloadPlan:
    """Plan a workload.

    Raises `FileError` if its inputs cannot be drawn, and `Rejection` if its reference is unusable.
    """
    reference, budget = problem.reference(workload, device), MemoryBudget(str(problem.path), device)
    budget.require_room_to_judge(*problem.declared_bytes(workload, device))
    answers, layouts, messages, seconds = [], [], [], []
    for _ in range(_DRAWS):
        start = time.perf_counter()
        drawn = fresh_inputs(problem, workload, device)
        tensors, scalars = split(arguments := row_major(drawn))
        messages.append(pack_scalars(problem, arguments))
        budget.require_room_to_judge(_bytes(tensors), 0)
        answer = ReferenceRun.of(reference, arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
        budget.require_room_to_judge(_bytes(tensors), _bytes(answer.outputs))
        answers.append(answer.outputs)
        layouts.append(one := answer.layout(tensors))
        if one.inputs != layouts[0].inputs or TensorMeta.all_of(answers[-1]) != TensorMeta.all_of(answers[0]):
            raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)

    places = [place for place in range(len(arguments)) if place not in scalars]
    protected = {n: place for n, place in enumerate(places) if not any(n in each.changed for each in layouts)}
    updates = {
        input_name(problem, places[n]): AccuracyCheck.of_update(tensors[n], answer.changed[n], workload.tolerance)
        for n in one.checked
    }
    notes = list(problem.output_mismatches(workload, answer.outputs))
    stacks = [torch.stack(outputs) for outputs in zip(*answers, strict=True)]
    del answers, answer
    checks = tuple(AccuracyCheck.fitted(stack, workload.tolerance) for stack in stacks)
    notes += _reference_notes(reference, arguments, checks, stacks, device)
    del stacks

    calls = min(_MAX_CALLS, int(_DRAW_SECONDS / min(seconds)), _BATCH_BYTES[device.type] // one.nbytes)
    layout = replace(one, calls=max(1, min(calls, SCALAR_BYTES // max(1, *map(len, messages)))))
    work = problem.known_work(workload) or measure.count_work(reference, drawn, fresh_inputs(problem, workload, device))
    if work.uncounted:
        notes.append(f"the speed of light leaves out {', '.join(work.uncounted)}")
    limit = measure.speed_of_light(work, device)
    limit = replace(limit, impossible_seconds=measure.impossible_seconds(work, device, layout.calls))
    capturable = len(set(messages)) == 1
    return WorkloadPlan(
        problem, workload, device, layout, checks, updates, protected, scalars, capturable, limit, tuple(notes)
    )


def require_finite(check: AccuracyCheck, expected: torch.Tensor, number: int) -> None:
    if not check.admits(expected):
        raise Rejection(Status.INVALID_REFERENCE, f"the reference gave NaN or infinity in output {number}")


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _reference_notes(
    reference: Reference,
    arguments: Sequence[Any],
    checks: Sequence[AccuracyCheck],
    stacks: Sequence[torch.Tensor],
    device: torch.device,
) -> Iterator[str]:
    """Yields warnings about the reference, or raises `Rejection`. `arguments` is the last of the draws in `stacks`."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    repeated = ReferenceRun.of(reference, arguments).outputs
    if not torch.equal(state, generator.get_state()):
        yield "the reference draws random numbers, so even it may miss its own answers"
    if TensorMeta.all_of(repeated) != TensorMeta.all_of(stack[-1] for stack in stacks):
        raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)
    for number, (check, stack, again) in enumerate(zip(checks, stacks, repeated, strict=True)):
        require_finite(check, stack, number)
        if wrong := check.check(again[None], stack[-1:])[1]:
            reason = f"the reference is random: in a second run on the same inputs, output {number}: {wrong}"
            raise Rejection(Status.INVALID_REFERENCE, reason)
        if check.deviation is not None:
            yield (
                f"the tolerance would pass a constant as output {number}, "
                f"so its error must also be under {RELATIVE_ERROR:.0%} of how much it varies"
            )
    if all(same(stack[0], other) for stack in stacks for other in stack[1:]):
        yield "every draw gave the same outputs, so a solution that remembers them cannot be found out"
