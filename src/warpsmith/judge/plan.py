"""What the judge learns about a workload from its reference, once, before it meets any solution."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from warpsmith import measure
from warpsmith.judge import truth
from warpsmith.judge.accuracy import RELATIVE_ERROR, Standard
from warpsmith.judge.layout import Form, Layout, Scalars, split
from warpsmith.judge.problem import Problem, Tolerance, Workload
from warpsmith.judge.problem.limits import Allowance
from warpsmith.judge.truth import Answer, fresh_inputs
from warpsmith.judge.verdict import Rejection, Status

_DRAWS = 3

# A longer batch leaves less room between the two clocks, but each call needs its own draw and its own answer.
_MOST_CALLS = 64
_PREPARING_SECONDS = 0.03
_BATCH_BYTES = {"cpu": 32 << 20, "cuda": 1 << 30}

UNSTEADY_FORMS = "the problem's shapes or types change from draw to draw"


@dataclass(frozen=True)
class Check:
    """Of one of the layout's outputs."""

    name: str
    standard: Standard

    def require_finite(self, expected: torch.Tensor) -> None:
        if not self.standard.admits(expected):
            raise Rejection(Status.INVALID_REFERENCE, f"the reference gave NaN or infinity in {self.name}")


@dataclass(frozen=True, eq=False)
class Plan:
    """It holds no tensor, so a judge can keep many."""

    problem: Problem
    workload: Workload
    device: torch.device
    layout: Layout
    checks: tuple[Check, ...]
    protected: dict[int, int]  # the tensors that the reference leaves unchanged -> their places among the arguments
    scalars: Scalars  # of one draw
    capturable: bool  # on a GPU, with the same scalars in every draw: a graph would fix them
    limit: measure.Limit
    notes: tuple[str, ...]


def make_plan(problem: Problem, workload: Workload, device: torch.device) -> Plan:
    """Inputs that cannot be drawn are an error in a file. A reference that cannot be judged by is a `Rejection`."""
    reference, room = problem.reference(workload, device), Allowance(str(problem.path), device)
    room.require_room_to_judge(*problem.declared_bytes(workload, device))
    answers, scalars, seconds = [], [], []
    for draw in range(_DRAWS):
        start = time.perf_counter()
        arguments = truth.row_major(drawn := fresh_inputs(problem, workload, device))
        tensors, others = split(arguments)
        if not draw:
            most_calls = truth.SCALAR_BYTES // max(truth.scalar_bytes(problem, arguments), 1)
            room.require_room_to_judge(_bytes(tensors), 0)
        answer = Answer.of(reference, arguments)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        seconds.append(time.perf_counter() - start)
        if not draw:
            room.require_room_to_judge(_bytes(tensors), _bytes(answer.outputs))
            one = _one_call(tensors, answer, Standard(workload.tolerance))
        answers.append(answer.with_inputs(one.checked, arguments))
        scalars.append(others)
        if (Form.all_of(tensors), Form.all_of(answers[-1])) != (one.inputs, one.outputs):
            raise Rejection(Status.INVALID_REFERENCE, UNSTEADY_FORMS)

    places = [place for place in range(len(arguments)) if place not in others]
    terms = [(f"output {number}", workload.tolerance) for number in range(len(answer.outputs))]
    for number in one.checked:
        name = f"{truth.input_name(problem, places[number])}, which the reference writes in place"
        terms.append((name, _for_what_changed(workload.tolerance, tensors[number], answers[-1][len(terms)])))
    notes = list(problem.surprises(workload, answer.outputs))
    stacks = [torch.stack(outputs) for outputs in zip(*answers, strict=True)]
    del answers, answer
    checks = tuple(Check(name, Standard.fitted(stack, own)) for (name, own), stack in zip(terms, stacks, strict=True))
    notes += _doubts(reference, arguments, one, checks, stacks, device)
    del stacks

    most_calls = min(most_calls, _MOST_CALLS, int(_PREPARING_SECONDS / min(seconds)))
    layout = replace(one, calls=max(1, min(most_calls, _BATCH_BYTES[device.type] // one.nbytes)))
    work = problem.known_work(workload)
    # As drawn, since a solution need read only one row of an input that was broadcast.
    work = work or measure.count_work(reference, drawn, fresh_inputs(problem, workload, device))
    if work.uncounted:
        notes.append(f"the speed of light leaves out {', '.join(work.uncounted)}")
    limit = measure.speed_of_light(work, device)
    limit = replace(limit, impossible_seconds=measure.impossible_seconds(work, device, layout.calls))
    protected = {number: place for number, place in enumerate(places) if number not in one.changed}
    capturable = device.type == "cuda" and all(other == scalars[0] for other in scalars)
    return Plan(problem, workload, device, layout, checks, protected, scalars[0], capturable, limit, tuple(notes))


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _one_call(inputs: Sequence[torch.Tensor], answer: Answer, standard: Standard) -> Layout:
    """An input that is left with NaN, as an uninitialised cache may be, has no right value."""
    checked = tuple(n for n in answer.side_effects() if standard.admits(answer.changed[n][None]))
    outputs = Form.all_of(answer.with_inputs(checked, inputs))
    return Layout(Form.all_of(inputs), outputs, calls=1, changed=tuple(answer.changed), checked=checked)


def _for_what_changed(tolerance: Tolerance, before: torch.Tensor, after: torch.Tensor) -> Tolerance:
    """It was written for outputs. A cache may have a coarser type, and all of its new row within what may miss."""
    may_miss = (1 - tolerance.required_matched_ratio) * truth.share_that_differs(before, after)
    rounds = after.dtype.is_floating_point and after.dtype != torch.float4_e2m1fn_x2
    rtol = max(tolerance.max_rtol, torch.finfo(after.dtype).eps if rounds else 0.0)
    return tolerance.model_copy(update={"required_matched_ratio": 1 - may_miss, "max_rtol": rtol})


def _doubts(
    reference: truth.Reference,
    arguments: Sequence[Any],
    layout: Layout,
    checks: Sequence[Check],
    stacks: Sequence[torch.Tensor],
    device: torch.device,
) -> Iterator[str]:
    """Notes on the answers to several draws, of which `arguments` was the last; or a `Rejection`."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    repeated = Answer.of(reference, arguments).with_inputs(layout.checked, arguments)
    if not torch.equal(state, generator.get_state()):
        yield "the reference draws random numbers, so even it may miss its own answers"
    if Form.all_of(repeated) != layout.outputs:
        raise Rejection(Status.INVALID_REFERENCE, UNSTEADY_FORMS)
    for check, stack, again in zip(checks, stacks, repeated, strict=True):
        check.require_finite(stack)
        if wrong := check.standard.check(again[None], stack[-1:])[1]:
            reason = f"the reference is random: in a second run on the same inputs, {check.name}: {wrong}"
            raise Rejection(Status.INVALID_REFERENCE, reason)
        if check.standard.deviation is not None:
            yield (
                f"the tolerance would pass a constant as {check.name}, "
                f"so its error must also be under {RELATIVE_ERROR:.0%} of how much it varies"
            )
    if all(truth.same(stack[0], other) for stack in stacks for other in stack[1:]):
        yield "every draw gave the same outputs, so a solution that remembers them cannot be found out"
