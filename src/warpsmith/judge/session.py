"""The `Judge` class, which builds and judges any number of solutions on one device."""

import functools
import logging
import os
import sys
import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Self, get_args

import torch
from pydantic import ValidationError

from warpsmith import jit, progress
from warpsmith.errors import ArgumentError, DeviceError, WarpsmithError
from warpsmith.judge import harness
from warpsmith.judge.accuracy import Rules
from warpsmith.judge.isolation import ForkServer, Limits, SandboxPolicy, device_lock, hide_memory, linux
from warpsmith.judge.plan import WorkloadPlan, make_plan
from warpsmith.judge.problem import Problem, Workload
from warpsmith.judge.profile import Profile, sanitizer
from warpsmith.judge.profile.launches import Sm, Trace
from warpsmith.judge.profile.program import Program
from warpsmith.judge.profile.sheet import device_sheet, hardware_name
from warpsmith.judge.profile.tracer import TracerMain
from warpsmith.judge.reference import fresh_inputs, row_major
from warpsmith.judge.solution import BuildError, Built, Solution, build, reference_solution
from warpsmith.judge.solution.schema import Defines
from warpsmith.judge.solution_process import TRUSTED_SECONDS, SolutionProcess, cache_folder
from warpsmith.judge.timing import BaselineFailure, Sides
from warpsmith.judge.trial import Trial
from warpsmith.judge.verdict import Rejection, Status, Verdict
from warpsmith.version import VERSION

_PLANS_KEPT = 4096
_SANITIZED = 4  # workloads, since a kernel runs up to a hundred times as slowly there

_logger = logging.getLogger(__name__)


