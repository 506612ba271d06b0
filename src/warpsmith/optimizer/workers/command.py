"""The worker that writes a task's folder, runs a coding agent's command in it, and submits what the agent leaves."""

import itertools
import re
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge import load_problem
from warpsmith.judge.problem.execbench import DEFINITION, WORKLOADS
from warpsmith.judge.solution import Solution, read_solution
from warpsmith.judge.solution.schema import UNIT_SUFFIXES, SourceFile, write_files
from warpsmith.optimizer.settings import CommandSettings
from warpsmith.optimizer.task import BackOff, Outcome, Proposal, Submit, Task, TurnOver
from warpsmith.optimizer.workers import prompt
from warpsmith.optimizer.workers.agent import Agent, shell_command
from warpsmith.optimizer.workers.languages import EXAMPLE_PROBLEM, LANGUAGES, language_for
from warpsmith.optimizer.workers.mailbox import Answer, Mailbox
from warpsmith.optimizer.workers.prompt import Priority, Section
from warpsmith.optimizer.workers.redaction import redact

_FIRST_BACKOFF, _MAX_BACKOFF = 60.0, 1800.0  # seconds, doubling between them, for a limit that names no time
_CHECK_MINUTES = 5
_CHECK = "This task only tests your set-up. Copy `best{suffix}` to `solution{suffix}`, judge nothing, and exit."
_SPENT = "this task may judge no more; leave your best kernel as the solution, and exit"

_PROTOCOL = """\
Leave your kernel in this folder as `solution{suffix}`, or as a `solution.json` if it needs several files or compiler \
flags. Its first line should be a comment that says what you changed. It is judged when you exit, or when your \
{minutes:.3g} minutes are over.

To have it built, checked and timed sooner, run this here. It works even if you cannot see the GPU, and waits its turn.

    warpsmith judge {problem} solution{suffix}

You may do so {judgings} times. Every kernel that is judged is kept, so a later, slower one loses nothing."""


class CommandWorker:
    def __init__(self, settings: CommandSettings, folder: Path, plan_folder: Path) -> None:
        self._settings, self._folder = settings, folder.resolve()
        self._command = shell_command(settings.run, plan_folder)
        self._rest = _FIRST_BACKOFF

    def check(self) -> str:
        language = LANGUAGES[self._settings.language or "cpp"]
        task = Task(
            name="check",
            problem=EXAMPLE_PROBLEM,
            device="cpu" if language.runs_on("cpu") else "cuda",
            language=language.key,
            direction=_CHECK.format(suffix=language.suffix),
            starts=(read_solution(language.example),),
        )
        folder, minutes = self._new_folder(task), min(self._settings.minutes, _CHECK_MINUTES)
        agent = self._run(task, folder, minutes, _Submitter(_refuse, 0), threading.Event())
        if (solution := left_solution(folder)) is None:
            raise WarpsmithError(_failure(agent, folder))
        return f"the agent ran, and left {solution.entry_file}"

    def accepts(self, task: Task) -> bool:
        return language_for(task).runs_on(task.device)

    def work(self, task: Task, submit: Submit, stop: threading.Event) -> None:
        minutes = self._settings.minutes
        if task.seconds_left is not None:  # with a tenth left for the judge
            minutes = min(minutes, 0.9 * task.seconds_left / 60)
        # The turn's last attempt is kept for what the agent leaves, unless it is the only one.
        folder, submitter = self._new_folder(task), _Submitter(submit, max(task.attempts - 1, 1))
        agent = self._run(task, folder, minutes, submitter, stop)
        if stop.is_set():
            return
        if agent.at_limit and (agent.status or not any(folder.glob("solution.*"))):
            rest, self._rest = self._rest, min(2 * self._rest, _MAX_BACKOFF)
            raise BackOff(agent.wait_asked or rest, f"the agent is at its usage limit; see {_transcript(folder)}")
        self._rest = _FIRST_BACKOFF
        if solution := left_solution(folder):
            submitter.judge(solution)
        elif not submitter.outcomes:
            raise WarpsmithError(_failure(agent, folder))

    def _new_folder(self, task: Task) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem, numbers = re.sub(r"[^\w-]", "_", task.name)[:100], itertools.count(1)
        while True:
            with suppress(FileExistsError):
                (folder := self._folder / f"{stem}-{next(numbers)}").mkdir()
                return folder

    def _run(self, task: Task, folder: Path, minutes: float, submitter: "_Submitter", stop: threading.Event) -> Agent:
        write_task(task, folder, minutes, submitter.allowed)
        mailbox = Mailbox(folder)
        mailbox.open(task.problem)
        try:
            with Agent(self._command, folder, _transcript(folder), 60 * minutes, stop, mailbox.stay_open) as agent:
                while not agent.finished.wait(0.05):
                    if request := next(mailbox.requests(), None):
                        mailbox.answer(request, submitter.answer(request))
        finally:
            mailbox.close()
        return agent


