"""The kinds of change that the planner can ask for, and the prompt with which a model words a better one."""

from dataclasses import dataclass

from warpsmith.optimizer.task import Task

_SOURCE_CHARACTERS = 8_000
_RECENT_ATTEMPTS = 10


@dataclass(frozen=True)
class Direction:
    """A kind of change that the planner can tell a worker to try."""

    name: str
    text: str
    units: tuple[str, ...] = ()  # it helps most where one of these binds
    languages: tuple[str, ...] = ("cuda", "cute", "triton", "cpp")


FIRST = Direction("first kernel", "Nothing has passed yet. Write a plain kernel that is right, then make it fast.")
TUNE = Direction("tune", "Keep the kernel, and search over its knobs.")
JOIN = Direction("join", "Use each kernel at the sizes where it is fastest.")
COMBINE = Direction("combine", "Two good attempts differ. Find what makes each one fast, and write a kernel with both.")
DIRECTIONS = (
    Direction(
        "vectorise",
        "Move data in the widest aligned pieces, with neighbouring lanes on neighbouring addresses, "
        "and do the arithmetic on packed values.",
        ("memory", "vector", "special"),
    ),
    Direction(
        "tile",
        "Change the tiling: how much one block or thread owns, and in what order, "
        "so that a value is fetched once and every processor has work.",
        ("matrix", "vector"),
    ),
    Direction(
        "fuse",
        "Merge passes and launches, so that each input is read once and no intermediate value reaches memory.",
        ("memory",),
    ),
    Direction(
        "pipeline",
        "Overlap loading with arithmetic: fetch the next tiles while this one is used, and keep more loads in flight.",
        ("memory", "matrix"),
    ),
    Direction(
        "ptx",
        "Use inline PTX for what the compiler will not emit: mma or wgmma, ldmatrix, asynchronous copies, "
        "cache hints, approximate special functions.",
        ("matrix", "special"),
        ("cuda",),
    ),
    COMBINE,
)


def planner_prompt(task: Task, reference: str) -> str:
    """The prompt that asks the planner's model to improve on the rule-based direction in `task`."""
    best = task.best.proposal.solution if task.best else None
    recent = task.history[-_RECENT_ATTEMPTS:]
    sections = {
        "The rules": task.body,
        f"The problem, {task.name}, on {task.device}": reference,
        "The best kernel so far": best and task.best and f"{task.best.outcome}\n{best.files[best.entry_file]}",
        "The latest attempts": "\n".join(f"{one.direction}; {one.proposal.note}; {one.outcome}" for one in recent),
        "What paid on other problems": "\n".join(map(str, task.lessons[:_RECENT_ATTEMPTS])),
        "What a simple rule would say": task.direction,
    }
    request = (
        f"You direct engineers who make kernels faster. One is about to work on this problem in {task.language}. "
        "In at most five sentences, tell them the one change most likely to pay, and why. Write no code."
    )
    return "\n\n".join([request, *(f"# {k}\n\n{v[:_SOURCE_CHARACTERS]}" for k, v in sections.items() if v)])
