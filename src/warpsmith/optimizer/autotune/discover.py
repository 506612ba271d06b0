"""Finds the kernels and tuning keys that a plan's cases use on a GPU, without compiling or launching anything."""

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
from warpsmith.optimizer.autotune.cases.base import META, RandomInputs, TuningCase
from warpsmith.optimizer.autotune.problem import ConfigProblem, SizedCase
from warpsmith.optimizer.target import Target
from warpsmith.version import VERSION


class _DryRunKernel:
    def launch(self, *arguments: object, **options: object) -> None:
        pass

    def prepare(self, *arguments: object, **options: object) -> Prepared:
        return self.launch

    def resident_blocks(self, threads: int, shared: int = 0) -> int:
        return 1


class DryRunGpu(jit.Gpu):
    """A GPU with another's facts, whose kernels do nothing."""

    verified = True

    @classmethod
    def like(cls, gpu: jit.Gpu) -> "DryRunGpu":
        return cls(**{field.name: getattr(gpu, field.name) for field in dataclasses.fields(jit.Gpu) if field.init})

    def tensor_map(self, tensor: torch.Tensor, *lines: int) -> jit.Fields:
        return jit.Fields(())

    def _load(self, variant: Variant) -> jit.Kernel:
        return cast("jit.Kernel", _DryRunKernel())


def gpu_to_tune(device: str | None) -> jit.Gpu:
    """The device's GPU. It raises what would waste the job: that there is none, or that the table is not writable."""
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


class CaseDiscovery:
    """Collects tuning cases, and gives a target for each kernel and tuning key that they use."""

    def __init__(self, device: str) -> None:
        self.gpu = DryRunGpu.like(gpu_to_tune(device))
        self._seen: set[SizedCase] = set()
        self._choices: defaultdict[tuple[str, str], dict[SizedCase, tuning.Choice[Any]]] = defaultdict(dict)

    def add(self, cases: Iterable[TuningCase]) -> None:
        for case in cases:
            for tokens in case.tokens:
                sized = case.model_copy(update={"tokens": (tokens,)}), tokens
                if sized not in self._seen:
                    self._seen.add(sized)
                    self._run(sized)

    def targets(self) -> dict[str, Target]:
        targets = (self._target(kernel, key, choices) for (kernel, key), choices in self._choices.items())
        return {target.name: target for target in targets}

    def _run(self, sized: SizedCase) -> None:
        """The case runs as its ops' plans say, so work that a plan gives to a library asks for no config."""
        (case, tokens), gpu = sized, DryRunGpu.like(self.gpu)
        choices = tuning.on_trial(gpu, {})
        with standing_in(gpu, META):
            case.run(*case.draw(RandomInputs(META), tokens))
        for choice in choices:
            if choice.knobs and choice.kernel not in case.ignored_kernels:
                self._choices[choice.kernel, choice.key][sized] = choice

    def _target(self, kernel: str, key: str, choices: dict[SizedCase, tuning.Choice[Any]]) -> Target:
        """The baseline is the config that ships. Were it the user's, writing the table would make a new problem."""
        name, first = re.sub(r"\W+", "-", f"{kernel} {key}"), next(iter(choices.values()))
        problem = ConfigProblem.of(name, tuning.chip(self.gpu), kernel, key, list(choices))
        facts = [VERSION, problem.chip, *problem.sized_cases, repr(first.entry)]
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
