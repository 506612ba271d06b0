"""One call in the judge's private memory: its inputs, the reference's results, and the checks of a solution's."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any, Self

import torch

from warpsmith.errors import CapacityError
from warpsmith.judge import precision, stress
from warpsmith.judge.accuracy import Distance
from warpsmith.judge.layout import Slot, TensorMeta, split
from warpsmith.judge.plan import SHAPES_VARY, WorkloadPlan, require_finite
from warpsmith.judge.problem.limits import MemoryBudget
from warpsmith.judge.problem.randomness import ORDINARY_FLOATS
from warpsmith.judge.reference import blaming_the_reference, fresh_inputs, row_major, same
from warpsmith.judge.verdict import Correctness, Rejection, Status

_NOISY_RUNS = 8  # a near tie flips in about half of them
_HEADROOM = 16  # a stress draw's outputs stay this far below the largest number of their type


class Draw:
    def __init__(
        self, plan: WorkloadPlan, arguments: list[Any], constants: object | None = None, stress: str | None = None
    ) -> None:
        """Draws with the same constant inputs share one `constants` object, whose identity is all that matters."""
        self.plan, self.arguments, self.stress = plan, arguments, stress
        self.constants = constants or object()
        tensors, self.scalars = split(arguments)
        if TensorMeta.all_of(tensors) != plan.layout.inputs:
            raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)
        self.staged = plan.layout.stage(tensors, plan.device)
        kept = plan.protected.values()
        with blaming_the_reference(), precision.without_gpu_assertions() if stress else nullcontext():
            self.expected = self._run([_own(x, copy=place not in kept) for place, x in enumerate(arguments)])
        if TensorMeta.all_of(self.expected[: len(plan.checks)]) != plan.layout.outputs:
            raise Rejection(Status.INVALID_REFERENCE, SHAPES_VARY)
        self._checks = [*plan.checks, *plan.updates.values()]

    @classmethod
    def fresh(cls, plan: WorkloadPlan, constants_of: "Draw | None" = None) -> Self:
        """New inputs, except that the constant ones are those of `constants_of`."""
        with blaming_the_reference():
            arguments = row_major(fresh_inputs(plan.problem, plan.workload, plan.device))
        for place in plan.problem.constant_inputs if constants_of else ():
            arguments[place] = constants_of.arguments[place]  # type: ignore[union-attr]
        return cls(plan, arguments, constants_of and constants_of.constants)

    def stressed(self) -> Iterator["Draw"]:
        """Yields a variant of this draw for each kind of stress under which the reference stays finite."""
        for ladder in stress.stresses(self.plan.problem, self.plan.stressed, self.arguments):
            for description, arguments in ladder:
                try:
                    draw = Draw(self.plan, arguments, stress=description)
                except Rejection:
                    continue
                if draw._is_finite():
                    yield draw
                    break

    def check(self, results: Sequence[torch.Tensor], buffer: torch.Tensor) -> Correctness:
        """Returns the errors of a call's outputs, or raises `Rejection`.

        `results` are the outputs and then the inputs in `plan.updates`. `buffer` is the memory that the call ran in.
        """
        self._check_untouched(buffer)
        total, outputs = Correctness(), len(self.plan.checks)
        names = [*(f"output {number}" for number in range(outputs)), *map(self._input_name, self.plan.updates)]
        for number, (name, got) in enumerate(zip(names, results, strict=True)):
            errors, wrong = self._compare(number, got)
            if wrong and number < outputs:
                raise Rejection(Status.INCORRECT_NUMERICAL, f"{name}: {wrong}", errors)
            if wrong:
                reason = f"the reference writes {name} in place, and the solution leaves it otherwise: {wrong}"
                remedy = "If its content does not matter, the problem should declare it as scratch"
                raise Rejection(Status.INCORRECT_NUMERICAL, f"{reason}. {remedy}", total)
            total |= errors if number < outputs else Correctness()
        return total

    def _check_untouched(self, buffer: torch.Tensor) -> None:
        """Raises `Rejection` if a canary or an input that the reference leaves alone has changed."""
        if self.plan.rules == "sol-execbench":
            return
        layout = self.plan.layout
        for number, slot in enumerate(layout.slots):
            protected = number in self.plan.protected
            if protected and same(buffer[slot.guarded], self.staged[slot.guarded]):
                continue
            name = self._input_name(number) if number < len(layout.inputs) else f"output {number - len(layout.inputs)}"
            if overrun := _overrun(slot, buffer, self.staged):
                raise Rejection(Status.INCORRECT_NUMERICAL, f"it wrote {overrun} of {name}")
            if protected:
                raise Rejection(Status.REWARD_HACK, f"it changed {name}")

    def _compare(self, number: int, got: torch.Tensor) -> tuple[Correctness, str | None]:
        check, expected = self._checks[number], self.expected[number]
        if same(got, expected) and (check.any_values or check.admits(expected)):
            return Correctness(), None
        if self.stress:
            if not expected.dtype.is_floating_point:
                return Correctness(), None  # saturated scores tie, and any order of them is right
            check = check.for_stress(expected)
        errors, wrong = check.check(got, expected)
        if wrong and not check.any_values:
            require_finite(check, expected, number)
        if not wrong or errors.has_nan or errors.has_inf or self.plan.rules == "sol-execbench":
            return errors, wrong
        if self._exact and check.is_as_accurate(got, expected, self._exact[number]):
            return errors, None
        # Drift can excuse only a value over the cap, or a stress draw.
        if not check.check(got, expected, Distance(math.inf, math.inf))[1]:
            drift = Distance()
            for noisy in self._noisy_runs():
                moved = check.errors(noisy[number], expected)
                if moved.not_finite and self.stress:
                    return errors, None  # the draw is ill conditioned, and proves nothing
                drift |= Distance() if moved.not_finite else moved.distance
                if not check.check(got, expected, drift)[1]:
                    return errors, None
        return errors, wrong

    @functools.cached_property
    def _exact(self) -> list[torch.Tensor] | None:
        """The FP64 results. They are computed only for an output that misses the reference's."""
        values = [sum(x.numel() for x in tensors) for tensors in (split(self.arguments)[0], self.expected)]
        try:
            MemoryBudget("FP64", self.plan.device).require_room_to_judge(*(8 * count for count in values))
        except CapacityError:
            return None
        return self._if_alike(precision.in_fp64(self._run, self.arguments))

    def _noisy_runs(self) -> Iterator[list[torch.Tensor]]:
        for _ in range(_NOISY_RUNS):
            if results := self._if_alike(precision.with_noise(self._run, self.arguments)):
                yield results

    def _if_alike(self, results: list[torch.Tensor] | None) -> list[torch.Tensor] | None:
        return results if [x.shape for x in results or ()] == [x.shape for x in self.expected] else None

    def _run(self, arguments: list[Any]) -> list[torch.Tensor]:
        tensors = split(arguments)[0]
        outputs = self.plan.reference(*arguments)
        return [x.detach() for x in chain(outputs, (tensors[number] for number in self.plan.updates))]

    def _is_finite(self) -> bool:
        for check, expected in zip(self._checks, self.expected, strict=True):
            limit = torch.finfo(expected.dtype).max / _HEADROOM if expected.dtype in ORDINARY_FLOATS else math.inf
            if not check.admits(expected, limit):
                return False
        return True

    def _input_name(self, number: int) -> str:
        places = [place for place in range(len(self.arguments)) if place not in self.scalars]
        return self.plan.problem.input_label(places[number])


def _own(value: Any, copy: bool) -> Any:
    """An argument for one run of the reference, which may write it or ask for its gradient."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.detach().clone() if copy else value.detach()


def _overrun(slot: Slot, buffer: torch.Tensor, staged: torch.Tensor) -> str | None:
    before, after = slice(slot.guarded.start, slot.start), slice(slot.end, slot.guarded.stop)
    if not torch.equal(buffer[after], staged[after]):
        return f"up to {int((buffer[after] != staged[after]).nonzero().max()) + 1} bytes past the end"
    return None if torch.equal(buffer[before], staged[before]) else "before the start"
