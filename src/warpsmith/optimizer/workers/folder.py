"""An agent's task folder: what it is given, and what it leaves."""

import shutil
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge import load_problem, read_solution
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS
from warpsmith.judge.solution import Solution
from warpsmith.judge.solution.schema import UNIT_SUFFIXES, SourceFile, write_files
from warpsmith.optimizer.task import Task
from warpsmith.optimizer.workers import brief
from warpsmith.optimizer.workers.brief import Need, Section
from warpsmith.optimizer.workers.languages import language_for
from warpsmith.optimizer.workers.redaction import redact

_PROTOCOL = """\
Leave your kernel in this folder as `solution{suffix}`, or as a `solution.json` if it needs several files or compiler \
flags. Its first line should be a comment that says what you changed. It is judged when you exit, or when your \
{minutes:.3g} minutes are over.

To have it built, checked and timed sooner, run this here. It works even if you cannot see the GPU, and waits its turn.

    warpsmith judge {problem} solution{suffix}

You may do so {judgings} times. Every kernel that is judged is kept, so a later, slower one loses nothing."""


def write_task(task: Task, folder: Path, minutes: float, judgings: int) -> None:
    problem = load_problem(task.problem)
    if problem.path.is_dir():
        (copy := folder / "problem").mkdir()
        for name in (DEFINITION, WORKLOADS):
            given = task.problem.is_file() and task.problem.suffix == Path(name).suffix
            shutil.copyfile(task.problem if given else problem.path / name, copy / name)
    else:
        shutil.copyfile(problem.path, copy := folder / "problem.py")

    sections, attempts = brief.sections(task, problem), brief.attempts(task)
    for role, solution in brief.kernels(task).items():
        title = "The best so far" if role == "best" else "A kernel to combine with it"
        said = brief.verdict(attempts[role].outcome) if role in attempts else "It has not been judged yet."
        sections.append(Section(title, f"`{_write_kernel(solution, folder, role)}`. {said}", Need.KERNEL))
    sections.append(Section("Documentation", "\n".join(f"- `{path.absolute()}`" for path in task.docs), Need.HELPFUL))
    protocol = _PROTOCOL.format(suffix=language_for(task).suffix, minutes=minutes, problem=copy.name, judgings=judgings)
    sections.append(Section("What to do", protocol, Need.ESSENTIAL))
    (folder / "TASK.md").write_text(f"# {task.name}\n\n{''.join(map(str, sections))}", encoding="utf-8")


def left_solution(folder: Path) -> Solution | None:
    """A solution.json, which may list the others, or else the newest. No link is followed out of the folder."""
    paths = [folder / f"solution{suffix}" for suffix in (".json", ".py", *UNIT_SUFFIXES)]
    files = [path for path in paths if path.is_file()]
    if not files:
        return None
    chosen = max(files, key=lambda path: (path.suffix == ".json", path.stat().st_mtime_ns))
    if not chosen.resolve().is_relative_to(folder):
        raise FileError(f"{chosen} is a link out of the task's folder; it should be a file")
    return read_redacted(chosen)


def read_redacted(path: Path) -> Solution:
    solution = read_solution(path)
    sources = tuple(SourceFile(path=name, content=redact(content)) for name, content in solution.files.items())
    return Solution.model_validate_json(redact(solution.model_copy(update={"sources": sources}).to_json()))


def _write_kernel(solution: Solution, folder: Path, role: str) -> str:
    """As one file where that says everything, and otherwise as a folder."""
    if len(solution.sources) == 1 and solution.spec.compile_options is None:
        name = role + Path(solution.entry_file).suffix
        write_files({name: solution.sources[0].content}, folder)
        return name
    listed = solution.model_dump_json(indent=2, exclude_none=True, exclude={"sources": {"__all__": {"content"}}})
    write_files(solution.files | {"solution.json": listed}, folder / role)
    return f"{role}/"
