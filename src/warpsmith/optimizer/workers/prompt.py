"""The prompt for a model or an agent: the task as Markdown sections, which can be dropped to fit a context."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from warpsmith.judge.problem import ExecBenchProblem, Problem
from warpsmith.judge.solution import Solution
from warpsmith.optimizer.archive import as_judged
from warpsmith.optimizer.task import Attempt, Outcome, Task, is_search
from warpsmith.optimizer.workers.languages import language_for, language_of

_LOG_CHARACTERS = 3000
_ATTEMPTS_LISTED = 12
_WORKLOADS_LISTED = 16

_JUDGING = """\
A judge builds your kernel, checks every call against the reference on new inputs, and times it. It must pass every \
workload. It is also checked on much larger values, and on sizes that no workload lists, which it may refuse by \
throwing an exception. The score is the geometric mean of its speed-ups, and it takes the lead only by beating the \
leader when the two are timed side by side. Remembered results, changed inputs, writes outside a buffer and tricks \
with the clock are caught, and score nothing."""

_CONSTANTS = """\
These inputs are the same from call to call: {names}. To repack them once, define `prepare` beside `run`. It takes \
just these inputs, keeps its results in globals, is not timed, and runs again whenever they change."""

TITLES = {"best": "The best so far", "parent": "The kernel to start from", "partner": "A kernel to combine with it"}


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
    if task.share:
        goal += f" This problem takes {task.share:.0%} of a model's time."
    example = language.example.read_text(encoding="utf-8")
    has_model = any(language_of(solution) is language for solution, _ in kernels(task).values())
    return [
        Section("Goal", goal, Priority.ESSENTIAL),
        Section("The plan's rules", task.body, Priority.ESSENTIAL),
        Section(f"Writing {language.title}", language.guide, Priority.GUIDE),
        Section("An example: RMS norm", fenced(example), Priority.BACKGROUND if has_model else Priority.KERNEL),
        Section("The problem", _describe(problem), Priority.ESSENTIAL),
        Section("The device", task.sheet and fenced(task.sheet), Priority.GUIDE),
        Section("The baseline's time", _baseline(task), Priority.FEEDBACK),
        Section("Notes from earlier turns", "\n\n".join(map(fenced, task.notes)), Priority.GUIDE),
        Section("Earlier attempts", "\n".join(map(_entry, _worth_listing(task.history))), Priority.HELPFUL),
        Section("Direction", task.direction, Priority.ESSENTIAL),
    ]


def kernels(task: Task) -> dict[str, tuple[Solution, str]]:
    """The kernels to build on and their verdicts, by role. Until one passes, the "best" is a starting kernel."""
    attempts = {"best": task.best, "parent": task.parent, "partner": task.partner}
    found = {role: (as_judged(one.proposal), verdict(one.outcome)) for role, one in attempts.items() if one}
    starts = sorted(task.starts, key=lambda start: language_of(start) is not language_for(task))
    return ({"best": (starts[0], "It has not been judged yet.")} if starts else {}) | found


def verdict(outcome: Outcome) -> str:
    """Describe an outcome with its log, which has the compiler's errors or its count of registers and spills."""
    log = outcome.log.strip()
    if len(log) > _LOG_CHARACTERS:  # a compiler says most at the start, and a traceback at the end
        log = f"{log[: _LOG_CHARACTERS * 2 // 3]}\n[...]\n{log[-_LOG_CHARACTERS // 3 :]}"
    workloads = (f"- {result}" for result in outcome.workloads[:_WORKLOADS_LISTED])
    lines = list(filter(None, [str(outcome)[:_LOG_CHARACTERS], outcome.standing, *workloads, *outcome.notes]))
    return "\n".join([*lines, fenced(log)] if log else lines)


def listing(solution: Solution) -> str:
    if len(solution.sources) == 1:
        return fenced(solution.sources[0].content)
    return "\n".join(f"`{path}`:\n{fenced(content)}" for path, content in solution.files.items())


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`{3,}", text))])
    return f"{fence}\n{text.rstrip()}\n{fence}"


def _baseline(task: Task) -> str:
    timed = [result for result in task.baseline if result.baseline_seconds][:_WORKLOADS_LISTED]
    lines = []
    for result in timed:
        lines.append(f"- {result.name}: {(result.baseline_seconds or 0) * 1e6:.2f} µs")
        if result.fraction and result.seconds:
            lines[-1] += f"; the limit set by {result.binding_unit} is {result.fraction * result.seconds * 1e6:.2f} µs"
    return "\n".join(lines)


def _worth_listing(history: Sequence[Attempt]) -> list[Attempt]:
    """The latest attempts. Those that somebody wrote come before a search's, which would crowd them out."""
    chosen = sorted(history, key=lambda attempt: not is_search(attempt.worker))[-_ATTEMPTS_LISTED:]
    return sorted(chosen, key=lambda attempt: attempt.number)


def _entry(attempt: Attempt) -> str:
    outcome, origin = attempt.outcome, f", from {attempt.parent}" if attempt.parent else ""
    said = f"{attempt.proposal.note or attempt.direction}: {' '.join(str(outcome).split())[:200]}"
    workloads = outcome.workloads[:_WORKLOADS_LISTED] if len(outcome.workloads) > 1 else ()
    return "\n".join([f"- Attempt {attempt.number}{origin}. {said}", *(f"  - {result}" for result in workloads)])


def _describe(problem: Problem) -> str:
    lines = ["The reference:", fenced(problem.source), ""]
    if isinstance(problem, ExecBenchProblem):
        for role, specs in (("Input", problem.definition.inputs), ("Output", problem.definition.outputs)):
            for name, spec in specs.items():
                shape = "scalar" if spec.shape is None else f"[{', '.join(map(str, spec.shape))}]"
                lines.append(f"- {role} `{name}`: {spec.dtype} {shape}")
    else:
        lines.append(f"The inputs are {', '.join(problem.input_names)}: the arguments of `forward`, then the weights.")
    if constants := [f"`{problem.input_names[place]}`" for place in problem.constant_inputs]:
        lines += ["", _CONSTANTS.format(names=", ".join(constants))]
    lines.append(f"\nWorkloads ({len(problem.workloads)}):")
    for workload in problem.workloads[:_WORKLOADS_LISTED]:
        axes = problem.resolved[workload.uuid].axes if isinstance(problem, ExecBenchProblem) else workload.axes
        bound = workload.tolerance
        lines.append(
            f"- {_settings(axes) or workload.uuid}; error within {bound.max_atol:g} + {bound.max_rtol:g} × |expected|"
        )
    return "\n".join(lines)


def _settings(axes: dict[str, int]) -> str:
    return " ".join(f"{name}={value}" for name, value in axes.items())
