"""Which kernels and cases a plan's exercises come to on a GPU. Finding out compiles and launches nothing."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

import torch

from warpsmith import jit
from warpsmith.errors import ArgumentError, DeviceError
from warpsmith.jit import tables, tuning
from warpsmith.jit.cache import fingerprint
from warpsmith.jit.devices import standing_in
from warpsmith.jit.kernel import Prepared
from warpsmith.jit.variant import Variant
from warpsmith.optimizer.library.exercises.base import META, Exercise, Source
from warpsmith.optimizer.library.problem import Drill, TileProblem
from warpsmith.optimizer.target import Target
from warpsmith.version import VERSION


class _IdleKernel:
    def launch(self, *arguments: object, **options: object) -> None:
        pass

    def prepare(self, *arguments: object) -> Prepared:
        return self.launch

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        return 1


class IdleGpu(jit.Gpu):
    """It has another's facts, and its kernels do nothing."""

    @classmethod
    def like(cls, gpu: jit.Gpu) -> "IdleGpu":
        return cls(**{field.name: getattr(gpu, field.name) for field in dataclasses.fields(jit.Gpu) if field.init})

    def tensor_map(self, tensor: torch.Tensor, *lines: int) -> jit.Fields:
        return jit.Fields(())

    def _load(self, variant: Variant) -> jit.Kernel:
        return cast("jit.Kernel", _IdleKernel())


def gpu_to_tune(device: str | None) -> jit.Gpu:
    """Raises what would otherwise waste the job: that there is no GPU, or that the table cannot take its results."""
    if (gpu := jit.gpu_for(jit.resolve_device(device))) is None:
        why = "the device is cpu" if torch.cuda.is_available() else "there is none here (see `warpsmith doctor`)"
        raise ArgumentError(f"tuning times Warpsmith's kernels on a GPU, and {why}; the CPU has no tiles to choose")
    if torch.version.hip:
        raise DeviceError("tuning needs the judge, which does not run on AMD GPUs")
    if device in (None, "cuda"):
        others = (jit.gpu_for(torch.device("cuda", index)) for index in range(torch.cuda.device_count()))
        if any(other and tuning.chip(other) != tuning.chip(gpu) for other in others):
            raise ArgumentError("the GPUs here differ, and a job tunes one kind; set the device to cuda:N")
    tables.add(tables.users_path(), tuning.chip(gpu), {})
    return gpu


class Survey:
    def __init__(self, device: str) -> None:
        self.gpu = IdleGpu.like(gpu_to_tune(device))
        self._seen: set[Drill] = set()
        self._choices: defaultdict[tuple[str, str], dict[Drill, tuning.Choice[Any]]] = defaultdict(dict)

    def add(self, exercises: Iterable[Exercise]) -> None:
        for exercise in exercises:
            for tokens in exercise.tokens:
                drill = exercise.model_copy(update={"tokens": (tokens,)}), tokens
                if drill not in self._seen and not exercise.may_use_library(self.gpu, tokens):
                    self._seen.add(drill)
                    self._run(drill)

    def targets(self) -> dict[str, Target]:
        targets = (self._target(*key, choices) for key, choices in self._choices.items())
        return {target.name: target for target in targets}

    def _run(self, drill: Drill) -> None:
        (exercise, tokens), gpu = drill, IdleGpu.like(self.gpu)
        choices = tuning.on_trial(gpu, {})
        with standing_in(gpu, META):
            exercise.run(*exercise.draw(Source(META), tokens))
        for choice in choices:
            if choice.knobs and choice.kernel not in exercise.bystanders:
                self._choices[choice.kernel, choice.case][drill] = choice

    def _target(self, kernel: str, case: str, choices: dict[Drill, tuning.Choice[Any]]) -> Target:
        """Its baseline is the tiles that ship. With the user's, writing the table would make it a new problem."""
        name, first = re.sub(r"\W+", "-", f"{kernel} {case}"), next(iter(choices.values()))
        problem = TileProblem.of(name, tuning.chip(self.gpu), kernel, case, list(choices))
        facts = [VERSION, problem.chip, *problem.drills, repr(first.entry)]
        return Target(
            name=name,
            path=problem.path,
            problem=problem,
            files={},
            starts=(problem.solution("tiles", first.entry, first.knobs, {}),),
            baseline=problem.solution("shipped tiles", {}, {}, {}),
            libraries=True,
            identity=fingerprint(facts),
            choices=tuple(choices.values()),
        )