class _Submitter:
    """Passes one turn's kernels to the judge, each only once."""

    def __init__(self, submit: Submit, allowed: int) -> None:
        self._submit, self.allowed = submit, allowed
        self.outcomes: dict[object, Outcome] = {}

    def judge(self, solution: Solution) -> Outcome:
        if (identity := _identity(solution)) not in self.outcomes:
            comment = re.match(r'\s*(?://|# |""")\s*([^\n"]*)', solution.files[solution.entry_file])
            note = solution.description or (comment[1] if comment else "")
            self.outcomes[identity] = self._submit(Proposal(solution, note=" ".join(note.split())[:200]))
        return self.outcomes[identity]

    def answer(self, request: Path) -> Answer:
        try:
            solution = read_redacted(request)
            if len(self.outcomes) >= self.allowed and _identity(solution) not in self.outcomes:
                return Answer(_SPENT)
            outcome = self.judge(solution)
        except FileError as error:
            return Answer(str(error))
        except TurnOver:
            return Answer(_SPENT)
        text = f"{prompt.verdict(outcome)}\n\nJudgings left in this task: {self.allowed - len(self.outcomes)}"
        return Answer(text, outcome.passed, list(outcome.traces), judged=True)


def _identity(solution: Solution) -> object:
    """A key that ignores file names, so that a renamed file is not judged again."""
    contents = tuple(source.content for source in solution.sources)
    return contents, solution.entry_function, solution.spec.model_dump_json(exclude={"entry_point"})


def _refuse(proposal: Proposal) -> Outcome:
    raise TurnOver


def _transcript(folder: Path) -> Path:
    return folder.with_suffix(".log")


def _failure(agent: Agent, folder: Path) -> str:
    ending = "ran out of time" if agent.timed_out else f"exited with status {agent.status}"
    words = " ".join(agent.output_tail.split())[-300:]
    return f"the agent {ending} and left no solution file; {_transcript(folder)} ends: {words or '(nothing)'}"


def write_task(task: Task, folder: Path, minutes: float, judgings: int) -> None:
    problem = load_problem(task.problem)
    if problem.path.is_dir():
        (copy := folder / "problem").mkdir()
        for name in (DEFINITION, WORKLOADS):
            given = task.problem.is_file() and task.problem.suffix == Path(name).suffix
            shutil.copyfile(task.problem if given else problem.path / name, copy / name)
    else:
        shutil.copyfile(problem.path, copy := folder / "problem.py")

    sections, attempts = prompt.sections(task, problem), prompt.attempts(task)
    for role, solution in prompt.kernels(task).items():
        title = "The best so far" if role == "best" else "A kernel to combine with it"
        said = prompt.verdict(attempts[role].outcome) if role in attempts else "It has not been judged yet."
        sections.append(Section(title, f"`{_write_kernel(solution, folder, role)}`. {said}", Priority.KERNEL))
    sections.append(
        Section("Documentation", "\n".join(f"- `{path.absolute()}`" for path in task.docs), Priority.HELPFUL)
    )
    protocol = _PROTOCOL.format(suffix=language_for(task).suffix, minutes=minutes, problem=copy.name, judgings=judgings)
    sections.append(Section("What to do", protocol, Priority.ESSENTIAL))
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


def read_redacted(path: Path) -> Solution:
    solution = read_solution(path)
    sources = tuple(SourceFile(path=name, content=redact(content)) for name, content in solution.files.items())
    return Solution.model_validate_json(redact(solution.model_copy(update={"sources": sources}).to_json()))


def _write_kernel(solution: Solution, folder: Path, role: str) -> str:
    """Write a kernel as one file, or as a folder if it has several files or compile options. Returns its name."""
    if len(solution.sources) == 1 and solution.spec.compile_options is None:
        name = role + Path(solution.entry_file).suffix
        write_files({name: solution.sources[0].content}, folder)
        return name
    listed = solution.model_dump_json(indent=2, exclude_none=True, exclude={"sources": {"__all__": {"content"}}})
    write_files(solution.files | {"solution.json": listed}, folder / role)
    return f"{role}/"
