"""The prompt for a model or an agent: the task as Markdown sections, which can be dropped to fit a context."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum

from warpsmith.errors import FileError
from warpsmith.judge.problem import ExecBenchProblem, Problem
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.task import Attempt, Outcome, Proposal, Task
from warpsmith.optimizer.workers.knobs import with_defaults
from warpsmith.optimizer.workers.languages import language_for, language_of

_LOG_CHARACTERS = 3000
_ATTEMPTS_LISTED = 12
_WORKLOADS_LISTED = 16

_JUDGING = """\
A judge builds your kernel, checks every call against the reference on new inputs, and times it. It must pass every \
workload. The score is the geometric mean of its speed-ups. Remembered results, changed inputs and tricks with the \
clock are caught, and score nothing."""


class Priority(IntEnum):
    """The priority of a section. The lowest is dropped first."""

    BACKGROUND = 0
    HELPFUL = 1
    GUIDE = 2
    KERNEL = 3
    FEEDBACK = 4
    ESSENTIAL = 5


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    priority: Priority

    def __str__(self) -> str:
        return f"## {self.title}\n\n{self.text}\n\n" if self.text.strip() else ""


def fit(sections: Sequence[Section], characters: int) -> list[Section]:
    """Returns the sections that fit, in their order. Essential ones are kept even if they alone are too long."""
    kept = []
    for section in sorted(sections, key=lambda section: -section.priority):
        if section.priority is Priority.ESSENTIAL or len(str(section)) <= characters:
            kept.append(section)
            characters -= len(str(section))
    return [section for section in sections if section in kept]


def sections(task: Task, problem: Problem) -> list[Section]:
    """The sections for both models and agents. The constant ones come first, for servers that cache a prefix."""
    language = language_for(task)
    hardware = next((attempt.outcome.hardware for attempt in task.history if attempt.outcome.hardware), task.device)
    goal = f"Write the fastest correct kernel for `{task.name}`, in {language.title}, on {hardware}. {_JUDGING}"
    if task.forbid_libraries:
        goal += " Library calls are forbidden: no cuBLAS, cuDNN, BLAS or PyTorch operator may do the work."
    example = language.example.read_text(encoding="utf-8")
    has_model = any(language_of(solution) is language for solution in kernels(task).values())
    return [
        Section("Goal", goal, Priority.ESSENTIAL),
        Section("The plan's rules", task.body, Priority.ESSENTIAL),
        Section(f"Writing {language.title}", language.guide, Priority.GUIDE),
        Section("An example: RMS norm", fenced(example), Priority.BACKGROUND if has_model else Priority.KERNEL),
        Section("The problem", _describe(problem), Priority.ESSENTIAL),
        Section("Lessons from other problems", "\n".join(f"- {lesson}" for lesson in task.lessons), Priority.HELPFUL),
        Section("Earlier attempts", "\n".join(map(_line, task.history[-_ATTEMPTS_LISTED:])), Priority.HELPFUL),
        Section("Direction", task.direction, Priority.ESSENTIAL),
    ]


def kernels(task: Task) -> dict[str, Solution]:
    """The kernels to build on: "best", which is a starting kernel until one passes, and perhaps a "partner"."""
    found = {role: judged(attempt.proposal) for role, attempt in attempts(task).items()}
    starts = sorted(task.starts, key=lambda start: language_of(start) is not language_for(task))
    return ({"best": starts[0]} if starts else {}) | found


def attempts(task: Task) -> dict[str, Attempt]:
    return {role: attempt for role, attempt in (("best", task.best), ("partner", task.partner)) if attempt}


def judged(proposal: Proposal) -> Solution:
    with suppress(FileError):  # a knob that is wrongly declared was never turned
        return with_defaults(proposal.solution, proposal.defines)
    return proposal.solution


def verdict(outcome: Outcome) -> str:
    """Describe an outcome with its log, which has the compiler's errors or its count of registers and spills."""
    log = outcome.log.strip()
    if len(log) > _LOG_CHARACTERS:  # a compiler says most at the start, and a traceback at the end
        log = f"{log[: _LOG_CHARACTERS * 2 // 3]}\n[...]\n{log[-_LOG_CHARACTERS // 3 :]}"
    lines = [str(outcome)[:_LOG_CHARACTERS], *map(_workload_line, outcome.traces[:_WORKLOADS_LISTED]), *outcome.notes]
    return "\n".join([*lines, fenced(log)] if log else lines)


def listing(solution: Solution) -> str:
    if len(solution.sources) == 1:
        return fenced(solution.sources[0].content)
    return "\n".join(f"`{path}`:\n{fenced(content)}" for path, content in solution.files.items())


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def _line(attempt: Attempt) -> str:
    return f"- {attempt.proposal.note or attempt.direction}: {' '.join(str(attempt.outcome).split())[:200]}"


def _workload_line(trace: dict[str, object]) -> str:
    match trace:
        case {"workload": {"axes": dict(axes)}, "evaluation": dict(evaluation)}:
            result = str(evaluation["status"])
            if measured := evaluation["performance"]:
                result = f"{measured['latency_ms'] * 1e3:.2f} µs, {measured['speedup_factor']:.2f}× the baseline"
                if fraction := evaluation["warpsmith"]["sol_fraction"]:
                    result += f", {fraction:.1%} of the limit set by {evaluation['warpsmith']['sol_bound']}"
            return f"- {_settings(axes)}: {result}"
    return ""


def _describe(problem: Problem) -> str:
    lines = ["The reference:", fenced(problem.source), ""]
    if isinstance(problem, ExecBenchProblem):
        for role, specs in (("Input", problem.definition.inputs), ("Output", problem.definition.outputs)):
            for name, spec in specs.items():
                shape = "scalar" if spec.shape is None else f"[{', '.join(map(str, spec.shape))}]"
                lines.append(f"- {role} `{name}`: {spec.dtype} {shape}")
    else:
        lines.append(f"The inputs are {', '.join(problem.input_names)}: the arguments of `forward`, then the weights.")
    lines.append(f"\nWorkloads ({len(problem.workloads)}):")
    for workload in problem.workloads[:_WORKLOADS_LISTED]:
        axes = problem.resolved[workload.uuid].axes if isinstance(problem, ExecBenchProblem) else workload.axes
        bound = workload.tolerance
        lines.append(f"- {_settings(axes)}; error within {bound.max_atol:g} + {bound.max_rtol:g} × |expected|")
    return "\n".join(lines)


def _settings(axes: dict[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in axes.items())