class Judge:
    """A judge for one device. One thread at a time may use the device, while other threads call `build`."""

    def __init__(
        self,
        device: str | torch.device | None = None,
        limits: Limits | None = None,
        *,
        rules: Rules = "warpsmith",
        sandbox: SandboxPolicy = "required",
    ) -> None:
        """With the rules "sol-execbench", a solution is checked as NVIDIA's harness checks it, and no further."""
        if sys.platform != "linux":
            raise DeviceError(f"the judge needs Linux, and this is {sys.platform}")
        if rules not in get_args(Rules):
            raise ArgumentError(f"rules is {rules!r}; it should be 'warpsmith' or 'sol-execbench'")
        self.device = jit.resolve_device(device)
        self.limits, self.rules = limits or Limits(), rules
        hide_memory()
        gpu = self.device.type == "cuda"
        modules = [harness.__name__, *(["warpsmith.jit.nvidia"] if gpu else [])]
        self._fork_server = ForkServer(modules, sandbox, gpu=gpu)
        self._plans: deque[WorkloadPlan] = deque(maxlen=_PLANS_KEPT)
        # The baseline's, the control's and the null kernel's, kept for the next solution of the same problem.
        self._kept: tuple[SolutionProcess, ...] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop_kept()
        self._fork_server.close()

    def check_sandbox(self) -> str | None:
        """Returns why solutions run unconfined, or None if they are confined. Raises `DeviceError` if none may run."""
        return self._fork_server.confinement.why_none

    def build(self, solution: Solution, problem: Problem, defines: Defines | None = None) -> Built:
        """Compile under the same limits as a solution runs, without the device. Raises `BuildError`."""
        return build(solution, problem, self.device, run=self._run, defines=defines)

    def check(self, problem: Problem, solution: Solution | Built) -> list[Verdict]:
        """Returns a verdict for each workload, from every check but without a timing."""
        return list(self.verdicts(problem, solution, timed=False))

    def judge(
        self, problem: Problem, solution: Solution | Built, baseline: Solution | Built | None = None
    ) -> list[Verdict]:
        """Returns a verdict for each workload. A failing solution raises nothing, but a failing `baseline` does."""
        return list(self.verdicts(problem, solution, baseline))

    def verdicts(
        self,
        problem: Problem,
        solution: Solution | Built,
        baseline: Solution | Built | None = None,
        *,
        timed: bool = True,
        trusted: bool = False,
    ) -> Generator[Verdict, None, None]:
        """Yields each workload's verdict as soon as it is known.

        If `trusted`, the solution and the baseline may time themselves on a GPU, and need no recording.
        """
        name = solution.solution.name if isinstance(solution, Built) else solution.name
        problem = problem.as_published() if self.rules == "sol-execbench" else problem
        try:
            built = self._built(solution, problem, trusted)
        except BuildError as error:
            fields = {"status": Status.COMPILE_ERROR, "reason": "it does not build", "log": str(error)}
            yield from (self._verdict(problem, name, workload, **fields) for workload in problem.workloads)
            return
        candidate = self._process(built, problem, self.limits)
        sides = self._sides(candidate, problem, baseline, trusted) if timed else None
        try:
            for workload in problem.workloads:
                with torch.cuda.device(self.device) if self.device.type == "cuda" else linux.keeping_freed_memory():
                    fields = self._try(problem, workload, candidate, sides, against_reference=baseline is None)
                yield self._verdict(problem, name, workload, **fields)
        finally:
            for process in (candidate, *(sides.players if sides else ())):
                process.stop()

    def sheet(self) -> str:
        """The facts about the device that the author of a kernel needs."""
        with self._lock(True):
            return device_sheet(self.device)

    def profile(self, problem: Problem, solution: Solution | Built) -> list[Profile]:
        """Judge a solution against the reference, and say for each workload where its time goes."""
        return list(self.profiles(problem, solution))

    def profiles(self, problem: Problem, solution: Solution | Built) -> Iterator[Profile]:
        sm = Sm.of(self.device) if self.device.type == "cuda" else None
        with suppress(BuildError):  # the verdicts report it
            solution = self._built(solution, problem, trusted=False)
        for workload, verdict in zip(problem.workloads, self.verdicts(problem, solution), strict=True):
            if verdict.passed and isinstance(solution, Built):
                yield Profile(verdict, self._trace(problem, solution, workload), sm)
            else:
                yield Profile(verdict, Trace(), sm)

    def sanitize(self, problem: Problem, solution: Solution | Built) -> Verdict | None:
        """Run the smallest workloads under compute-sanitizer. Returns None on the CPU, or where it cannot run.

        Raises `BuildError` if the solution does not build.
        """
        if self.device.type != "cuda":
            return None
        built = self._built(solution, problem, trusted=False)
        smallest = sorted(problem.workloads, key=lambda workload: sum(problem.declared_bytes(workload, self.device)))
        try:
            with self._saved(problem, built, smallest[:_SANITIZED]) as (folder, writable), self._lock(False):
                log = self._run(sanitizer.command(folder), folder, writable)[1]
            fault = sanitizer.fault_in(log)
        except (DeviceError, Rejection) as error:
            _logger.warning("compute-sanitizer did not check %s: %r", built.solution.name, str(error))
            return None
        status, reason = (Status.RUNTIME_ERROR, f"compute-sanitizer: {fault}") if fault else (Status.PASSED, "")
        return self._verdict(problem, built.solution.name, smallest[0], status=status, reason=reason, log=log)

    def _trace(self, problem: Problem, built: Built, workload: Workload) -> Trace:
        with (
            self._saved(problem, built, [workload]) as (folder, writable),
            self._lock(True),
            self._fork_server.fork(TracerMain(folder), self.limits, writable=writable) as sandbox,
        ):
            try:
                return Trace.model_validate(sandbox.ask(None).fields)
            except (Rejection, ValidationError) as error:
                cause = sandbox.log().strip().rpartition("\n")[2] or str(error)
                return Trace(notes=[f"The call could not be traced: {cause[:400]}"])

    @contextmanager
    def _saved(
        self, problem: Problem, built: Built, workloads: Sequence[Workload]
    ) -> Iterator[tuple[Path, list[Path]]]:
        """Yields a folder that holds a `Program`, and all the folders that it may write."""
        plans = [self._plan(problem, workload) for workload in workloads]
        calls = [(row_major(fresh_inputs(problem, plan.workload, self.device)), plan.layout.outputs) for plan in plans]
        with tempfile.TemporaryDirectory(prefix="warpsmith-program-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            cache = cache_folder(built) or folder
            Program(problem, built, self.device, cache, calls).save(folder)
            yield folder, [folder, cache]

    def _try(
        self,
        problem: Problem,
        workload: Workload,
        candidate: SolutionProcess,
        sides: Sides | None,
        against_reference: bool,
    ) -> dict[str, Any]:
        """Run a trial, and return the fields of its verdict. A process that fails is replaced for the next workload."""
        assert candidate.built is not None
        try:
            plan = self._plan(problem, workload)
        except Rejection as rejection:
            return _fields(rejection)
        trial = Trial(plan, candidate, self._lock)
        try:
            candidate.start()
            if sides and self.device.type == "cuda":
                sides.start_on_gpu()
            performance = trial.run(self._unlisted_plan(problem, workload), sides)
            fields = {"status": Status.PASSED, "correctness": trial.errors, "performance": performance}
        except Rejection as rejection:
            candidate.stop()
            fields = _fields(rejection)
        except BaselineFailure as failure:
            assert sides is not None
            assert sides.baseline.built is not None
            log = sides.baseline.take_log()
            self._stop_kept()
            if not against_reference:
                raise WarpsmithError(f"the baseline {sides.baseline.built.solution.name} fails. {failure}") from None
            reason = f"the reference fails in a process of its own. {failure}"
            return {"status": Status.INVALID_REFERENCE, "reason": reason, "log": log}
        except BaseException as error:
            candidate.stop()
            self._stop_kept()
            if not isinstance(error, torch.OutOfMemoryError):
                raise
            fields = {"status": Status.RUNTIME_ERROR, "reason": "the GPU had too little memory left for the judge"}
        for process in self._kept:
            process.take_log()
        log = "\n".join(filter(None, (candidate.built.log, candidate.take_log())))
        return fields | {"notes": tuple(trial.notes), "log": log}

    def _built(self, solution: Solution | Built, problem: Problem, trusted: bool) -> Built:
        if not isinstance(solution, Built):
            with nullcontext() if solution.is_python else progress.task(f"Building {solution.name}"):
                solution = self.build(solution, problem)
        return replace(solution, trusted=True) if trusted or problem.trusts_solutions else solution

    def _plan(self, problem: Problem, workload: Workload) -> WorkloadPlan:
        for plan in self._plans:
            if (plan.workload, plan.rules) == (workload, self.rules) and plan.problem == problem:
                return plan
        with self._lock(False):
            self._plans.append(make_plan(problem, workload, self.device, self.rules))
        return self._plans[-1]

    def _unlisted_plan(self, problem: Problem, workload: Workload) -> WorkloadPlan | None:
        """The plan of a size near the workload's, if there is one at which the problem's own code works."""
        if self.rules == "warpsmith" and (near := problem.at_unlisted_size(workload)):
            with suppress(Rejection, WarpsmithError):
                return self._plan(near, near.workloads[0])
        return None

    def _sides(
        self, candidate: SolutionProcess, problem: Problem, baseline: Solution | Built | None, trusted: bool
    ) -> Sides:
        try:
            built = self._built(baseline or reference_solution(problem), problem, trusted or not baseline)
        except BuildError as error:
            raise BuildError(f"the baseline does not build: {error}") from None
        limits = replace(self.limits, seconds=max(self.limits.seconds, TRUSTED_SECONDS))
        if not self._kept or (self._kept[0].built, self._kept[0].problem) != (built, problem):
            self._stop_kept()
            if self.device.type == "cuda":
                torch.cuda.empty_cache()  # frees the last problem's memory for the new processes
            self._kept = tuple(self._process(code, problem, limits) for code in (built, built, None))
        players = tuple(self._process(None, problem, each) for each in (self.limits, limits, limits))
        baselines, control, null = self._kept
        return Sides(candidate, baselines, control, null, players)

    def _process(self, built: Built | None, problem: Problem, limits: Limits) -> SolutionProcess:
        return SolutionProcess(built, problem, self.device, self._fork_server, limits)

    def _stop_kept(self) -> None:
        for process in self._kept:
            process.stop()

    def _lock(self, exclusive: bool) -> AbstractContextManager[None]:
        if self.device.type != "cuda":
            return nullcontext()
        return device_lock(f"gpu-{torch.cuda.get_device_properties(self.device).uuid}", exclusive)

    def _run(self, command: Sequence[str], folder: Path, writable: Sequence[Path] = ()) -> tuple[int, str]:
        """Run a command in a sandbox, where it may write its folder and `writable`."""
        with self._fork_server.fork(
            functools.partial(_execute, command, folder), self.limits, writable=writable or [folder]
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
        return Verdict(
            problem=problem.name,
            solution=solution,
            workload=workload.record,
            hardware=hardware_name(self.device),
            libraries=dict(_libraries()),
            **fields,
        )


def _execute(command: Sequence[str], folder: Path, channel: int) -> None:
    os.chdir(folder)
    os.execvp(command[0], list(command))


def _fields(rejection: Rejection) -> dict[str, Any]:
    return {"status": rejection.status, "reason": rejection.reason, "correctness": rejection.correctness}


@functools.cache
def _libraries() -> dict[str, str]:
    versions = {"torch": str(torch.__version__)} | ({"cuda": torch.version.cuda} if torch.version.cuda else {})
    for name in ("triton", "nvidia-cutlass-dsl"):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions | {"warpsmith": VERSION}
