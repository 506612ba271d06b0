"""The `Judge` class, which builds and judges any number of solutions on one device."""

import functools
import os
import platform
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import torch

from warpsmith import jit, progress
from warpsmith.errors import DeviceError, WarpsmithError
from warpsmith.judge import harness
from warpsmith.judge.isolation import ForkServer, Limits, SandboxPolicy, device_lock, hide_memory
from warpsmith.judge.plan import WorkloadPlan, make_plan
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.solution import BuildError, Built, Solution, build, reference_solution
from warpsmith.judge.solution.schema import Defines
from warpsmith.judge.solution_process import TRUSTED_SECONDS, SolutionProcess
from warpsmith.judge.trial import BaselineFailure, Trial
from warpsmith.judge.verdict import Rejection, Status, Verdict
from warpsmith.version import VERSION

_PLANS_KEPT = 4096


class Judge:
    """A judge for one device. One thread at a time may call `judge`, while other threads call `build`."""

    def __init__(
        self,
        device: str | torch.device | None = None,
        limits: Limits | None = None,
        *,
        strict: bool = False,
        sandbox: SandboxPolicy = "required",
    ) -> None:
        """If `strict`, a solution that leaves out a write in place is rejected. Otherwise it gets a warning."""
        if sys.platform != "linux":
            raise DeviceError(f"the judge needs Linux, and this is {sys.platform}")
        self.device = jit.resolve_device(device)
        self.limits, self.strict = limits or Limits(), strict
        hide_memory()
        gpu = self.device.type == "cuda"
        modules = [harness.__name__, *(["warpsmith.jit.nvidia"] if gpu else [])]
        self._fork_server = ForkServer(modules, sandbox, gpu=gpu)
        self._plans: deque[WorkloadPlan] = deque(maxlen=_PLANS_KEPT)
        self._baseline: SolutionProcess | None = None  # kept for the next solution of the same problem

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        if self._baseline:
            self._baseline.stop()
        self._fork_server.close()

    def check_sandbox(self) -> str | None:
        """Returns why solutions run unconfined, or None if they are confined. Raises `DeviceError` if none may run."""
        return self._fork_server.confinement.why_none

    def build(self, solution: Solution, problem: Problem, defines: Defines | None = None) -> Built:
        """Compile under the same limits as a solution runs, without the device. Raises `BuildError`."""
        return build(solution, problem, self.device, run=self._run_compiler, defines=defines)

    def judge(
        self, problem: Problem, solution: Solution | Built, baseline: Solution | Built | None = None
    ) -> list[Verdict]:
        """Returns a verdict for each workload. A failing solution raises nothing, but a failing `baseline` does."""
        name = solution.solution.name if isinstance(solution, Built) else solution.name
        try:
            built = self._built(solution, problem)
        except BuildError as error:
            fields = {"status": Status.COMPILE_ERROR, "reason": "it does not build", "log": str(error)}
            return [self._verdict(problem, name, workload, **fields) for workload in problem.workloads]
        try:
            built_baseline = self._built(baseline or reference_solution(problem), problem)
        except BuildError as error:
            raise BuildError(f"the baseline does not build: {error}") from None

        verdicts, plans = {}, []
        with (
            torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext(),
            progress.task(f"Judging {name} on {problem.name}", len(problem.workloads)) as advance,
        ):
            for workload in problem.workloads:
                try:
                    plans.append(self._plan(problem, workload))
                except Rejection as rejection:
                    verdicts[workload.uuid] = self._verdict(problem, name, workload, **_fields(rejection))
            candidate = SolutionProcess(built, plans, self._fork_server, self.limits)
            try:
                for plan in plans:
                    trial = Trial(
                        plan, candidate, self._baseline_process(built_baseline, plans), self._lock, self.strict
                    )
                    fields = self._try(trial, baseline is None)
                    verdicts[plan.workload.uuid] = self._verdict(problem, name, plan.workload, **fields)
                    candidate.plans.remove(plan)
                    advance(1)
            finally:
                candidate.stop()
        return [verdicts[workload.uuid] for workload in problem.workloads]

    def _try(self, trial: Trial, against_reference: bool) -> dict[str, Any]:
        """Run a trial, and return the fields of its verdict. A process that fails is replaced for the next workload."""
        candidate, baseline, notes = trial.candidate, trial.baseline, trial.plan.notes
        try:
            performance, remarks = trial.run()
            fields = {"status": Status.PASSED, "correctness": candidate.errors, "performance": performance}
            notes += tuple(remarks)
        except Rejection as rejection:
            candidate.stop()
            fields = _fields(rejection)
        except BaselineFailure as failure:
            baseline.stop()
            if not against_reference:
                raise WarpsmithError(f"the baseline {baseline.built.solution.name} fails. {failure}") from None
            reason = f"the reference fails in a process of its own. {failure}"
            return {"status": Status.INVALID_REFERENCE, "reason": reason, "log": baseline.take_log()}
        except BaseException as error:
            candidate.stop()
            baseline.stop()
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            fields = {"status": Status.RUNTIME_ERROR, "reason": "the GPU had too little memory left for the judge"}
        baseline.take_log()
        return fields | {"notes": notes, "log": "\n".join(filter(None, (candidate.built.log, candidate.take_log())))}

    def _built(self, solution: Solution | Built, problem: Problem) -> Built:
        if isinstance(solution, Built):
            return solution
        with nullcontext() if solution.is_python else progress.task(f"Building {solution.name}"):
            return self.build(solution, problem)

    def _plan(self, problem: Problem, workload: Workload) -> WorkloadPlan:
        for plan in self._plans:
            if plan.workload == workload and plan.problem == problem:
                return plan
        with self._lock(True):  # it may measure the device's ceilings
            self._plans.append(make_plan(problem, workload, self.device))
        return self._plans[-1]

    def _baseline_process(self, built: Built, plans: list[WorkloadPlan]) -> SolutionProcess:
        if self._baseline is None or (self._baseline.built, self._baseline.plans) != (built, plans):
            if self._baseline:
                self._baseline.stop()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # frees the last problem's memory for the new processes
            limits = replace(self.limits, seconds=max(self.limits.seconds, TRUSTED_SECONDS))
            self._baseline = SolutionProcess(built, plans, self._fork_server, limits)
        return self._baseline

    def _lock(self, exclusive: bool) -> AbstractContextManager[None]:
        if self.device.type != "cuda":
            return nullcontext()
        return device_lock(f"gpu-{torch.cuda.get_device_properties(self.device).uuid}", exclusive)

    def _run_compiler(self, command: Sequence[str], folder: Path) -> tuple[int, str]:
        with self._fork_server.fork(
            functools.partial(_execute, command, folder), self.limits, writable=[folder]
        ) as sandbox:
            try:
                return sandbox.wait(), sandbox.log()
            except Rejection as rejection:
                return 1, f"{sandbox.log()}\n{Path(command[0]).name} was stopped: {rejection.reason}"

    def _verdict(self, problem: Problem, solution: str, workload: Workload, **fields: Any) -> Verdict:
        if why := self.check_sandbox():
            fields["notes"] = (
                *fields.get("notes", ()),
                f"no sandbox, since {why}: your files and network are open to it",
            )
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else _processor()
        return Verdict(
            problem=problem.name,
            solution=solution,
            workload=workload.record,
            hardware=hardware,
            libraries=dict(_libraries()),
            **fields,
        )


def _execute(command: Sequence[str], folder: Path, channel: int) -> None:
    os.chdir(folder)
    os.execvp(command[0], list(command))


def _fields(rejection: Rejection) -> dict[str, Any]:
    return {"status": rejection.status, "reason": rejection.reason, "correctness": rejection.correctness}


@functools.cache
def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


@functools.cache
def _libraries() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)} | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
    for name in ("triton", "nvidia-cutlass-dsl"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"warpsmith": VERSION}
