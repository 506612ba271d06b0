"""The folder in which an agent works: what the job writes there, and what it reads back."""

import itertools
import re
import shutil
from contextlib import suppress
from pathlib import Path

from warpsmith.errors import FileError
from warpsmith.judge import load_problem
from warpsmith.judge.problem.documents import read_text
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS
from warpsmith.judge.solution import Solution, read_solution
from warpsmith.judge.solution.schema import UNIT_SUFFIXES, SourceFile, write_files
from warpsmith.optimizer.archive import as_judged
from warpsmith.optimizer.task import Lesson, Proposal, Task
from warpsmith.optimizer.workers import prompt
from warpsmith.optimizer.workers.languages import language_for
from warpsmith.optimizer.workers.prompt import Priority, Section
from warpsmith.optimizer.workers.redaction import redact

_NOTES = "NOTES.md"

_LEAVE = f"""\
Leave your kernel in this folder as `solution{{suffix}}`, or as a `solution.json` if it needs several files or \
compiler flags. Its first line should be a comment that says what you changed. Declare each constant that you guessed \
as a knob: the job tries their values afterwards, at no cost to you.

Write in `{_NOTES}` what the next engineer on this problem should know, such as what you tried and why it failed.

"""


def new_folder(parent: Path, name: str) -> Path:
    parent.mkdir(parents=True, exist_ok=True)
    stem, numbers = _safe(name), itertools.count(1)
    while True:
        with suppress(FileExistsError):
            (folder := parent / f"{stem}-{next(numbers)}").mkdir()
            return folder


def write_task(task: Task, folder: Path, protocol: str) -> None:
    """`protocol` says how to have a kernel judged. It may name `{problem}` and `{suffix}`."""
    problem = load_problem(task.problem)
    if problem.path.is_dir():
        (copy := folder / "problem").mkdir()
        for name in (DEFINITION, WORKLOADS):
            given = task.problem.is_file() and task.problem.suffix == Path(name).suffix
            shutil.copyfile(task.problem if given else problem.path / name, copy / name)
    else:
        shutil.copyfile(problem.path, copy := folder / "problem.py")
    write_files({f"{name}.py": source for name, source in problem.modules.items()}, copy if copy.is_dir() else folder)

    sections = prompt.sections(task, problem)
    for role, (solution, said) in prompt.kernels(task).items():
        sections.append(
            Section(prompt.TITLES[role], f"`{_write_kernel(solution, folder, role)}`. {said}", Priority.KERNEL)
        )
    shown = {attempt.number for attempt in (task.best, task.parent, task.partner) if attempt}
    archive = [
        f"- `{_write_kernel(as_judged(one.proposal), folder, f'archive/attempt_{one.number}')}`: {one.proposal.note}. "
        f"{one.outcome}"
        for one in task.archive
        if one.number not in shown
    ]
    similar = [f"- {lesson}. See {_write_lesson(lesson, folder, n)}" for n, lesson in enumerate(task.lessons, 1)]
    what_to_do = (_LEAVE + protocol).format(suffix=language_for(task).suffix, problem=copy.name)
    sections += [
        Section("Other kernels that have passed", "\n".join(archive), Priority.HELPFUL),
        Section("What won on similar problems", "\n".join(similar), Priority.HELPFUL),
        Section("Documentation", "\n".join(f"- `{path.absolute()}`" for path in task.docs), Priority.HELPFUL),
        Section("What to do", what_to_do, Priority.ESSENTIAL),
    ]
    (folder / "TASK.md").write_text(f"# {task.name}\n\n{''.join(map(str, sections))}", encoding="utf-8")


def left_solution(folder: Path) -> Solution | None:
    """Read what the agent left: solution.json, or else the newest solution file.

    No link out of the folder is followed.
    """
    paths = [folder / f"solution{suffix}" for suffix in (".json", ".py", *UNIT_SUFFIXES)]
    files = [path for path in paths if path.is_file()]
    if not files:
        return None
    chosen = max(files, key=lambda path: (path.suffix == ".json", path.stat().st_mtime_ns))
    if not chosen.resolve().is_relative_to(folder):
        raise FileError(f"{chosen} is a link out of the task's folder; it should be a file")
    return read_redacted(chosen)


def left_notes(folder: Path) -> str:
    """The agent's notes, if it left a readable file of them. They are not worth failing its kernel for."""
    with suppress(FileError):
        if (path := folder / _NOTES).is_file() and not path.is_symlink():
            return redact(read_text(path))
    return ""


def read_redacted(path: Path) -> Solution:
    solution = read_solution(path)
    sources = tuple(SourceFile(path=name, content=redact(content)) for name, content in solution.files.items())
    return Solution.model_validate_json(redact(solution.model_copy(update={"sources": sources}).to_json()))


def proposal_of(solution: Solution) -> Proposal:
    """An agent's kernel, with its first comment as the note."""
    comment = re.match(r'\s*(?://|# |""")\s*([^\n"]*)', solution.files[solution.entry_file])
    note = solution.description or (comment[1] if comment else "")
    return Proposal(solution, note=" ".join(note.split())[:200])


def _write_kernel(solution: Solution, folder: Path, role: str) -> str:
    """Write a kernel as one file, or as a folder if it has several files or compile options. Returns its name."""
    if len(solution.sources) == 1 and solution.spec.compile_options is None:
        name = role + Path(solution.entry_file).suffix
        write_files({name: solution.sources[0].content}, folder)
        return name
    listed = solution.model_dump_json(indent=2, exclude_none=True, exclude={"sources": {"__all__": {"content"}}})
    write_files(solution.files | {"solution.json": listed}, folder / role)
    return f"{role}/"


def _write_lesson(lesson: Lesson, folder: Path, number: int) -> str:
    """Write a lesson's files, and return their names. It may come from any lessons.json, so its own are made safe."""
    stem, suffix = f"similar/{number}_{_safe(lesson.problem)}", _safe(Path(lesson.file).suffix[1:])
    files = {f"{stem}.{suffix}": lesson.source, f"{stem}.reference.py": lesson.reference, f"{stem}.diff": lesson.diff}
    files = {name: text for name, text in files.items() if text}
    write_files(files, folder)
    return ", ".join(f"`{name}`" for name in files)


def _safe(name: str) -> str:
    return re.sub(r"[^\w-]", "_", name)[:100]
