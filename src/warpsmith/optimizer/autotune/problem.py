"""One kernel and tuning key as the judge's problem, with solutions that differ only in the kernel's config."""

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
from warpsmith.optimizer.autotune.cases.base import RandomInputs, TuningCase

# For outputs near 1: about ten times the root mean square error of the least exact schedule, and no value may miss it.
_TOLERANCE = Tolerance(max_atol=0.05, max_rtol=0.02, required_matched_ratio=1.0)

_SOLUTION = """from warpsmith.optimizer.autotune.problem import with_config

{knobs}
run = with_config({kernel!r}, {key!r}, dict({entry}), {others!r})
"""

SizedCase = tuple[TuningCase, int]  # a case and one of its token counts


@dataclass(frozen=True)
class ConfigProblem(Problem):
    """A problem whose workloads are the cases that share one entry of the table. Their first input is the case."""

    chip: str
    kernel: str
    key: str
    sized_cases: dict[str, SizedCase]  # by uuid

    trusts_solutions = True
    takes_stress = False  # a config changes only the tiles, and the kernels' own tests cover the range of values

    @classmethod
    def of(cls, name: str, chip: str, kernel: str, key: str, sized_cases: Sequence[SizedCase]) -> Self:
        workloads, named = [], {}
        for case, tokens in sized_cases:
            fields = case.model_dump() | {"tokens": tokens}
            uuid = " ".join(f"{field}={value}" for field, value in fields.items())
            axes = {field: value for field, value in fields.items() if type(value) is int}
            record = {"uuid": uuid, "axes": axes, "inputs": {}, "tolerance": _TOLERANCE.model_dump()}
            workloads.append(Workload(uuid, axes, _TOLERANCE, record))
            named[uuid] = case, tokens
        return cls(name, Path(__file__), _REFERENCE, tuple(workloads), chip, kernel, key, named)

    @property
    def input_names(self) -> tuple[str, ...]:
        return ("case", "x")  # and more, which differ from one case to another

    def draw(self, workload: Workload, device: torch.device, seed: int) -> list[Input]:
        case, tokens = self.sized_cases[workload.uuid]
        with code.blaming(self.name):
            inputs: list[Any] = [case, *case.draw(RandomInputs(device, seed), tokens)]
        return inputs

    def reference(self, workload: Workload, device: torch.device) -> Callable[..., list[torch.Tensor]]:
        return lambda case, *inputs: case.exact(*inputs)

    def known_work(self, workload: Workload) -> Work:
        case, tokens = self.sized_cases[workload.uuid]
        return case.work(tokens)

    def solution(self, name: str, entry: Entry, knobs: tuning.Knobs, others: Entries) -> Solution:
        """A solution with the config of `entry`, which the search varies within `knobs`. `others` is a user's table."""
        remarks = {field: f"  # knob: {', '.join(map(str, values))}" for field, values in knobs.items()}
        source = _SOLUTION.format(
            knobs="".join(f"{field} = {value}{remarks.get(field, '')}\n" for field, value in entry.items()),
            kernel=self.kernel,
            key=self.key,
            entry=", ".join(f"{field}={field}" for field in entry),
            others=dict(others),
        )
        return solution_from_source(f"{name}.py", source)


_REFERENCE = "def run(case, *inputs):\n    return case.exact(*inputs)\n"


def with_config(kernel: str, key: str, entry: Entry, others: Entries) -> Callable[..., list[torch.Tensor]]:
    """A solution's `run`. It fails unless the op took this config, so that no other launch is timed in its name."""

    @functools.cache
    def trial_gpu(device: torch.device) -> tuple[jit.Gpu, list[tuning.Choice[Any]]]:
        gpu = copy.copy(jit.gpu_for(device))  # for which no op has a plan yet
        assert gpu is not None
        gpu.verified = True  # the judge checks this config, and a fallback must not be timed in its name
        return gpu, tuning.on_trial(gpu, {**others, (kernel, key): entry} if entry else others)

    def run(case: TuningCase, x: torch.Tensor, *inputs: Any) -> list[torch.Tensor]:
        gpu, choices = trial_gpu(x.device)
        with standing_in(gpu, x.device):
            outputs = case.run(x, *inputs)
        taken = [choice.entry for choice in choices if (choice.kernel, choice.key) == (kernel, key)]
        if not taken or not all(entry.items() <= used.items() for used in taken):
            raise DeviceError(f"the op did not run {kernel} for {key} in the tiles {dict(entry)}")
        return outputs

    return run
