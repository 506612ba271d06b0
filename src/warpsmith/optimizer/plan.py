"""A plan file, with everything that it names read and checked."""

import glob
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from pydantic import ValidationError

from warpsmith.errors import ArgumentError, FileError
from warpsmith.jit import resolve_device
from warpsmith.judge.isolation import SandboxPolicy
from warpsmith.optimizer.archive import read_lessons
from warpsmith.optimizer.autotune.cases import Model
from warpsmith.optimizer.autotune.discover import CaseDiscovery
from warpsmith.optimizer.autotune.models import cases_of
from warpsmith.optimizer.front_matter import FrontMatter
from warpsmith.optimizer.settings import Settings, WorkerSettings
from warpsmith.optimizer.target import Target, is_problem, read_target
from warpsmith.optimizer.task import Lesson, Task, Worker
from warpsmith.validation import requirement


@dataclass(frozen=True)
class Plan:
    path: Path
    settings: Settings
    body: str
    device: str
    targets: dict[str, Target]
    docs: tuple[Path, ...]
    lessons: tuple[Lesson, ...] = ()  # from earlier jobs
    inputs: Path | None = None  # the example inputs of the model that the problems come from
    inherits_untrusted: bool = False  # whether its job already holds kernels that a model or an agent wrote

    @property
    def sandbox(self) -> SandboxPolicy:
        """The sandbox policy. A search may run unconfined, since it only tunes kernels that are already trusted."""
        if self.settings.sandbox == "none":
            return "none"
        untrusted = self.inherits_untrusted or any(worker.kind != "search" for worker in self.settings.workers)
        return "required" if untrusted else "preferred"

    @property
    def workers(self) -> dict[str, WorkerSettings]:
        """The workers' settings, by their labels in the ledger."""
        seen: Counter[str] = Counter()
        labelled = {}
        for worker in self.settings.workers:
            label = "-".join(filter(None, (worker.kind, worker.language)))
            seen[label] += 1
            labelled[label if seen[label] == 1 else f"{label}-{seen[label]}"] = worker
        return labelled

    def targets_for(self, settings: WorkerSettings, worker: Worker) -> list[Target]:
        offered = (target for target in self.targets.values() if target.is_for(settings.kind))
        return [target for target in offered if worker.accepts(self.bare_task(target, settings))]

    def why_no_targets(self, settings: WorkerSettings) -> str:
        """The message for a worker that can work on no problem."""
        return f"can work on none of the problems on {self.device}" + f" in {settings.language}" * bool(
            settings.language
        )

    def bare_task(self, target: Target, worker: WorkerSettings) -> Task:
        return Task(
            name=target.name,
            problem=target.path,
            device=self.device,
            language=worker.language,
            body=self.body,
            docs=self.docs,
            forbid_libraries=not target.libraries,
            starts=target.starts,
            well_tuned=bool(target.choices),
            admits=target.admits,
        )


def read_plan(path: Path) -> Plan:
    matter = FrontMatter(path)
    settings = matter.settings()
    if not (settings.budget.minutes or settings.budget.attempts):
        raise matter.error(("budget",), "should have minutes, attempts or both")
    if not (settings.problems or settings.tune):
        raise matter.error(("problems",), "is missing")
    if settings.tune and settings.cluster:
        raise matter.error(("tune",), "measures this machine's GPU, so it cannot go with a cluster")
    if settings.tune and not any(worker.kind == "search" and not worker.language for worker in settings.workers):
        raise matter.error(("workers",), "should have a {kind: search} with no language, which is what tunes")
    device = _device(matter, settings)
    docs = tuple(path.absolute().parent / _portable(written) for written in settings.docs)
    for index, folder in enumerate(docs):
        if not os.path.exists(folder):  # noqa: PTH110 (never raises)
            raise matter.error(("docs", index), f"is {settings.docs[index]!r}, and {folder} does not exist")
    targets = _targets(matter, settings, device) | _tuning_targets(matter, settings, device)
    if stray := next((name for name in settings.shares if name not in targets), None):
        raise matter.error(("shares", stray), "is not one of the plan's problems; remove its share too")
    inputs = path.absolute().parent / _portable(settings.inputs) if settings.inputs else None
    if inputs and not os.path.isfile(inputs):  # noqa: PTH113 (never raises)
        raise matter.error(("inputs",), f"is {settings.inputs!r}, and {inputs} is not a file")
    return Plan(path.absolute(), settings, matter.body, device, targets, docs, _lessons(matter, settings), inputs)


def _lessons(matter: FrontMatter, settings: Settings) -> tuple[Lesson, ...]:
    lessons: list[Lesson] = []
    for index, written in enumerate(settings.lessons):
        try:
            lessons += read_lessons(matter.path.absolute().parent / _portable(written))
        except FileError as error:
            raise matter.error(("lessons", index), f"cannot be used: {error}") from None
    return tuple(lessons)


def _device(matter: FrontMatter, settings: Settings) -> str:
    device = settings.device or ("cuda" if settings.cluster or torch.cuda.is_available() else "cpu")
    if settings.cluster and ":" in device:
        raise matter.error(("device",), f"is {device!r}; with a cluster it should be cuda or cpu")
    if not settings.cluster:
        try:
            resolve_device(device)
        except ArgumentError as error:
            raise matter.error(("device",), str(error).removeprefix("device ")) from None
    return device


def _targets(matter: FrontMatter, settings: Settings, device: str) -> dict[str, Target]:
    folder = matter.path.absolute().parent
    targets: dict[str, Target] = {}
    for index, written in enumerate(settings.problems):
        pattern = _portable(written)
        if os.path.exists(folder / pattern):  # noqa: PTH110 (never raises)
            paths = [folder / pattern]
        else:
            matches = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207 (it may be absolute)
            paths = [folder / match for match in sorted(matches) if is_problem(folder / match)]
        if not paths:
            raise matter.error(("problems", index), f"is {written!r}, which matches no problem from {folder}")
        for path in paths:
            try:
                target = read_target(path.resolve(), device, settings.libraries == "allowed")
            except FileError as error:
                raise matter.error(("problems", index), f"cannot be used: {error}") from None
            if (other := targets.setdefault(target.name, target)).path != target.path:
                raise matter.error(("problems", index), f"gives {target.path} the name of {other.path}; rename one")
    return targets


def _tuning_targets(matter: FrontMatter, settings: Settings, device: str) -> dict[str, Target]:
    if not settings.tune:
        return {}
    discovery = CaseDiscovery(device)
    for index, subject in enumerate(settings.tune):
        try:
            if isinstance(subject, Model):
                beside = matter.path.absolute().parent / _portable(subject.model)
                source = beside if os.path.exists(beside) else subject.model  # noqa: PTH110 (never raises)
                discovery.add(cases_of(subject, source, discovery.gpu))
            else:
                discovery.add([subject])
        except (ArgumentError, FileError) as error:
            raise matter.error(("tune", index), f"cannot be used: {error}") from None
        except ValidationError as error:
            raise matter.error(
                ("tune", index), f"has a layer that cannot be tuned: {requirement(error.errors()[0])}"
            ) from None
    if not (targets := discovery.targets()):
        raise matter.error(("tune",), "runs no kernel that has tiles to choose on this GPU")
    return targets


def _portable(written: str) -> str:
    return os.path.expanduser(written.replace("\\", "/"))  # noqa: PTH111 (never raises)
