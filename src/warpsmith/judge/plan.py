"""The plan for judging one workload. It is made once, by running the reference, and serves every solution."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith import measure
from warpsmith.judge import stress
from warpsmith.judge.accuracy import RELATIVE_ERROR, AccuracyCheck, Rules
from warpsmith.judge.layout import BufferLayout, Scalars, TensorMeta, split
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.problem.limits import MemoryBudget
from warpsmith.judge.reference import Reference, ReferenceRun, fresh_inputs, pack_scalars, row_major, same
from warpsmith.judge.verdict import Rejection, Status

_DRAWS = 3

SHAPES_VARY = "the problem's shapes or types change from draw to draw"


@dataclass(frozen=True, eq=False)
class WorkloadPlan:
    """The buffer layout and the checks of a workload. It holds no tensor, so a judge keeps many."""

    problem: Problem
    workload: Workload
    device: torch.device
    rules: Rules
    layout: BufferLayout
    checks: tuple[AccuracyCheck, ...]  # one for each output
    updates: dict[int, AccuracyCheck]  # for the tensors that the reference writes and does not also return
    protected: dict[int, int]  # the tensors that the reference leaves unchanged -> their places among the arguments
    stressed: tuple[int, ...]  # the places of the arguments that stress draws change
    scalars: Scalars  # of one draw
    capturable: bool  # whether every draw has the same scalars, which a graph would fix
    notes: tuple[str, ...]

    @property
    def reference(self) -> Reference:
        return _reference(self)

    @functools.cached_property
    def work(self) -> measure.Work:
        draws = (
            fresh_inputs(self.problem, self.workload, self.device) for _ in range(1 + (self.device.type == "cuda"))
        )
        return self.problem.known_work(self.workload) or measure.count_work(self.reference, *draws)


@functools.lru_cache(maxsize=1)  # a reference may be a whole model
def _reference(plan: WorkloadPlan) -> Reference:
    return plan.problem.reference(plan.workload, plan.device)


def make_plan(problem: Problem, workload: Workload, device: torch.device, rules: Rules = "warpsmith") -> WorkloadPlan:
    """Plan a workload.

    Raises `FileError` if its inputs cannot be drawn, and `Rejection` if its reference is unusable.
    """
    reference, budget = problem.reference(workload, device), MemoryBudget(str(problem.path), device)
    budget.require_room_to_judge(*problem.declared_bytes(workload, device))
    answers, metas, messages, written = [], set(), set(), set[int]()
    arguments: list[Any] = []
    for _ in range(_DRAWS):
        earlier, arguments = arguments, row_major(fresh_inputs(problem, workload, device))
        tensors, scalars = split(arguments)
        messages.add(pack_scalars(problem, arguments))
        budget.require_room_to_judge(_bytes(tensors), 0)
        answer = ReferenceRun.of(reference, arguments)
        budget.require_room_to_judge(_bytes(tensors), _bytes(answer.outputs))
        answers.append(answer.outputs)
        written |= answer.changed.keys()
        metas.add((TensorMeta.all_of(tensors), TensorMeta.all_of(answer.outputs)))
        if len(metas) > 1:
            raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)

    places = [place for place in range(len(arguments)) if place not in scalars]
    if constant := [places[number] for number in written if places[number] in problem.constant_inputs]:
        reason = f"the reference writes {problem.input_label(constant[0])}, which the problem declares constant"
        raise Rejection(Status.INVALID_REFERENCE, reason)
    scratch = {number for number, place in enumerate(places) if place in problem.scratch_inputs}
    protected = {number: place for number, place in enumerate(places) if number not in written | scratch}
    layout = BufferLayout(*metas.pop(), changed=tuple(sorted(written | scratch)))
    draws = list(zip(*answers, strict=True))
    if rules == "sol-execbench":
        checks, updates, stressed = (
            (AccuracyCheck(workload.tolerance, rules=rules),) * len(draws),
            {},
            tuple[int, ...](),
        )
    else:
        checks = tuple(AccuracyCheck.fitted(outputs, workload.tolerance) for outputs in draws)
        updates = {
            number: AccuracyCheck.of_update(tensors[number], answer.changed[number], workload.tolerance)
            for number in answer.unreturned(tensors)
            if number not in scratch
        }
        stressed = stress.stressable(problem, earlier, arguments) if problem.takes_stress else ()
    notes = (*problem.output_mismatches(workload, answer.outputs), *_notes(reference, arguments, checks, draws, device))
    return WorkloadPlan(
        problem,
        workload,
        device,
        rules,
        layout,
        checks,
        updates,
        protected,
        stressed,
        scalars,
        len(messages) == 1,
        notes,
    )


def require_finite(check: AccuracyCheck, expected: torch.Tensor, number: int) -> None:
    if not check.admits(expected):
        raise Rejection(Status.INVALID_REFERENCE, f"the reference gave NaN or infinity in output {number}")


def _bytes(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _notes(
    reference: Reference,
    arguments: Sequence[Any],
    checks: Sequence[AccuracyCheck],
    draws: Sequence[Sequence[torch.Tensor]],
    device: torch.device,
) -> Iterator[str]:
    """Yields warnings about the reference, or raises `Rejection`. `draws` has each output's values in several draws.

    `arguments` is the last of those draws.
    """
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    state = generator.get_state()
    repeated = ReferenceRun.of(reference, arguments).outputs
    if not torch.equal(state, generator.get_state()):
        yield "the reference draws random numbers, so even it may miss its own answers"
    if TensorMeta.all_of(repeated) != TensorMeta.all_of(outputs[-1] for outputs in draws):
        raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)
    for number, (check, outputs, again) in enumerate(zip(checks, draws, repeated, strict=True)):
        for output in outputs:
            require_finite(check, output, number)
        if not same(again, outputs[-1]) and (wrong := check.check(again, outputs[-1])[1]):
            reason = f"the reference is random: in a second run on the same inputs, output {number}: {wrong}"
            raise Rejection(Status.INVALID_REFERENCE, reason)
        if check.deviation is not None:
            yield (
                f"the tolerance would pass a constant as output {number}, "
                f"so its error must also be under {RELATIVE_ERROR:.0%} of how much it varies"
            )
    if all(same(outputs[0], other) for outputs in draws for other in outputs[1:]):
        yield "every draw gave the same outputs, so a solution that remembers them cannot be found out"
