"""Tasks that leave a job and solutions that come back, for a machine that has the GPU but can reach no agent."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from warpsmith.errors import FileError
from warpsmith.judge.problem.documents import Schema, read_document
from warpsmith.optimizer.coordinator import Coordinator
from warpsmith.optimizer.directions import Direction
from warpsmith.optimizer.settings import CommandSettings
from warpsmith.optimizer.task import HAND_IN, TurnOver
from warpsmith.optimizer.workers.task_folder import left_notes, left_solution, new_folder, proposal_of, write_task

_TICKET = ".task.json"

_PROTOCOL = """\
This task was exported from its job, so nothing here reaches that job's judge. On a machine with a suitable device, \
`warpsmith judge {problem} solution{suffix}` judges your kernel, and takes `--build-only`, `--check-only` or \
`--profile`. The job judges it when this folder is handed in."""


class _Ticket(Schema):
    """What an exported task has to say about itself when it returns."""

    version: Literal[1] = 1
    problem: str
    identity: str
    direction: str
    parent: int | None


def export(folder: Path, coordinator: Coordinator) -> None:
    """Write a task for each problem that a model or an agent may take."""
    settings, ledger = _settings(coordinator), coordinator.ledger
    for problem, target in coordinator.targets.items():
        if target.is_for(settings.kind):
            turn = coordinator.turn_on(problem, HAND_IN, settings)
            try:
                coordinator.brief(turn)
                write_task(turn.task, task := new_folder(folder, target.name), _PROTOCOL)
                ticket = _Ticket(
                    problem=target.name, identity=target.identity, direction=turn.direction.name, parent=turn.parent
                )
                (task / _TICKET).write_text(ticket.model_dump_json(indent=2) + "\n", encoding="utf-8")
            except TurnOver:  # the contest has reported it
                continue
            except OSError as error:
                raise FileError(f"{folder} cannot hold the tasks: {error.strerror}") from None
            ledger.note_event(target.name, f"exported to {task}")


def exported_tasks(folder: Path) -> list[Path]:
    """The folder itself if it is a task, or else the tasks in it."""
    if not (tickets := [*folder.glob(_TICKET), *sorted(folder.glob(f"*/{_TICKET}"))]):
        raise FileError(f"{folder} has no exported task; it should be a folder that --export wrote, with hidden files")
    return [ticket.parent for ticket in tickets]


def hand_in(tasks: list[Path], coordinator: Coordinator) -> None:
    """Judge what was left in each task, whatever is left of the budget. One bad task does not stop the rest."""
    for task in tasks:
        try:
            news = _hand_in(task.resolve(), coordinator)
        except FileError as error:
            news = f"is not handed in: {error}"
        except TurnOver:
            news = "is not handed in, since its problem cannot be judged"
        coordinator.ledger.note_event(task.name, news)


def _hand_in(task: Path, coordinator: Coordinator) -> str:
    ticket, ledger = read_document(task / _TICKET).parse(_Ticket), coordinator.ledger
    keys = {(target.name, target.identity): key for key, target in coordinator.targets.items()}
    problem = keys.get((ticket.problem, ticket.identity))
    if problem is None or not coordinator.targets[problem].is_for("command"):
        raise FileError(f"the plan has no problem {ticket.problem} as it was when the task was exported")
    turn = coordinator.turn_on(problem, HAND_IN, _settings(coordinator))
    turn.task.remember(left_notes(task))
    if (solution := left_solution(task)) is None:
        return "has no solution file"
    if same := ledger.judged_code(problem, proposal := proposal_of(solution)):
        return f"is attempt {same} again"
    known = coordinator.planner.states[problem].kernel_of
    turn = replace(
        turn, direction=Direction(ticket.direction, ""), parent=ticket.parent if ticket.parent in known else None
    )
    outcome = coordinator.enter(turn, proposal)
    return f"{outcome}. {outcome.standing}".strip()


def _settings(coordinator: Coordinator) -> CommandSettings:
    """Tasks are in the language of the plan's first model or agent."""
    writers = (worker for worker in coordinator.plan.settings.workers if worker.kind != "search")
    return CommandSettings(run=HAND_IN, language=next((worker.language for worker in writers), None))
