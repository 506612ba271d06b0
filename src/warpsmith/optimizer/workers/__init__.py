"""Workers propose kernels, and never score them. docs/reference/workers.md is their manual."""

from pathlib import Path

from warpsmith.optimizer.settings import CommandSettings, ModelSettings, WorkerSettings
from warpsmith.optimizer.task import Worker
from warpsmith.optimizer.workers.chat import ask
from warpsmith.optimizer.workers.command import CommandWorker
from warpsmith.optimizer.workers.model import ModelWorker, TokenBudget
from warpsmith.optimizer.workers.search import Claims, SearchWorker

__all__ = ["ask", "make_workers"]


def make_workers(settings: WorkerSettings, folder: Path, plan_folder: Path | None = None) -> list[Worker]:
    """The copies that one entry of a plan asks for. They keep their files in `folder`."""
    copies = range(settings.count)
    if isinstance(settings, ModelSettings):
        budget = TokenBudget(settings.tokens)
        return [ModelWorker(settings, budget) for _ in copies]
    if isinstance(settings, CommandSettings):
        return [CommandWorker(settings, folder, plan_folder or Path.cwd()) for _ in copies]
    claims = Claims()
    return [SearchWorker(claims) for _ in copies]
