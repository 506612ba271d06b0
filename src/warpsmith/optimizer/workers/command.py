"""The worker that writes a task's folder, runs a coding agent's command in it, and submits what the agent leaves."""

import threading
from pathlib import Path

from warpsmith.errors import FileError, WarpsmithError
from warpsmith.judge.solution import Solution, read_solution
from warpsmith.optimizer.settings import CommandSettings
from warpsmith.optimizer.task import BackOff, Mode, Outcome, Proposal, Submit, Task, TurnOver
from warpsmith.optimizer.workers import prompt
from warpsmith.optimizer.workers.agent import Agent, shell_command
from warpsmith.optimizer.workers.languages import EXAMPLE_PROBLEM, LANGUAGES, language_for
from warpsmith.optimizer.workers.mailbox import Answer, Mailbox
from warpsmith.optimizer.workers.task_folder import (
    left_notes,
    left_solution,
    new_folder,
    proposal_of,
    read_redacted,
    write_task,
)

_FIRST_BACKOFF, _MAX_BACKOFF = 60.0, 1800.0  # seconds, doubling between them, for a limit that names no time
_CHECK_MINUTES = 5
_CHECK = "This task only tests your set-up. Copy `best{suffix}` to `solution{suffix}`, judge nothing, and exit."
_SPENT = "this task may judge no more; leave your best kernel as the solution, and exit"

_FREE_MODES: dict[str, Mode] = {".build": "build", ".check": "check", ".profile": "profile"}

_PROTOCOL = """\
Your kernel is judged when you exit, or when your {minutes:.3g} minutes are over. These commands run on the job's \
device, even if you cannot see it, and wait their turn:

    warpsmith judge {{problem}} solution{{suffix}} --build-only   # the compiler's messages
    warpsmith judge {{problem}} solution{{suffix}} --check-only   # whether it is right
    warpsmith judge {{problem}} solution{{suffix}} --profile      # where its time goes, and what binds it
    warpsmith judge {{problem}} solution{{suffix}}                # an attempt: the verdict that counts

The first three are free. You may make {judgings} attempts. Every one is kept, so a later, slower one loses nothing."""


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
        folder, minutes = new_folder(self._folder, task.name), min(self._settings.minutes, _CHECK_MINUTES)
        agent = self._run(task, folder, minutes, _Submitter(task, _refuse, 0), threading.Event())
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
        folder, submitter = new_folder(self._folder, task.name), _Submitter(task, submit, max(task.attempts - 1, 1))
        agent = self._run(task, folder, minutes, submitter, stop)
        task.remember(left_notes(folder))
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

    def _run(self, task: Task, folder: Path, minutes: float, submitter: "_Submitter", stop: threading.Event) -> Agent:
        write_task(task, folder, _PROTOCOL.format(minutes=minutes, judgings=submitter.allowed))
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

    def __init__(self, task: Task, submit: Submit, allowed: int) -> None:
        self._task, self._submit, self.allowed = task, submit, allowed
        self.outcomes: dict[object, Outcome] = {}

    def judge(self, solution: Solution) -> Outcome:
        if (identity := _identity(solution)) not in self.outcomes:
            self.outcomes[identity] = self._submit(proposal_of(solution))
        return self.outcomes[identity]

    def answer(self, request: Path) -> Answer:
        try:
            solution = read_redacted(request)
            if mode := _FREE_MODES.get(Path(request.stem).suffix):
                outcome = self._task.inspect(Proposal(solution), mode)
                text = outcome.log if outcome.passed and mode == "profile" else prompt.verdict(outcome)
                return Answer(text, outcome.passed, list(outcome.traces), judged=True)
            if len(self.outcomes) >= self.allowed and _identity(solution) not in self.outcomes:
                return Answer(_SPENT)
            outcome = self.judge(solution)
        except FileError as error:
            return Answer(str(error))
        except TurnOver:
            return Answer(_SPENT)
        text = f"{prompt.verdict(outcome)}\n\nAttempts left in this task: {self.allowed - len(self.outcomes)}"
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
