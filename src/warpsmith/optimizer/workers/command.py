"""The worker that hands a task's folder to any coding agent's command line."""

import itertools
import re
import threading
from contextlib import suppress
from pathlib import Path

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge.solution import Solution, read_solution
from warpsmith.optimizer.settings import CommandSettings
from warpsmith.optimizer.task import BackOff, Outcome, Proposal, Submit, Task, TurnOver
from warpsmith.optimizer.workers import brief
from warpsmith.optimizer.workers.agent import Agent, shell_command
from warpsmith.optimizer.workers.folder import left_solution, read_redacted, write_task
from warpsmith.optimizer.workers.languages import EXAMPLE_PROBLEM, LANGUAGES, language_for
from warpsmith.optimizer.workers.mailbox import Answer, Mailbox

_FIRST_REST, _LONGEST_REST = 60.0, 1800.0  # seconds, doubling between them, for a limit that names no time
_CHECK_MINUTES = 5
_CHECK = "This task only tests your set-up. Copy `best{suffix}` to `solution{suffix}`, judge nothing, and exit."
_SPENT = "this task may judge no more; leave your best kernel as the solution, and exit"


class CommandWorker:
    def __init__(self, settings: CommandSettings, folder: Path, plan_folder: Path) -> None:
        self._settings, self._folder = settings, folder.resolve()
        self._command = shell_command(settings.run, plan_folder)
        self._rest = _FIRST_REST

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
        agent = self._run(task, folder, minutes, _Desk(_refuse, 0), threading.Event())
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
        folder, desk = self._new_folder(task), _Desk(submit, max(task.attempts - 1, 1))
        agent = self._run(task, folder, minutes, desk, stop)
        if stop.is_set():
            return
        if agent.at_limit and (agent.status or not any(folder.glob("solution.*"))):
            rest, self._rest = self._rest, min(2 * self._rest, _LONGEST_REST)
            raise BackOff(agent.wait_asked or rest, f"the agent is at its usage limit; see {_transcript(folder)}")
        self._rest = _FIRST_REST
        if solution := left_solution(folder):
            desk.judge(solution)
        elif not desk.outcomes:
            raise WarpsmithError(_failure(agent, folder))

    def _new_folder(self, task: Task) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stem, numbers = re.sub(r"[^\w-]", "_", task.name)[:100], itertools.count(1)
        while True:
            with suppress(FileExistsError):
                (folder := self._folder / f"{stem}-{next(numbers)}").mkdir()
                return folder

    def _run(self, task: Task, folder: Path, minutes: float, desk: "_Desk", stop: threading.Event) -> Agent:
        write_task(task, folder, minutes, desk.allowed)
        mailbox = Mailbox(folder)
        mailbox.open(task.problem)
        try:
            with Agent(self._command, folder, _transcript(folder), 60 * minutes, stop, mailbox.stay_open) as agent:
                while not agent.finished.wait(0.05):
                    if request := next(mailbox.requests(), None):
                        mailbox.answer(request, desk.answer(request))
        finally:
            mailbox.close()
        return agent


class _Desk:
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
        text = f"{brief.verdict(outcome)}\n\nJudgings left in this task: {self.allowed - len(self.outcomes)}"
        return Answer(text, outcome.passed, list(outcome.traces), judged=True)


def _identity(solution: Solution) -> object:
    """A file that was judged under one name is not judged again under another."""
    contents = tuple(source.content for source in solution.sources)
    return contents, solution.entry_function, solution.spec.model_dump_json(exclude={"entry_point"})


def _refuse(proposal: Proposal) -> Outcome:
    raise TurnOver


def _transcript(folder: Path) -> Path:
    return folder.with_suffix(".log")


def _failure(agent: Agent, folder: Path) -> str:
    ending = "ran out of time" if agent.timed_out else f"exited with status {agent.status}"
    words = " ".join(agent.last_words.split())[-300:]
    return f"the agent {ending} and left no solution file; {_transcript(folder)} ends: {words or '(nothing)'}"
