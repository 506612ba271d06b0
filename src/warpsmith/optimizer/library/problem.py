"""One kernel and case as the judge meets it: a problem, and solutions that differ only in their tiles."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from warpsmith import jit
from warpsmith.errors import DeviceError
from warpsmith.jit import tuning
from warpsmith.jit.devices import standing_in
from warpsmith.jit.tables import Entries, Entry
from warpsmith.judge.problem import Input, Problem, Tolerance, Workload, code
from warpsmith.judge.solution import Solution, solution_from_source
from warpsmith.measure import Work
from warpsmith.optimizer.library.exercises.base import Exercise, Source

# For outputs near 1: about ten times the root mean square error of the least exact schedule, and no value may miss it.
_TOLERANCE = Tolerance(max_atol=0.05, max_rtol=0.02, required_matched_ratio=1.0)

_SOLUTION = """from warpsmith.optimizer.library.problem import in_tiles

{knobs}
run = in_tiles({kernel!r}, {case!r}, dict({entry}), {others!r})
"""

Drill = tuple[Exercise, int]  # with one of its token counts


@dataclass(frozen=True)
class TileProblem(Problem):
    """Its workloads are all the drills that would share one entry of the table. Their first input is the exercise."""

    chip: str
    kernel: str
    case: str
    drills: dict[str, Drill]  # by uuid

    @classmethod
    def of(cls, name: str, chip: str, kernel: str, case: str, drills: Sequence[Drill]) -> Self:
        workloads, named = [], {}
        for exercise, tokens in drills:
            fields = exercise.model_dump() | {"tokens": tokens}
            uuid = " ".join(f"{field}={value}" for field, value in fields.items())
            axes = {field: value for field, value in fields.items() if type(value) is int}
            record = {"uuid": uuid, "axes": axes, "inputs": {}, "tolerance": _TOLERANCE.model_dump()}
            workloads.append(Workload(uuid, axes, _TOLERANCE, record))
            named[uuid] = exercise, tokens
        return cls(name, Path(__file__), _REFERENCE, tuple(workloads), chip, kernel, case, named)

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("exercise", "x")  # and more, which differ from one exercise to another

    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        exercise, tokens = self.drills[workload.uuid]
        with code.blaming(self.name):
            inputs: list[Any] = [exercise, *exercise.draw(Source(device, seed), tokens)]
        return inputs

    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        return lambda exercise, *inputs: exercise.exact(*inputs)

    def known_work(self, workload: Workload) -> Work:
        exercise, tokens = self.drills[workload.uuid]
        return exercise.work(tokens)

    def solution(self, name: str, entry: Entry, knobs: tuning.Knobs, others: Entries) -> Solution:
        """In the tiles of `entry`, which the search may turn to the values of `knobs`. `others` is a user's table."""
        remarks = {field: f"  # knob: {', '.join(map(str, values))}" for field, values in knobs.items()}
        source = _SOLUTION.format(
            knobs="".join(f"{field} = {value}{remarks.get(field, '')}\n" for field, value in entry.items()),
            kernel=self.kernel,
            case=self.case,
            entry=", ".join(f"{field}={field}" for field in entry),
            others=dict(others),
        )
        return solution_from_source(f"{name}.py", source)


_REFERENCE = "def run(exercise, *inputs):\n    return exercise.exact(*inputs)\n"


def in_tiles(kernel: str, case: str, entry: Entry, others: Entries) -> Callable[..., list[torch.Tensor]]:
    """A solution's `run`. It fails unless the op took these tiles, so that no other launch is timed in their name."""

    @functools.cache
    def own_gpu(device: torch.device) -> tuple[jit.Gpu, list[tuning.Choice[Any]]]:
        gpu = copy.copy(jit.gpu_for(device))  # for which no op has a plan yet
        assert gpu is not None
        return gpu, tuning.on_trial(gpu, {**others, (kernel, case): entry} if entry else others)

    def run(exercise: Exercise, x: torch.Tensor, *inputs: Any) -> list[torch.Tensor]:
        gpu, choices = own_gpu(x.device)
        with standing_in(gpu, x.device):
            outputs = exercise.run(x, *inputs)
        taken = [choice.entry for choice in choices if (choice.kernel, choice.case) == (kernel, case)]
        if not taken or not all(entry.items() <= own.items() for own in taken):
            raise DeviceError(f"the op did not run {kernel} for {case} in the tiles {dict(entry)}")
        return outputs

    return run
