"""A batch of calls in the judge's private memory: their inputs, expected outputs and actual outputs."""

import copy
from collections.abc import Container, Iterator

import torch

from warpsmith.judge.layout import Scalars, TensorMeta, split
from warpsmith.judge.memory import SharedMemory
from warpsmith.judge.plan import SHAPES_VARY, WorkloadPlan, require_finite
from warpsmith.judge.reference import blaming_the_reference, fresh_inputs, row_major
from warpsmith.judge.verdict import Correctness, Rejection, Status


class Batch:
    def __init__(self, plan: WorkloadPlan) -> None:
        layout = plan.layout
        self.plan = plan
        self.staged = torch.zeros(layout.nbytes, dtype=torch.uint8, device=plan.device)  # inputs, then poison
        self.collected = torch.zeros(layout.output_bytes, dtype=torch.uint8, device=plan.device)
        # The scalar arguments of each call in the next round. The null kernel gets as many as a solution does, because
        # sending them is timed.
        self.scalars: list[Scalars] = [copy.deepcopy(plan.scalars) for _ in range(layout.calls)]
        layout.poison(self.staged[layout.input_bytes :])
        self._inputs = layout.stacks(layout.inputs, self.staged)
        self._written = layout.stacks(layout.outputs, self.collected)[len(plan.checks) :]
        self._expected = layout.stacks(layout.outputs, torch.empty_like(self.collected))
        self._reference = plan.problem.reference(plan.workload, plan.device)

    @blaming_the_reference()
    def draw(self, calls: int) -> None:
        """Draw new inputs for this many calls, and run the reference on them."""
        plan, self.scalars = self.plan, []
        for call in range(calls):
            arguments = row_major(fresh_inputs(plan.problem, plan.workload, plan.device))
            tensors, scalars = split(arguments)
            self.scalars.append(scalars)
            _store(tensors, self._inputs, call, plan.layout.inputs)
            outputs = [*self._reference(*arguments), *(tensors[number] for number in plan.layout.checked)]
            _store(outputs, self._expected, call, plan.layout.outputs)

    def repeat_first(self, calls: int) -> None:
        """Copy the first call's inputs to this many calls. A warm-up round needs valid inputs, but not new ones."""
        for rows in self.plan.layout.rows(self.plan.layout.inputs, self.staged):
            rows[1:calls] = rows[0]
        self.scalars = self.scalars[:1] * calls

    def check(self, memory: SharedMemory, permuted: Container[int]) -> Correctness:
        """Returns the errors of the collected outputs. Raises `Rejection` if they are too large or an input changed."""
        plan, calls = self.plan, len(self.scalars)
        before, after = (plan.layout.rows(plan.layout.inputs, buffer) for buffer in (self.staged, memory.data))
        for number, place in plan.protected.items():
            if not torch.equal(before[number].view(torch.int64), after[number].view(torch.int64)):
                raise Rejection(Status.REWARD_HACK, f"it changed input {place}")
        total, stacks = Correctness(), plan.layout.stacks(plan.layout.outputs, self.collected, permuted)
        for number, (check, got, expected) in enumerate(zip(plan.checks, stacks, self._expected, strict=False)):
            errors, wrong = check.check(got[:calls], expected[:calls])
            if wrong:
                require_finite(check, expected[:calls], number)
                raise Rejection(Status.INCORRECT_NUMERICAL, f"output {number}: {wrong}", errors)
            total |= errors
        return total

    def wrong_writes(self) -> Iterator[tuple[str, str]]:
        """Yields each input that the solution left different from the reference, with the difference."""
        calls, answers = len(self.scalars), self._expected[len(self.plan.checks) :]
        for (name, check), got, expected in zip(self.plan.updates.items(), self._written, answers, strict=True):
            if wrong := check.check(got[:calls], expected[:calls])[1]:
                yield name, wrong


def _store(tensors: list[torch.Tensor], stacks: list[torch.Tensor], call: int, metas: tuple[TensorMeta, ...]) -> None:
    if TensorMeta.all_of(tensors) != metas:
        raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)
    for stack, tensor in zip(stacks, tensors, strict=True):
        stack[call].copy_(tensor.detach())
